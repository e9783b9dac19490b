// Package plan turns a collective and a team of ranks into a schedule. It is pure Go and needs no device.
//
// A plan cuts the message into equal slices and tells each rank, step by step, which slices to read,
// reduce and write, and whom to wait for. It does not depend on the message's size or type: a kernel
// repeats it over as many pieces of each slice as its scratch space requires.
package plan

import "fmt"

// MaxRanks is the largest team that New accepts.
const MaxRanks = 1024

// Collective is an operation that every rank of a team takes part in.
type Collective uint8

// The collectives. The zero Collective is invalid.
const (
	AllReduce Collective = iota + 1
	AllGather
	ReduceScatter
)

func (c Collective) String() string {
	switch c {
	case AllReduce:
		return "AllReduce"
	case AllGather:
		return "AllGather"
	case ReduceScatter:
		return "ReduceScatter"
	}
	return fmt.Sprintf("Collective(%d)", uint8(c))
}

// Algorithm is a family of schedules.
type Algorithm uint8

// The algorithms. The zero Algorithm is invalid.
const (
	// OneShot sends every rank what it needs in one exchange.
	OneShot Algorithm = iota + 1
	// TwoShot is a ReduceScatter and then an AllGather, of one exchange each. For those two
	// collectives it is the same as OneShot.
	TwoShot
	// Ring passes slices from each rank to the next.
	Ring
)

func (a Algorithm) String() string {
	switch a {
	case OneShot:
		return "one-shot"
	case TwoShot:
		return "two-shot"
	case Ring:
		return "ring"
	}
	return fmt.Sprintf("Algorithm(%d)", uint8(a))
}

// Request says what to plan.
type Request struct {
	Collective Collective
	Algorithm  Algorithm
	Ranks      int
	// Direct asks for a plan that reaches into the peers' own buffers, and so needs no mailboxes.
	Direct bool
}

// Plan is a schedule for every rank.
type Plan struct {
	Request
	// Slices is the number of equal parts of the whole message.
	Slices int
	// Schedules is indexed by rank.
	Schedules []Schedule
}

// Schedule is one rank's part of a plan.
type Schedule struct {
	Steps []Step
	// Slots are the rank's mailboxes. Each is filled once and read once.
	Slots []Slot
}

// Slot is a mailbox for one slice.
type Slot struct {
	Sender int
	// Partial marks a reduction that still lacks some ranks.
	Partial bool
}

// Step waits for its signals, makes its moves in any order, and then signals.
// All of a step's moves have the same number of sources, and of destinations.
type Step struct {
	Waits   []Signal
	Moves   []Move
	Signals []Signal
}

// Signal tells Peer, or is told by Peer, that a step's moves are complete.
type Signal struct {
	Peer int
	// Step is the index of the sender's step.
	Step int
	// Slice is the slice that the step wrote to the receiver, or read from it.
	Slice int
}

// Move reduces its sources in order, or copies its only one, and writes the result to every destination.
// A local destination comes first.
type Move struct {
	Slice        int
	Sources      []Place
	Destinations []Place
}

// Area is one of the buffers that a rank has in a call.
type Area uint8

// The areas.
const (
	Input Area = iota
	Output
	Mailbox
)

// Place is a slice of a rank's input or output, or one of its slots. AllGather's input and
// ReduceScatter's output hold a single slice.
type Place struct {
	Area  Area
	Rank  int
	Index int
}

// CanBeDirect reports whether the algorithm has a direct plan for the collective.
func CanBeDirect(c Collective, a Algorithm) bool {
	return a == TwoShot || a == OneShot && c != AllReduce
}

// New makes a plan.
func New(r Request) (*Plan, error) {
	switch {
	case r.Collective < AllReduce || r.Collective > ReduceScatter:
		return nil, fmt.Errorf("plan: unknown collective %v", r.Collective)
	case r.Algorithm < OneShot || r.Algorithm > Ring:
		return nil, fmt.Errorf("plan: unknown algorithm %v", r.Algorithm)
	case r.Ranks < 1 || r.Ranks > MaxRanks:
		return nil, fmt.Errorf("plan: %d ranks: want 1 to %d", r.Ranks, MaxRanks)
	case r.Direct && !CanBeDirect(r.Collective, r.Algorithm):
		return nil, fmt.Errorf("plan: %v %v has no direct form", r.Algorithm, r.Collective)
	}
	b := newBuilder(r)
	switch {
	case r.Ranks == 1:
		b.alone()
	case r.Direct:
		b.direct()
	case r.Algorithm == Ring:
		b.ring()
	case r.Algorithm == OneShot && r.Collective == AllReduce:
		b.oneShot()
	default:
		b.twoShot()
	}
	return b.plan, nil
}
