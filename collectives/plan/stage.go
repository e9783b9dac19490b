package plan

// stage is one collective among some of the ranks: a whole plan, or a level of a hierarchical one.
type stage struct {
	// team lists the ranks. A member is a position in it.
	team []int
	// blocks holds the slices that each member owns. An AllReduce that gives them no owners may have fewer.
	blocks [][]int
	// from is where a rank has its data for a slice, and to is where it is to keep the result.
	from, to func(rank, slice int) Place
	// flat is set for a whole plan, which alone may be direct or pipelined.
	flat bool
}

func (b *builder) whole() stage {
	s := stage{team: count(b.n), blocks: make([][]int, b.plan.Slices), from: b.input, to: b.output, flat: true}
	all := count(b.plan.Slices)
	for slice := range s.blocks {
		s.blocks[slice] = all[slice : slice+1]
	}
	return s
}

// after returns the member that lies distance places after m, round the team.
func (s *stage) after(m, distance int) int { return wrap(m+distance, len(s.team)) }

// schedule plans an AllReduce, AllGather or ReduceScatter for a team of two or more.
func (b *builder) schedule(c Collective, a Algorithm, s stage) {
	switch {
	case a == Ring:
		b.ring(c, s)
	case a == Multimem:
		b.multimem(c, s)
	case a == Tree && c == AllReduce:
		b.treeAllReduce(s)
	case a == Tree && c == AllGather:
		b.doublingGather(s)
	case a == Tree:
		b.halvingScatter(s)
	case a == OneShot && c == AllReduce && b.plan.Direct:
		b.directOneShot(s)
	case a == OneShot && c == AllReduce:
		b.oneShot(s)
	case b.plan.Direct:
		b.directTwoShot(c, s)
	default:
		b.twoShot(c, s)
	}
}

// holdings records where each member of a stage has each slice.
type holdings struct {
	slices int
	places []Place
}

func (b *builder) newHoldings(members int) holdings {
	return holdings{b.plan.Slices, make([]Place, members*b.plan.Slices)}
}

func (h holdings) at(member, slice int) *Place { return &h.places[member*h.slices+slice] }

// collect copies the blocks that each member holds to their places: the others', and its own if asked.
func (b *builder) collect(s stage, held holdings, ownToo bool) {
	var moves []Move
	for m, rank := range s.team {
		moves = moves[:0]
		for distance := range s.team {
			if distance == 0 && !ownToo {
				continue
			}
			for _, slice := range s.blocks[s.after(m, -distance)] {
				if from, to := *held.at(m, slice), s.to(rank, slice); from != to {
					moves = append(moves, b.copy(slice, from, to))
				}
			}
		}
		b.step(rank, moves...)
	}
}

// keep starts a list of destinations with the rank's own, unless the slice is being copied from there.
func keep(destinations, sources []Place, own Place) []Place {
	if len(sources) == 1 && sources[0] == own {
		return destinations[:0]
	}
	return append(destinations[:0], own)
}
