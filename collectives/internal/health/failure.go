// Package health finds out that a communicator has failed and why, tells its ranks in every process, and closes a rank
// without freeing memory that a kernel may still use.
package health

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/job/rendezvous"
)

// The kinds of failure. Package collectives documents them.
var (
	ErrTimeout  = errors.New("timed out")
	ErrMismatch = errors.New("ranks disagree")
	ErrAborted  = errors.New("aborted")
	ErrLost     = fmt.Errorf("%w by the loss of a process", ErrAborted)
	ErrFabric   = errors.New("fabric error")
)

// ErrCommClosed is the error of a rank that has closed without a failure.
var ErrCommClosed = fmt.Errorf("communicator is %w", device.ErrClosed)

// Failure is what went wrong, in terms that hold for every rank. It is not changed once a Group has it.
type Failure struct { //nolint:errname // The manual calls it a failure.
	// FirstKind is set if another communicator's failure caused this one, and is that failure's kind.
	Kind, FirstKind, Cause error
	Detail                 string
	// Ranks, Call and FabricReport are as in the public Error.
	Ranks        []int
	Call         uint64
	FabricReport uint8
	// Provisional marks a failure whose cause is not known yet, such as a peer's abort flag.
	Provisional bool

	// notes has the final status of the ranks at fault. It is not sent to other processes.
	notes string
	// exited says that the processes of Ranks are known to have ended.
	exited bool
	// follows marks the failure of a local rank whose work follows a failed call of another communicator.
	follows bool
}

func (f *Failure) Error() string { return fmt.Sprintf("%v: %s%s", f.Kind, f.Detail, f.notes) }

func (f *Failure) Unwrap() []error {
	return slices.DeleteFunc([]error{f.Kind, f.FirstKind, f.Cause}, func(err error) bool { return err == nil })
}

// replaces reports whether a failure says more than an earlier one, which may be nil.
func (f *Failure) replaces(before *Failure) bool {
	return before == nil || before.Provisional && !f.Provisional
}

// TimedOut reports whether this communicator timed out, and not just one that it followed.
func (f *Failure) TimedOut() bool { return errors.Is(f.Kind, ErrTimeout) }

// InChild returns a parent's failure as that of a communicator of some of its ranks.
func (f *Failure) InChild(members []int) *Failure {
	child := &Failure{Kind: f.Kind, FirstKind: f.FirstKind, Detail: "the parent failed: " + f.Detail}
	for rank, member := range members {
		if slices.Contains(f.Ranks, member) {
			child.Ranks = append(child.Ranks, rank)
		}
	}
	return child
}

// AbortedBy blames a rank for what it did. cause may be nil.
func AbortedBy(rank int, why string, cause error) *Failure {
	f := &Failure{Ranks: []int{rank}, Kind: ErrAborted, Cause: cause, Detail: fmt.Sprintf("rank %d %s", rank, why)}
	if cause != nil {
		f.Detail += ": " + cause.Error()
	}
	return f
}

// ClosedBefore is the failure of a call that needs a rank which has closed.
func ClosedBefore(rank int, call string) *Failure {
	return AbortedBy(rank, "has closed, so it will never take part in "+call, nil)
}

// wireKinds are the kinds of failure that pass between processes, by index.
var wireKinds = []error{ErrAborted, ErrTimeout, ErrMismatch, ErrLost, ErrFabric}

type wireFailure struct {
	// FirstKind counts from 1.
	Kind, FirstKind int
	Ranks           []int
	Call            uint64
	FabricReport    uint8
	Detail          string
	Exited          bool
}

// Post sends the failure to the other processes of a group.
func (f *Failure) Post(to *rendezvous.Group) {
	kind, detail := max(0, slices.Index(wireKinds, f.Kind)), fmt.Sprintf("%.*s", maxDetailRunes, f.Detail)
	firstKind := 1 + slices.Index(wireKinds, f.FirstKind)
	text, _ := json.Marshal(wireFailure{kind, firstKind, f.Ranks, f.Call, f.FabricReport, detail, f.exited}) // It cannot fail.
	to.Post(failureTopic, text)
}

func decodeFailure(sender, ranks int, data []byte) *Failure {
	var w wireFailure
	outside := func(rank int) bool { return rank < 0 || rank >= ranks }
	if json.Unmarshal(data, &w) != nil || w.Kind < 0 || w.Kind >= len(wireKinds) || w.FirstKind < 0 || w.FirstKind > len(wireKinds) ||
		slices.ContainsFunc(w.Ranks, outside) {
		return AbortedBy(sender, "reported a failure that cannot be read", nil)
	}
	f := &Failure{Ranks: w.Ranks, Call: w.Call, FabricReport: w.FabricReport, Kind: wireKinds[w.Kind], Detail: w.Detail, exited: w.Exited}
	if w.FirstKind > 0 {
		f.FirstKind = wireKinds[w.FirstKind-1]
	}
	return f
}
