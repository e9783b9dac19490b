package costmodel

import "github.com/weft-gpu/weft/collectives/plan"

// Accesses counts reads and writes of whole slices.
type Accesses struct {
	// Buffers are the caller's, and Mailboxes are scratch space.
	Buffers, Mailboxes int
}

// Work is what the cost model needs to know of a plan. It does not depend on the message.
type Work struct {
	Ranks int
	// Exchanges is the longest chain of transfers in a round, and Steps the most steps that a rank takes.
	Exchanges, Steps int
	// Fill is the rounds that a pipeline takes to fill: a chain of moves may be longer than any one rank's part.
	Fill float64
	// Signals is the most that a rank gives and awaits in a round.
	Signals int
	// Link is the slices that cross the busiest link, in its busier direction.
	Link int
	// Switched is set if the switch multicasts or reduces.
	Switched bool
	// Busiest is the accesses of the rank that makes the most, and All those of all ranks.
	Busiest, All Accesses
	// Slots is the mailboxes that all ranks together fill in a round.
	Slots int
	// Stages are the steps of the rank that has the most to issue.
	Stages []Stage
}

// WorkOf sums up a plan. Without a switch that multicasts, a rank reaches each of the others in turn.
func WorkOf(p *plan.Plan, multicasts bool) (Work, error) {
	traffic, err := plan.Measure(p)
	if err != nil {
		return Work{}, err
	}
	w := Work{Ranks: p.Ranks, Exchanges: traffic.Exchanges, Switched: multicasts && (traffic.Multicasts || traffic.PullReds)}
	chain, longestPart, mostLoad := 1, 1, 0
	for rank, schedule := range p.Schedules {
		if stages, load := stagesOf(p, rank, multicasts); load > mostLoad {
			w.Stages, mostLoad = stages, load
		}
		var own Accesses
		var part, signals, fetched, sent, filled int
		count := func(places []plan.Place) (remote int) {
			for _, place := range places {
				n := 1
				if !multicasts {
					_, n = p.Reach(rank, place)
				}
				if place.Area == plan.Input || place.Area == plan.Output {
					own.Buffers += n
				} else {
					own.Mailboxes += n
				}
				if place.Rank != rank {
					remote += n
				}
			}
			return remote
		}
		for i, step := range schedule.Steps {
			if len(step.Moves) > 0 {
				part, chain = part+1, max(chain, traffic.Starts[rank][i]+1)
			}
			signals += len(step.Waits) + len(step.Signals)
			for _, move := range step.Moves {
				before := own.Mailboxes
				fetched += count(move.Sources)
				filled += own.Mailboxes - before
				sent += count(move.Destinations)
			}
		}
		w.Steps, w.Signals = max(w.Steps, len(schedule.Steps)), max(w.Signals, signals)
		longestPart = max(longestPart, part)
		w.Link = max(w.Link, traffic.Ranks[rank].Sent, traffic.Ranks[rank].Received)
		if !multicasts && (traffic.Multicasts || traffic.PullReds) { // Its peers fetch as much from it as it does from them.
			w.Link = max(w.Link, fetched+sent)
		}
		w.Slots += min(filled, p.Slots)
		w.All.Buffers, w.All.Mailboxes = w.All.Buffers+own.Buffers, w.All.Mailboxes+own.Mailboxes
		if own.Buffers+own.Mailboxes > w.Busiest.Buffers+w.Busiest.Mailboxes {
			w.Busiest = own
		}
	}
	w.Fill = max(0, float64(chain)/float64(longestPart)-1)
	return w, nil
}
