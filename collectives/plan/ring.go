package plan

// ring moves each slice round the team. It gathers contributions on its way to its owner, and from
// there goes round again as the result. AllGather and ReduceScatter are one of those laps each.
func (b *builder) ring() {
	// At hop h a rank holds the slice whose owner is h places before it.
	first, last := 1-b.n, b.n-1
	switch b.plan.Collective {
	case AllGather:
		first = 0
	case ReduceScatter:
		last = 0
	case AllReduce:
	}
	received, sent := make([]Place, b.n), make([]Place, b.n)
	for hop := first; hop <= last; hop++ {
		for rank := range b.n {
			slice := b.after(rank, -hop)
			move := Move{Slice: slice}
			if hop > first {
				move.Sources = append(move.Sources, received[rank])
			}
			if hop <= 0 {
				move.Sources = append(move.Sources, b.input(rank, slice))
			}
			if hop >= 0 {
				move.Destinations = append(move.Destinations, b.output(rank, slice))
			}
			if next := b.after(rank, 1); hop < last {
				sent[next] = b.slot(rank, next, slice, first < hop && hop < 0)
				move.Destinations = append(move.Destinations, sent[next])
			}
			b.step(rank, move)
		}
		received, sent = sent, received
	}
}
