package collectives

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives/internal/health"
)

// Errors to match with errors.Is.
var (
	// ErrTimeout means that a rank waited too long for another.
	ErrTimeout = health.ErrTimeout
	// ErrMismatch means that ranks disagreed on a call.
	ErrMismatch = health.ErrMismatch
	// ErrAborted means that a rank stopped the communicator: by Abort, by Close with a call in
	// flight or before one that needs it, by a call that follows another communicator's failed one, by running two
	// calls at once, or by misusing the device API.
	ErrAborted = health.ErrAborted
	// ErrLost means that a rank's process ended without closing, or can no longer be reached. It matches ErrAborted too.
	ErrLost = health.ErrLost
	// ErrFabric means that the fabric reported a failed transfer that could not safely be repeated.
	ErrFabric = health.ErrFabric
	// ErrClosed means that the communicator, or a device or stream, has been closed. It is [cftdev.ErrClosed].
	ErrClosed = cftdev.ErrClosed
)

var (
	errNoComm       = errors.New("communicator is nil or was not made by NewLocal or Join")
	errDeviceClosed = fmt.Errorf("device is %w", ErrClosed)
	errNoContext    = errors.New("ctx is nil")
)

// An error lists every rank's number in the job up to this many, and beyond that those that it blames.
const maxListedRanks = 16

// Error is a failure that involves other ranks. It matches one of [ErrTimeout], [ErrMismatch],
// [ErrAborted], [ErrLost], [ErrFabric] and [ErrViolation], and the cause given to [Comm.Abort]. If it comes of another
// communicator's failure it matches ErrAborted, and the kind of the first failure too.
//
// One from Join has no communicator to fail. One from Alloc, Register, Reserve, Split or Grow may only have refused that call: [Comm.Err] tells.
// Grow's then gives ranks their numbers in the job.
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

	failure health.Failure
	// team has each rank's number in the job, unless the communicator is the job's own.
	team []int
}

func (e *Error) Error() string {
	text := e.who()
	if e.Call != 0 {
		text += fmt.Sprintf(", call %d", e.Call)
	}
	return fmt.Sprintf("%s: %v%s", text, &e.failure, e.legend())
}

// Unwrap returns the kind of failure, and its cause if it has one.
func (e *Error) Unwrap() []error { return e.failure.Unwrap() }

// who names the rank that reports an error.
func (e *Error) who() string {
	text := "rank " + strconv.Itoa(e.Rank)
	if e.Name != "" {
		text += fmt.Sprintf(" of %q", e.Name)
	}
	if e.team != nil {
		text += fmt.Sprintf(" (job rank %d)", e.JobRank)
	}
	return text
}

// legend gives the numbers in the job of the ranks that the error may speak of, if they have others there.
func (e *Error) legend() string {
	var pairs []string
	for rank, inJob := range e.team {
		if len(e.team) <= maxListedRanks || slices.Contains(e.Ranks, rank) {
			pairs = append(pairs, fmt.Sprintf("rank %d is job rank %d", rank, inJob))
		}
	}
	if len(pairs) == 0 {
		return ""
	}
	return " [" + strings.Join(pairs, ", ") + "]"
}

// publicError returns a failure as the rank reports it, in a copy that the caller may keep or change.
func (c *Comm) publicError(f *health.Failure) error {
	return c.shared.settings.publicError(f, c.rank, c.Name())
}

func (s *settings) publicError(f *health.Failure, rank int, name string) error {
	e := &Error{
		Name: name, Rank: rank, JobRank: s.jobRank(rank), Ranks: slices.Clone(f.Ranks), Call: f.Call, FabricReport: f.FabricReport,
		failure: *f, team: s.jobRanks,
	}
	for _, blamed := range f.Ranks {
		e.JobRanks = append(e.JobRanks, s.jobRank(blamed))
	}
	return e
}

// publicIfFailure leaves any other error as it is.
func (c *Comm) publicIfFailure(err error) error {
	if failure, ok := errors.AsType[*health.Failure](err); ok {
		return c.publicError(failure)
	}
	return err
}

// failed adds the name of a method to its error, if it has one.
func failed(method string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", method, err)
}
