package plan

// hierarchical reduces inside each group, works across the groups, and gathers inside each again. The ranks
// in one position of every group form a team across them, which carries the slices that those ranks own. So
// a rank sends only one group's share of the message over the links between groups.
func (b *builder) hierarchical() {
	c, size := b.plan.Collective, b.plan.Machine.GroupSize
	inner, outer := b.plan.Levels()
	groups := b.n / size
	all := b.whole()
	// The ranks of a team across the groups, and its slices, are those that leave one remainder by the group size.
	across, shares := make([][]int, size), make([][]int, size)
	for position := range across {
		across[position] = make([]int, groups)
		for group := range groups {
			across[position][group] = group*size + position
		}
		shares[position] = across[position][:b.plan.slicesAcross()]
	}
	inside := func(c Collective, from, to func(rank, slice int) Place) {
		for first := 0; first < b.n; first += size {
			b.schedule(c, inner, stage{team: all.team[first : first+size], blocks: shares, from: from, to: to})
		}
	}

	// A level of one rank has nothing to do.
	contribution, gathers := b.input, size > 1 && c != ReduceScatter
	switch {
	case size == 1 || c == AllGather:
	case groups == 1:
		inside(ReduceScatter, b.input, b.output)
	default:
		first := b.commonSlots(all.team, b.plan.slicesAcross())
		contribution = func(rank, slice int) Place { return Place{Area: Mailbox, Rank: rank, Index: first + slice/size} }
		inside(ReduceScatter, b.input, contribution)
	}
	for _, team := range across {
		if groups == 1 {
			break
		}
		blocks := make([][]int, b.plan.slicesAcross())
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
