package collectives

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/internal/device"
)

// Errors to match with errors.Is.
var (
	// ErrTimeout means that a rank waited too long for another.
	ErrTimeout = errors.New("timed out")
	// ErrMismatch means that ranks disagreed on a call.
	ErrMismatch = errors.New("ranks disagree")
	// ErrAborted means that a rank stopped the communicator: by Abort, by Close with a call in
	// flight or before one that needs it, by a call that follows another communicator's failed one, by running two
	// calls at once, or by misusing the device API.
	ErrAborted = errors.New("aborted")
	// ErrLost means that a rank's process ended without closing, or can no longer be reached. It matches ErrAborted too.
	ErrLost = fmt.Errorf("%w by the loss of a process", ErrAborted)
	// ErrFabric means that the fabric reported a failed transfer that could not safely be repeated.
	ErrFabric = errors.New("fabric error")
	// ErrClosed means that the communicator, or a device or stream, has been closed. It is [cftdev.ErrClosed].
	ErrClosed = cftdev.ErrClosed
)

var (
	errNoComm       = errors.New("communicator is nil or was not made by NewLocal or Join")
	errCommClosed   = fmt.Errorf("communicator is %w", ErrClosed)
	errDeviceClosed = fmt.Errorf("device is %w", ErrClosed)
	errNoContext    = errors.New("ctx is nil")
)

// Error is a failure that involves other ranks. It matches one of [ErrTimeout], [ErrMismatch],
// [ErrAborted], [ErrLost], [ErrFabric] and [ErrViolation], and the cause given to [Comm.Abort]. If it comes of another
// communicator's failure it matches ErrAborted, and the kind of the first failure too.
//
// One from Join has no communicator to fail. One from Alloc, Register, Reserve or Split may only have refused that call: [Comm.Err] tells.
type Error struct {
	// Name is the communicator's, from [WithName].
	Name string
	// Rank is the rank that reports the error, and JobRank its [Comm.JobRank].
	Rank, JobRank int
	// Ranks are those at fault, in order: the ones that did not call, that differ from the majority,
	// that aborted or that were lost. It is empty if none can be named. JobRanks has their numbers in the job.
	Ranks, JobRanks []int
	// Call is the number of the collective that failed, counting from 1 as they run, replays included.
	// It is 0 if the failure was not a collective's: sends and receives take no such number.
	Call uint64
	// FabricReport is the hardware's own account of an [ErrFabric]. NVIDIA does not document its bits.
	FabricReport uint8

	kind, cause error
	// firstKind is that of the other communicator's failure that this one comes of, if any.
	firstKind error
	detail    string
	// team has each rank's number in the job, unless the communicator is the job's own.
	team []int
	// notes is what other processes have added to detail. It is not passed on.
	notes string
	// provisional marks a failure whose cause is not known yet, such as a peer's abort flag.
	provisional bool
	// follows marks the failure of a local rank whose work follows another communicator's.
	follows bool
}

func (e *Error) Error() string {
	text := e.who()
	if e.Call != 0 {
		text += fmt.Sprintf(", call %d", e.Call)
	}
	return fmt.Sprintf("%s: %v: %s%s%s", text, e.kind, e.detail, e.notes, e.legend())
}

// Unwrap returns the kind of failure, and its cause if it has one.
func (e *Error) Unwrap() []error {
	return slices.DeleteFunc([]error{e.kind, e.firstKind, e.cause}, func(err error) bool { return err == nil })
}

// replaces reports whether a failure says more than an earlier one, which may be nil.
func (e *Error) replaces(before *Error) bool {
	return before == nil || before.provisional && !e.provisional
}

// timedOut is false where only an earlier communicator did.
func (e *Error) timedOut() bool { return errors.Is(e.kind, ErrTimeout) }

// inChild returns a parent's failure as that of a communicator of some of its ranks.
func (e *Error) inChild(members []int) *Error {
	child := &Error{kind: e.kind, firstKind: e.firstKind, detail: "the parent failed: " + e.detail}
	for rank, member := range members {
		if slices.Contains(e.Ranks, member) {
			child.Ranks = append(child.Ranks, rank)
		}
	}
	return child
}

func abortedBy(rank int, why string, cause error) *Error {
	e := &Error{Ranks: []int{rank}, kind: ErrAborted, cause: cause, detail: fmt.Sprintf("rank %d %s", rank, why)}
	if cause != nil {
		e.detail += ": " + cause.Error()
	}
	return e
}

func closedBefore(rank int, call string) *Error {
	return abortedBy(rank, "has closed, so it will never take part in "+call, nil)
}

// diagnose explains the report of one rank's kernel.
func diagnose(rank int, report engine.Report) *Error {
	var e *Error
	own, verb := report.Own(rank), "called"
	if own != nil && own.InKernel {
		verb = fmt.Sprintf("in CTA %d called", report.CTA)
	}
	switch report.Fault {
	case device.FaultMismatch, device.FaultTimeout:
		// Ranks that disagree may wait for different things, and a third may be absent too.
		if len(report.Sides) > 0 {
			e = diagnoseSides(rank, report)
		} else if e = disagreement(report.Headers, verb); e == nil {
			e = stall(rank, report)
		}
	case device.FaultOverlap:
		e = abortedBy(rank, "ran two calls at once; order each replay of your own CUDA graphs against the rank's other calls", nil)
	case device.FaultPeerFailed:
		e = abortedBy(report.Detail, "gave up", nil)
		e.provisional = true
	case device.FaultFollowsFailure:
		e = follows(rank, nil)
	case device.FaultPeerClosed:
		e = closedBefore(report.Detail, "a call of rank "+strconv.Itoa(rank))
		if own != nil {
			e = cmp.Or(disagreement(report.Headers, verb), closedBefore(report.Detail, own.String()))
		}
	case device.FaultFabric:
		detail := fmt.Sprintf("a transfer of rank %d failed with report %#x", rank, report.Detail)
		e = &Error{Ranks: []int{rank}, FabricReport: uint8(report.Detail), kind: ErrFabric, detail: detail}
	case device.FaultMisuse:
		why := fmt.Sprintf("used barrier or counter %d, which is not reserved or belongs to another team", report.Detail)
		e = abortedBy(rank, why, nil)
	case device.FaultNoChannel:
		e = abortedBy(rank, fmt.Sprintf("called a collective in CTA %d, and Needs.Channels reserved %d", report.CTA, report.Detail), nil)
	case device.FaultSameDirection:
		peer, verb := report.Detail, "receive from"
		if report.Sides[0].Sends {
			verb = "send to"
		}
		detail := fmt.Sprintf("ranks %d and %d both began to %s the other: both need SendRecv", min(rank, peer), max(rank, peer), verb)
		e = &Error{Ranks: []int{max(rank, peer)}, kind: ErrMismatch, detail: detail}
	default:
		e = abortedBy(rank, "was interrupted", nil)
	}
	e.Call = report.Call
	return e
}

// disagreement blames the ranks that differ from the commonest version of the call, or in a tie from
// the lowest rank's. It is nil if all that were heard from agree.
func disagreement[T comparable](calls []*T, verb string) *Error {
	var versions [][]int // the ranks behind each
	for rank, call := range calls {
		if call == nil {
			continue
		}
		i := slices.IndexFunc(versions, func(ranks []int) bool { return *calls[ranks[0]] == *call })
		if i < 0 {
			i, versions = len(versions), append(versions, nil)
		}
		versions[i] = append(versions[i], rank)
	}
	if len(versions) < 2 {
		return nil
	}
	slices.SortStableFunc(versions, func(a, b []int) int { return len(b) - len(a) })
	var parts []string
	for _, ranks := range versions {
		parts = append(parts, fmt.Sprintf("%s %s %.400v", rankList(ranks), verb, *calls[ranks[0]]))
	}
	return &Error{
		Ranks:  slices.Sorted(slices.Values(slices.Concat(versions[1:]...))),
		kind:   ErrMismatch,
		detail: strings.Join(parts, ", but "),
	}
}

// differing is disagreement for ranks that have all been heard from.
func differing(values []string, verb string) *Error {
	heard := make([]*string, len(values))
	for rank := range values {
		heard[rank] = &values[rank]
	}
	return disagreement(heard, verb)
}

// stall blames the ranks that never began the call, since the one awaited may only have been waiting too.
func stall(rank int, report engine.Report) *Error {
	e := &Error{kind: ErrTimeout}
	if report.Headers[rank] == nil { // The kernel was not a collective.
		e.detail = fmt.Sprintf("a kernel of rank %d gave up waiting", rank)
		if report.Detail >= 0 {
			e.Ranks, e.detail = []int{report.Detail}, fmt.Sprintf("%s for rank %d", e.detail, report.Detail)
		}
		return e
	}
	for peer, call := range report.Headers {
		if call == nil {
			e.Ranks = append(e.Ranks, peer)
		}
	}
	call := report.Headers[rank]
	switch {
	case len(e.Ranks) > 0:
		e.detail = fmt.Sprintf("%s never began %v", rankList(e.Ranks), call)
	case report.Detail >= 0:
		e.Ranks = []int{report.Detail}
		e.detail = fmt.Sprintf("rank %d began %v but stopped answering rank %d", report.Detail, call, rank)
	default:
		e.detail = fmt.Sprintf("a transfer of rank %d never completed in %v", rank, call)
	}
	return e
}

func rankList(ranks []int) string {
	if len(ranks) == 1 {
		return "rank " + strconv.Itoa(ranks[0])
	}
	numbers := make([]string, len(ranks))
	for i, rank := range ranks {
		numbers[i] = strconv.Itoa(rank)
	}
	return "ranks " + strings.Join(numbers, ", ")
}
