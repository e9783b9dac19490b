package plan

// ring moves each block round the team. It gathers contributions on its way to its owner, and from
// there goes round again as the result. AllGather and ReduceScatter are one of those laps each.
//
// A direct ring puts results straight into the next rank's output. One that reduces by red adds to that
// rank's data where it lies, and so needs no scratch space at all.
func (b *builder) ring(c Collective, s stage) {
	n := len(s.team)
	order := b.plan.Machine.ringOrder(s.team)
	// At hop h a rank holds the block whose owner is h places before it.
	first, last := 1-n, n-1
	if c == AllGather {
		first = 0
	}
	if c == ReduceScatter {
		last = 0
	}
	reds := b.plan.Reduction == ByRed
	lastMailed := last - 1
	if b.plan.Direct {
		lastMailed = -1
	}
	mailbox := func(rank, _ int) Place { return b.slot(rank) }
	if depth := b.plan.Depth; s.flat && !reds && depth != 0 && depth <= lastMailed-first+1 {
		b.plan.Sets = 1
		base := b.commonSlots(s.team, depth)
		mailbox = func(rank, hop int) Place { return Place{Area: Mailbox, Rank: rank, Index: base + (hop-first)%depth} }
	}

	// held is indexed by slice: only one rank has it at a time.
	held := make([]Place, b.plan.Slices)
	var moves []Move
	var sources, destinations []Place
	for hop := first; hop <= last; hop++ {
		for position, m := range order {
			rank, next := s.team[m], s.team[order[wrap(position+1, n)]]
			moves = moves[:0]
			for _, slice := range s.blocks[order[wrap(position-hop, n)]] {
				sources, destinations = sources[:0], destinations[:0]
				if hop > first {
					sources = append(sources, held[slice])
				}
				if hop == first || hop <= 0 && !reds {
					sources = append(sources, s.from(rank, slice))
				}
				if hop >= 0 {
					destinations = keep(destinations, sources, s.to(rank, slice))
				}
				if hop < last {
					if reds || hop > lastMailed {
						held[slice] = s.to(next, slice)
					} else {
						held[slice] = mailbox(next, hop)
					}
					destinations = append(destinations, held[slice])
				}
				if len(destinations) > 0 {
					moves = append(moves, b.move(slice, sources, destinations))
					moves[len(moves)-1].Red = reds && hop < 0
				}
			}
			b.step(rank, moves...)
		}
	}
}
