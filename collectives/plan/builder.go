package plan

// builder writes a plan one step at a time, for all ranks together.
type builder struct {
	plan *Plan
	n    int
	// mail holds, per rank and slot, the signal that announces it.
	mail [][]Signal
}

func newBuilder(r Request) *builder {
	return &builder{
		plan: &Plan{Request: r, Slices: r.Ranks, Schedules: make([]Schedule, r.Ranks)},
		n:    r.Ranks,
		mail: make([][]Signal, r.Ranks),
	}
}

// after returns the rank or slice that lies distance places after i, round the team.
func (b *builder) after(i, distance int) int { return ((i+distance)%b.n + b.n) % b.n }

func (b *builder) input(rank, slice int) Place {
	if b.plan.Collective == AllGather {
		slice = 0
	}
	return Place{Input, rank, slice}
}

func (b *builder) output(rank, slice int) Place {
	if b.plan.Collective == ReduceScatter {
		slice = 0
	}
	return Place{Output, rank, slice}
}

// slot makes a mailbox at receiver for sender's next step to fill.
func (b *builder) slot(sender, receiver, slice int, partial bool) Place {
	slots := &b.plan.Schedules[receiver].Slots
	*slots = append(*slots, Slot{Sender: sender, Partial: partial})
	step := len(b.plan.Schedules[sender].Steps)
	b.mail[receiver] = append(b.mail[receiver], Signal{Peer: sender, Step: step, Slice: slice})
	return Place{Mailbox, receiver, len(*slots) - 1}
}

// step adds a step that waits for the mail it reads and signals the mail it writes.
func (b *builder) step(rank int, moves ...Move) {
	schedule := &b.plan.Schedules[rank]
	step := Step{Moves: moves}
	for _, move := range moves {
		for _, from := range move.Sources {
			if from.Area == Mailbox {
				step.Waits = append(step.Waits, b.mail[rank][from.Index])
			}
		}
		for _, to := range move.Destinations {
			if to.Area == Mailbox {
				step.Signals = append(step.Signals, Signal{Peer: to.Rank, Step: len(schedule.Steps), Slice: move.Slice})
			}
		}
	}
	schedule.Steps = append(schedule.Steps, step)
}

func copyMove(slice int, from, to Place) Move {
	return Move{Slice: slice, Sources: []Place{from}, Destinations: []Place{to}}
}

// alone plans for a team of one.
func (b *builder) alone() { b.step(0, copyMove(0, b.input(0, 0), b.output(0, 0))) }
