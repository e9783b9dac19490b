package plan

import "sync"

// builder collects the moves that an algorithm gives it, a step at a time. A step must come after those
// whose results it reads, on any rank. The signals follow from the moves: see hazards.
type builder struct {
	plan *Plan
	n    int
	// lag is given to the steps from now on.
	lag int
	// nextSlot and nextStep are each rank's first unused slot and step.
	nextSlot, nextStep []int
	*workspace

	places arena[Place]
	moves  arena[Move]
}

// workspace is the memory that a plan needs only while it is made.
type workspace struct {
	hazards hazards
	// drafts holds the steps until each rank's number of them is known.
	drafts []draft
}

type draft struct {
	rank, lag int32
	moves     []Move
}

var workspaces = sync.Pool{New: func() any { return new(workspace) }}

func newBuilder(r Request) *builder {
	p := &Plan{Request: r, Slices: r.slices(), Sets: 2, Schedules: make([]Schedule, r.Ranks)}
	w := workspaces.Get().(*workspace)
	w.hazards.reset(p)
	return &builder{plan: p, n: r.Ranks, nextSlot: make([]int, r.Ranks), nextStep: make([]int, r.Ranks), workspace: w}
}

func (b *builder) input(rank, slice int) Place {
	switch {
	case b.plan.InPlaceOnly():
		return b.output(rank, slice)
	case b.plan.isShare(Input):
		slice = 0
	}
	return Place{Area: Input, Rank: rank, Index: slice}
}

func (b *builder) output(rank, slice int) Place {
	if b.plan.isShare(Output) {
		slice = 0
	}
	return Place{Area: Output, Rank: rank, Index: slice}
}

// slot returns a new mailbox of a rank.
func (b *builder) slot(rank int) Place {
	index := b.nextSlot[rank]
	b.nextSlot[rank]++
	return Place{Area: Mailbox, Rank: rank, Index: index}
}

// commonSlots returns the first of n new slots that have the same indices on every rank of a team.
func (b *builder) commonSlots(team []int, n int) (first int) {
	for _, rank := range team {
		first = max(first, b.nextSlot[rank])
	}
	for _, rank := range team {
		b.nextSlot[rank] = first + n
	}
	return first
}

func (b *builder) copy(slice int, from, to Place) Move {
	return Move{Slice: slice, Sources: b.places.of(from), Destinations: b.places.of(to)}
}

// move copies its lists, so the caller may reuse them.
func (b *builder) move(slice int, sources, destinations []Place) Move {
	return Move{Slice: slice, Sources: b.places.of(sources...), Destinations: b.places.of(destinations...)}
}

// step adds a step, unless it has no moves. It copies the list.
func (b *builder) step(rank int, moves ...Move) {
	if len(moves) > 0 {
		kept := b.moves.of(moves...)
		b.hazards.follow(rank, b.nextStep[rank], kept)
		b.addStep(rank, kept)
	}
}

func (b *builder) addStep(rank int, moves []Move) {
	b.drafts = add(b.drafts, draft{int32(rank), int32(b.lag), moves})
	b.nextStep[rank]++
}

func (b *builder) finish() *Plan {
	for rank := range b.n {
		b.plan.Slots = max(b.plan.Slots, b.nextSlot[rank])
		// A closing step keeps the rank in the call until its peers are done with its buffers.
		if b.hazards.close(rank, b.nextStep[rank]) || b.nextStep[rank] == 0 {
			b.addStep(rank, nil)
		}
	}
	steps := arena[Step]{free: make([]Step, len(b.drafts))}
	for rank := range b.n {
		b.plan.Schedules[rank].Steps = steps.take(b.nextStep[rank])[:0]
	}
	for _, d := range b.drafts {
		schedule := &b.plan.Schedules[d.rank]
		schedule.Steps = append(schedule.Steps, Step{Lag: int(d.lag), Moves: d.moves})
	}
	b.hazards.wrapAround()
	b.hazards.writeSignals()

	// The pool must not keep the plan alive.
	clear(b.drafts)
	b.drafts, b.hazards.plan = b.drafts[:0], nil
	workspaces.Put(b.workspace)
	return b.plan
}

// count returns 0 to n-1.
func count(n int) []int {
	numbers := make([]int, n)
	for i := range numbers {
		numbers[i] = i
	}
	return numbers
}

// wrap returns i modulo n, for a negative i too.
func wrap(i, n int) int { return (i%n + n) % n }
