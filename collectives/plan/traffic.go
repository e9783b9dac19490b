package plan

import "iter"

// Load is the data that crosses a link in each direction, in slices.
type Load struct{ Sent, Received int }

// Traffic is what a plan asks of the links. It counts data, not flags or signals.
//
// Each rank has one link, to a switch. A multicast leaves its sender once and enters every rank that it reaches,
// the sender included. A pullRed is the reverse.
type Traffic struct {
	// Ranks holds the load on each rank's link.
	Ranks []Load
	// Groups holds what leaves and enters each group, if there are several.
	Groups []Load
	// RankBound and GroupBound are the least that the busiest rank and group can send and receive, in any plan that
	// cuts the message into as many slices and asks no more of the switch.
	RankBound, GroupBound Bound
	// Multicasts and PullReds say what the plan asks of the switch.
	Multicasts, PullReds bool
	// Exchanges is the longest chain of transfers in a round, each of which waits for the one before. A step that
	// both fetches and sends takes two.
	Exchanges int
	// Starts holds, by rank and step, the length of the longest such chain before the step.
	Starts [][]int
}

// Bound is a lower bound on a Load.
type Bound struct{ Sent, Received float64 }

// Measure sums up a plan's traffic. It does not block. It returns an *Error if the plan is malformed or cannot
// finish a round, but otherwise does not verify it.
func Measure(p *Plan) (*Traffic, error) {
	g, err := newGraph(p)
	if err != nil {
		return nil, err
	}
	t := &Traffic{Ranks: make([]Load, p.Ranks), Starts: make([][]int, p.Ranks)}
	size := p.Machine.GroupSize
	if size > 0 && size < p.Ranks {
		t.Groups = make([]Load, p.Ranks/size)
	}
	starts := make([]int, len(g.order))
	for rank := range p.Ranks {
		t.Starts[rank] = starts[g.firstOf[rank]:g.firstOf[rank+1]:g.firstOf[rank+1]]
	}
	for _, n := range g.order {
		end := starts[n] + t.addStep(p, int(g.rankOf[n]), g.step(n))
		t.Exchanges = max(t.Exchanges, end)
		for _, a := range g.arcsFrom(n) {
			if a.back == 0 {
				starts[a.to] = max(starts[a.to], end)
			}
		}
	}
	t.RankBound = p.bound(1, t.Multicasts, t.PullReds)
	if crosses := !p.Machine.GroupMulticast; t.Groups != nil {
		t.GroupBound = p.bound(size, crosses && t.Multicasts, crosses && t.PullReds)
	}
	return t, nil
}

// addStep counts a step's transfers, and returns the number of exchanges that it takes.
func (t *Traffic) addStep(p *Plan, rank int, step *Step) int {
	fetches, sends := 0, 0
	for _, move := range step.Moves {
		for _, from := range move.Sources {
			if from.Rank != rank {
				fetches, t.PullReds = 1, t.PullReds || from.Rank == Everyone
				t.addTransfer(p, rank, from, Load{Received: 1})
			}
		}
		for _, to := range move.Destinations {
			if to.Rank != rank {
				sends, t.Multicasts = 1, t.Multicasts || to.Rank == Everyone
				t.addTransfer(p, rank, to, Load{Sent: 1})
			}
		}
	}
	return fetches + sends
}

// addTransfer puts a load on the issuer's link, and its opposite on those at the other end.
func (t *Traffic) addTransfer(p *Plan, rank int, place Place, near Load) {
	far := Load{Sent: near.Received, Received: near.Sent}
	first, count := p.Reach(rank, place)
	t.Ranks[rank].add(near)
	for peer := first; peer < first+count; peer++ {
		t.Ranks[peer].add(far)
	}
	if t.Groups == nil {
		return
	}
	size, crosses := p.Machine.GroupSize, false
	for group := first / size; group <= (first+count-1)/size; group++ {
		if group != rank/size {
			t.Groups[group].add(far)
			crosses = true
		}
	}
	if crosses {
		t.Groups[rank/size].add(near)
	}
}

func (l *Load) add(more Load) { l.Sent, l.Received = l.Sent+more.Sent, l.Received+more.Received }

// bound treats each run of size ranks as one party.
func (p *Plan) bound(size int, multicasts, pullReds bool) Bound {
	whole := float64(p.Slices)
	share := whole * float64(size) / float64(p.Ranks)
	others := whole - share
	if size == p.Ranks {
		return Bound{}
	}
	in, out := p.Collective.Input(), p.Collective.Output()
	switch {
	case !p.Collective.MovesData():
		return Bound{}
	case in.PerRank && out.PerRank:
		return Bound{others * float64(size), others * float64(size)}
	case out.PerRank && (multicasts || out.RootOnly):
		return Bound{share, others}
	case in.PerRank && (pullReds || in.RootOnly):
		return Bound{others, share}
	case p.Collective.PerRank():
		return Bound{others, others}
	case p.Collective.Rooted():
		return Bound{whole, whole}
	default:
		// It takes n-1 transfers of an element for the first party to have its sum, and n-1 more for the rest.
		// With the switch's help, each must still give its contribution and get the sum.
		b := Bound{2 * others, 2 * others}
		if multicasts || pullReds {
			b.Sent = whole
		}
		if pullReds {
			b.Received = whole
		}
		return b
	}
}

// Counters returns the most counters that a channel keeps live on any rank under the counted protocol: one for
// each rank that delivers to it, itself included if it multicasts. The plan must be one that New made or
// Measure accepts. It does not block.
func (p *Plan) Counters() int {
	counters, lastSender, most := make([]int, p.Ranks), make([]int, p.Ranks), 0
	for rank, schedule := range p.Schedules {
		for i := range schedule.Steps {
			for receiver := range p.receivers(rank, &schedule.Steps[i]) {
				if lastSender[receiver] != rank+1 {
					lastSender[receiver] = rank + 1
					counters[receiver]++
					most = max(most, counters[receiver])
				}
			}
		}
	}
	return most
}

// receivers yields the rank that each of a step's puts and reds reaches, or for a multicast all of them.
func (p *Plan) receivers(rank int, step *Step) iter.Seq[int] {
	return func(yield func(int) bool) {
		for i := range step.Moves {
			for _, to := range step.Moves[i].Destinations {
				first, count := p.Reach(rank, to)
				for receiver := first; to.Rank != rank && receiver < first+count; receiver++ {
					if !yield(receiver) {
						return
					}
				}
			}
		}
	}
}
