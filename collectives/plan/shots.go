package plan

import "slices"

// Every plan in this file reduces in the team's order, so they all give the same bits. Each rank starts
// its sends with the next rank, so that no receiver is everyone's first.

// oneShot is an AllReduce in which every rank receives and reduces the whole message.
func (b *builder) oneShot(s stage) {
	all, n := slices.Concat(s.blocks...), len(s.team)
	// contributions holds, per receiver and slice, a place for each sender.
	contributions := make([]Place, n*len(all)*n)
	of := func(m, i int) []Place { return contributions[(m*len(all)+i)*n:][:n] }
	var moves []Move
	var boxes []Place
	for m, rank := range s.team {
		moves = moves[:0]
		for i, slice := range all {
			of(m, i)[m], boxes = s.from(rank, slice), boxes[:0]
			for distance := 1; distance < n; distance++ {
				peer := s.after(m, distance)
				of(peer, i)[m] = b.slot(s.team[peer])
				boxes = append(boxes, of(peer, i)[m])
			}
			moves = append(moves, b.move(slice, of(m, i)[m:m+1], boxes))
		}
		b.step(rank, moves...)
	}
	for m, rank := range s.team {
		moves = moves[:0]
		for i, slice := range all {
			moves = append(moves, Move{Slice: slice, Sources: of(m, i), Destinations: b.places.of(s.to(rank, slice))})
		}
		b.step(rank, moves...)
	}
}

// twoShot gives each rank one block to reduce and to share. AllGather and ReduceScatter are its halves.
func (b *builder) twoShot(c Collective, s stage) {
	var contributions, results holdings
	if c != AllGather {
		contributions = b.scatter(s)
	}
	if c != ReduceScatter {
		results = b.newHoldings(len(s.team))
	}
	var moves []Move
	var sources, destinations []Place
	for m, rank := range s.team {
		moves = moves[:0]
		for _, slice := range s.blocks[m] {
			if sources = sources[:0]; c == AllGather {
				sources = append(sources, s.from(rank, slice))
			} else {
				for sender := range s.team {
					sources = append(sources, *contributions.at(sender, slice))
				}
			}
			destinations = keep(destinations, sources, s.to(rank, slice))
			for distance := 1; c != ReduceScatter && distance < len(s.team); distance++ {
				peer := s.after(m, distance)
				*results.at(peer, slice) = b.slot(s.team[peer])
				destinations = append(destinations, *results.at(peer, slice))
			}
			moves = append(moves, b.move(slice, sources, destinations))
		}
		b.step(rank, moves...)
	}
	if c != ReduceScatter {
		b.collect(s, results, false)
	}
}

// scatter sends each block to its owner, and returns where the owner finds each member's contribution.
func (b *builder) scatter(s stage) holdings {
	contributions := b.newHoldings(len(s.team))
	var moves []Move
	for m, rank := range s.team {
		moves = moves[:0]
		for _, slice := range s.blocks[m] {
			*contributions.at(m, slice) = s.from(rank, slice)
		}
		for distance := 1; distance < len(s.team); distance++ {
			owner := s.after(m, distance)
			for _, slice := range s.blocks[owner] {
				*contributions.at(m, slice) = b.slot(s.team[owner])
				moves = append(moves, b.copy(slice, s.from(rank, slice), *contributions.at(m, slice)))
			}
		}
		b.step(rank, moves...)
	}
	return contributions
}

// directOneShot is an AllReduce in which every rank reads all inputs, and writes nothing of a peer's.
func (b *builder) directOneShot(s stage) {
	for rank := range s.team {
		b.step(rank, Move{Sources: b.onEach(s.team, b.input(rank, 0)), Destinations: b.places.of(s.to(rank, 0))})
	}
}

// directTwoShot needs no mailboxes: a slice's owner reads the peers' inputs and writes their outputs.
func (b *builder) directTwoShot(c Collective, s stage) {
	for rank := range s.team {
		move := b.copy(rank, s.from(rank, rank), s.to(rank, rank))
		if c != AllGather {
			move.Sources = b.onEach(s.team, b.input(rank, rank))
		}
		if c != ReduceScatter {
			move.Destinations = b.onEachFrom(rank, s.team, b.output(rank, rank))
		}
		b.step(rank, move)
	}
}

// onEach lists one place on every rank of a team, in order.
func (b *builder) onEach(team []int, place Place) []Place { return b.onEachFrom(0, team, place) }

// onEachFrom starts that list at a member.
func (b *builder) onEachFrom(member int, team []int, place Place) []Place {
	places := b.places.take(len(team))
	for i := range places {
		place.Rank = team[(member+i)%len(team)]
		places[i] = place
	}
	return places
}

// deliver sends one part from every rank that has an input to every rank that has an output, in one exchange.
func (b *builder) deliver() {
	s, c, root := b.whole(), b.plan.Collective, b.plan.Root
	input, output := c.Input(), c.Output()
	slice := func(sender, receiver int) int {
		_, slice := b.plan.promised(receiver, sender)
		return slice
	}
	var moves []Move
	held := b.newHoldings(b.n)
	for sender := range b.n {
		moves = moves[:0]
		for distance := 0; distance < b.n && input.On(sender, root); distance++ {
			receiver := s.after(sender, distance)
			if !output.On(receiver, root) {
				continue
			}
			switch from, to := b.input(sender, receiver), held.at(sender, receiver); {
			case b.plan.Direct:
				moves = append(moves, b.copy(slice(sender, receiver), from, b.output(receiver, sender)))
			case distance == 0:
				*to = from
			default:
				*to = b.slot(receiver)
				moves = append(moves, b.copy(slice(sender, receiver), from, *to))
			}
		}
		b.step(sender, moves...)
	}
	for receiver := 0; receiver < b.n && !b.plan.Direct; receiver++ {
		moves = moves[:0]
		for distance := 0; distance < b.n && output.On(receiver, root); distance++ {
			if sender := s.after(receiver, -distance); input.On(sender, root) {
				moves = append(moves, b.copy(slice(sender, receiver), *held.at(sender, receiver), b.output(receiver, sender)))
			}
		}
		b.step(receiver, moves...)
	}
}
