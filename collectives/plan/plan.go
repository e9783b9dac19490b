// Package plan turns a collective and a team of ranks into a schedule, and proves schedules right. It is
// pure Go and needs no device.
//
// A plan cuts the message into equal slices and tells each rank, step by step, which slices to read,
// reduce and write, and whom to wait for. It does not depend on the message's size or type. Each of a
// kernel's CTAs is a channel with slots of its own, and repeats the plan in rounds, taking another piece
// of every slice through it each time.
package plan

import "fmt"

// Plan is a schedule for every rank.
//
// Before a rank touches a peer's input or output, and before it ends, it has heard that the peer has
// begun the call. Successive calls alternate between two copies of the slots.
type Plan struct {
	Request
	// Slices is the number of equal parts of the whole message.
	Slices int
	// Slots is the number of mailboxes, or of accumulators, that a round may use on a rank.
	Slots int
	// Sets is 1 if every round uses the same slots, or 2 if rounds alternate between two sets of them.
	Sets int
	// Schedules is indexed by rank.
	Schedules []Schedule
}

// Schedule is one rank's part of a plan.
type Schedule struct {
	Steps []Step
}

// Step waits for its signals, makes its moves in any order, and when they are complete gives its signals.
type Step struct {
	// Lag pipelines the rounds: on its i-th pass through its steps, a rank takes this one through round
	// i-Lag, if there is such a round. Lags do not fall from one step to the next.
	Lag     int
	Waits   []Signal
	Moves   []Move
	Signals []Signal
}

// Signal orders a step of one rank before a step of another. It is listed among the sender's signals and
// the receiver's waits. One from a rank to itself is a fence between its pointer accesses and its transfers.
type Signal struct {
	Kind SignalKind
	// Peer is the other rank.
	Peer int
	// Step is the index of the sender's step.
	Step int
	// Back is how many rounds before the receiver's the sender's step was. The first rounds do not wait.
	Back int
}

// SignalKind says which of the sender's accesses a signal follows, up to and including its step's.
type SignalKind uint8

// The kinds of signal.
const (
	// Delivered follows puts and reds to the receiver, which may then use that memory by pointer. Every
	// step that writes to a rank sends it one, and they are awaited in the order sent, so that a count of
	// bytes can stand for them.
	Delivered SignalKind = iota + 1
	// Fetched follows gets and pullReds from the receiver, which may then overwrite that memory by pointer.
	Fetched
	// Released follows the sender's use of its own memory by pointer, which the receiver's transfers may
	// then reach. For a slot that has been read it is a credit.
	Released
)

func (k SignalKind) String() string {
	return nameOf(k, Delivered, "SignalKind", "delivered", "fetched", "released")
}

// Move reduces its sources in order, or copies its only one, and writes the result to every destination.
// A rank reaches its own places by pointer, and the others with a get or a put. A local destination comes first.
type Move struct {
	// Slice is the slice of the message that the data belongs to. For AllToAll that is the receiver's rank.
	Slice        int
	Sources      []Place
	Destinations []Place
	// Red reduces the result into the destinations, which are not local, instead of overwriting them.
	Red bool
}

// Area is one of the buffers that a rank has in a call.
type Area uint8

// The areas.
const (
	Input Area = iota
	Output
	// Mailbox is a slot of scratch space, which holds nothing at the start of a call.
	Mailbox
	// Accumulator is a slot that takes reds. It holds the reduction's identity between calls, and reading it
	// puts that back.
	Accumulator
)

func (a Area) String() string {
	return nameOf(a, Input, "Area", "input", "output", "mailbox", "accumulator")
}

// Everyone is the Rank of a multicast place: the same place on every rank that the sender's multicast
// reaches, its own included. Writing there is a multimem put or red, and reading is a pullRed.
const Everyone = -1

// Place is a slice of a rank's input or output, or one of its slots. AllGather's input and
// ReduceScatter's output hold a single slice, which in place is the rank's own slice of the other.
type Place struct {
	Area Area
	// Partial marks a mailbox that holds a reduction over some of the ranks, but not all.
	Partial bool
	Rank    int
	Index   int
}

// Reach returns the consecutive ranks that a place stands for when rank names it.
func (p *Plan) Reach(rank int, place Place) (first, count int) {
	switch size := p.Machine.GroupSize; {
	case place.Rank != Everyone:
		return place.Rank, 1
	case p.Machine.GroupMulticast && size > 0:
		return rank - rank%size, size
	default:
		return 0, p.Ranks
	}
}

// nameOf spells a value that counts from first.
func nameOf[T ~uint8](value, first T, typeName string, names ...string) string {
	if value < first || int(value-first) >= len(names) {
		return fmt.Sprintf("%s(%d)", typeName, uint8(value))
	}
	return names[value-first]
}
