package plan

// hierarchical reduces inside each group, works across the groups, and gathers inside each again. The ranks
// in one position of every group form a team across them, which carries the slices that those ranks own. So
// a rank sends only one group's share of the message over the links between groups.
func (b *builder) hierarchical() {
	c, size := b.plan.Collective, b.plan.Machine.GroupSize
	inner, outer := b.plan.levels()
	groups := b.n / size
	all := b.whole()
	across := make([][]int, size)
	for rank := range b.n {
		across[rank%size] = append(across[rank%size], rank)
	}
	inside := func(c Collective, from, to func(rank, slice int) Place) {
		for first := 0; first < b.n; first += size {
			b.schedule(c, inner, stage{team: all.team[first : first+size], blocks: across, from: from, to: to})
		}
	}

	// A level of one rank has nothing to do.
	contribution, gathers := b.input, size > 1 && c != ReduceScatter
	switch {
	case size == 1 || c == AllGather:
	case groups == 1:
		inside(ReduceScatter, b.input, b.output)
	default:
		first := b.commonSlots(all.team, groups)
		contribution = func(rank, slice int) Place { return Place{Area: Mailbox, Rank: rank, Index: first + slice/size} }
		inside(ReduceScatter, b.input, contribution)
	}
	for _, team := range across {
		if groups == 1 {
			break
		}
		blocks := make([][]int, groups)
		for m := range blocks {
			blocks[m] = team[m : m+1]
		}
		b.schedule(c, outer, stage{team: team, blocks: blocks, from: contribution, to: b.output})
	}
	switch {
	case gathers && groups == 1 && c == AllGather:
		inside(AllGather, b.input, b.output)
	case gathers:
		inside(AllGather, b.output, b.output)
	}
}
