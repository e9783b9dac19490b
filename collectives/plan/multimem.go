package plan

import "slices"

// multimem has each block's owner read it from every rank, and multicast the result. AllGather and
// ReduceScatter are one of those each. Buffers that peers cannot reach are mirrored in slots.
func (b *builder) multimem(c Collective, s stage) {
	if b.plan.Reduction == ByRed {
		b.multimemRed(s)
		return
	}
	source, target := s.from, s.to
	if !b.plan.Direct && c != AllGather {
		source = b.publish(s)
	}
	if !b.plan.Direct && c != ReduceScatter {
		target = b.mirror(s)
	}
	var moves []Move
	for m, rank := range s.team {
		moves = moves[:0]
		for _, slice := range s.blocks[m] {
			move := b.copy(slice, source(rank, slice), target(rank, slice))
			if c != AllGather {
				move.Sources = b.fromAll(s, move.Sources[0])
			}
			if c != ReduceScatter {
				move.Destinations = b.toAll(s, m, move.Destinations[0])
			}
			moves = append(moves, move)
		}
		b.step(rank, moves...)
	}
	if !b.plan.Direct && c != ReduceScatter {
		b.copyAll(s, target, s.to)
	}
}

// multimemRed is an AllReduce of one exchange: every rank reduces its input into every rank's accumulator.
func (b *builder) multimemRed(s stage) {
	sum := Place{Area: Accumulator, Rank: Everyone, Index: b.commonSlots(s.team, 1)}
	for _, rank := range s.team {
		move := b.copy(0, s.from(rank, 0), sum)
		move.Red = true
		b.step(rank, move)
	}
	for _, sum.Rank = range s.team {
		b.step(sum.Rank, b.copy(0, sum, s.to(sum.Rank, 0)))
	}
}

// mirror gives every slice a slot that has the same index on every member.
func (b *builder) mirror(s stage) func(rank, slice int) Place {
	first := b.commonSlots(s.team, b.plan.Slices)
	return func(rank, slice int) Place { return Place{Area: Mailbox, Rank: rank, Index: first + slice} }
}

// publish copies each member's data to where the others can read it.
func (b *builder) publish(s stage) func(rank, slice int) Place {
	mirror := b.mirror(s)
	b.copyAll(s, s.from, mirror)
	return mirror
}

func (b *builder) copyAll(s stage, from, to func(rank, slice int) Place) {
	all := slices.Concat(s.blocks...)
	var moves []Move
	for _, rank := range s.team {
		moves = moves[:0]
		for _, slice := range all {
			moves = append(moves, b.copy(slice, from(rank, slice), to(rank, slice)))
		}
		b.step(rank, moves...)
	}
}

// fromAll returns the sources that reduce one place over a team.
func (b *builder) fromAll(s stage, place Place) []Place {
	if b.plan.Reduction != ByPullRed {
		return b.onEach(s.team, place)
	}
	place.Rank = Everyone
	return b.places.of(place)
}

// toAll returns the destinations that write one place on a team. A group with no multicast of its own
// takes a put for each rank.
func (b *builder) toAll(s stage, member int, place Place) []Place {
	if !s.flat && !b.plan.Machine.GroupMulticast {
		return b.onEachFrom(member, s.team, place)
	}
	place.Rank = Everyone
	return b.places.of(place)
}
