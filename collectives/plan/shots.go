package plan

// Every plan in this file reduces in rank order, so they all give the same bits. Each rank starts
// its sends with the next rank, so that no receiver is everyone's first.

// inboxes holds the mailbox that each rank has for each sender.
type inboxes [][]Place

func (b *builder) newInboxes() inboxes {
	boxes := make(inboxes, b.n)
	for rank := range boxes {
		boxes[rank] = make([]Place, b.n)
	}
	return boxes
}

// toAll makes a mailbox at every peer for one slice from sender.
func (b *builder) toAll(boxes inboxes, sender, slice int) []Place {
	places := make([]Place, 0, b.n-1)
	for distance := 1; distance < b.n; distance++ {
		peer := b.after(sender, distance)
		boxes[peer][sender] = b.slot(sender, peer, slice, false)
		places = append(places, boxes[peer][sender])
	}
	return places
}

// oneShot is an AllReduce in which every rank receives and reduces the whole message.
func (b *builder) oneShot() {
	b.plan.Slices = 1
	boxes := b.newInboxes()
	for rank := range b.n {
		boxes[rank][rank] = b.input(rank, 0)
		b.step(rank, Move{Sources: []Place{b.input(rank, 0)}, Destinations: b.toAll(boxes, rank, 0)})
	}
	for rank := range b.n {
		b.step(rank, Move{Sources: boxes[rank], Destinations: []Place{b.output(rank, 0)}})
	}
}

// twoShot gives each rank one slice to reduce and to share. AllGather and ReduceScatter are its halves.
func (b *builder) twoShot() {
	reduces, gathers := b.plan.Collective != AllGather, b.plan.Collective != ReduceScatter
	var contributions inboxes
	if reduces {
		contributions = b.scatter()
	}
	results := b.newInboxes()
	for rank := range b.n {
		own := copyMove(rank, b.input(rank, rank), b.output(rank, rank))
		if reduces {
			own.Sources = contributions[rank]
		}
		if gathers {
			own.Destinations = append(own.Destinations, b.toAll(results, rank, rank)...)
		}
		b.step(rank, own)
	}
	if gathers {
		b.collect(results)
	}
}

// scatter sends each slice to its owner, and returns where the owners find all the contributions.
func (b *builder) scatter() inboxes {
	boxes := b.newInboxes()
	for rank := range b.n {
		boxes[rank][rank] = b.input(rank, rank)
		var moves []Move
		for distance := 1; distance < b.n; distance++ {
			owner := b.after(rank, distance)
			boxes[owner][rank] = b.slot(rank, owner, owner, false)
			moves = append(moves, copyMove(owner, b.input(rank, owner), boxes[owner][rank]))
		}
		b.step(rank, moves...)
	}
	return boxes
}

// collect copies the owners' slices to each rank's output.
func (b *builder) collect(boxes inboxes) {
	for rank := range b.n {
		var moves []Move
		for distance := 1; distance < b.n; distance++ {
			owner := b.after(rank, -distance)
			moves = append(moves, copyMove(owner, boxes[rank][owner], b.output(rank, owner)))
		}
		b.step(rank, moves...)
	}
}

// direct is twoShot without mailboxes: a slice's owner reads the peers' inputs and writes their
// outputs. The closing wait keeps a rank's buffers in the call until every peer is done with them.
func (b *builder) direct() {
	for rank := range b.n {
		move := copyMove(rank, b.input(rank, rank), b.output(rank, rank))
		if b.plan.Collective != AllGather {
			move.Sources = make([]Place, b.n)
			for peer := range b.n {
				move.Sources[peer] = b.input(peer, rank)
			}
		}
		var work, closing Step
		for distance := 1; distance < b.n; distance++ {
			peer := b.after(rank, distance)
			if b.plan.Collective != ReduceScatter {
				move.Destinations = append(move.Destinations, b.output(peer, rank))
			}
			work.Signals = append(work.Signals, Signal{Peer: peer, Slice: rank})
			closing.Waits = append(closing.Waits, Signal{Peer: peer, Slice: peer})
		}
		work.Moves = []Move{move}
		b.plan.Schedules[rank].Steps = []Step{work, closing}
	}
}
