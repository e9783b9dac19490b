package health

import (
	"cmp"
	"context"
	"errors"

	"github.com/weft-gpu/weft/internal/device"
)

// Halt implements device.Owner.
func (r *Rank) Halt() error {
	if _, err := r.Peek(); err != nil {
		r.Group.stop()
	}
	_, err := r.Peek()
	return err
}

// Sibling implements device.Owner.
func (r *Rank) Sibling(other device.Owner) bool {
	peer := other.(*Rank)
	return peer.Job == r.Job && peer.JobRank != r.JobRank
}

// Refusal is Err for a call on s. A call that is refused for a failure counts as failed, so what follows it on s fails too.
func (r *Rank) Refusal(s *device.Stream) error {
	failure, err := r.Peek()
	if failure != nil {
		r.Group.noteReported()
		r.Engine.Order().Refuse(s)
	}
	return err
}

// awaitErr returns the error of a rank that has a failed call. Its kernels may still be reporting it.
func (r *Rank) awaitErr() (err error) {
	waitFor(returnGrace, func() bool {
		failure := r.Group.Check()
		err = r.Err()
		return failure != nil && !failure.Provisional || errors.Is(err, device.ErrClosed)
	})
	if err == nil {
		err = r.Describe(AbortedBy(r.Index, "left a call undone", nil))
	}
	return err
}

// noteReported records that the program has been given the group's failure, and with it any failure that it follows.
func (g *Group) noteReported() {
	if g.reported.Store(true); !g.failure.Load().follows {
		return
	}
	for _, r := range g.Ranks {
		for _, other := range r.Engine.Order().FailedPredecessors() {
			other.(*Rank).Group.reported.Store(true)
		}
	}
}

// DismissPredecessors keeps the failed calls that this rank's calls followed from failing any later work. Their
// communicators stay open, to be shrunk or closed in turn.
func (r *Rank) DismissPredecessors(ctx context.Context) {
	for _, other := range r.Engine.Order().FailedPredecessors() {
		if first := other.(*Rank); !first.Closing.Load() && first.Err() != nil {
			first.Engine.Order().Dismiss()
			first.Group.stop()
			first.Group.Settle(ctx)
			first.withdraw()
		}
	}
}

// followedFailure returns the failure of a local rank whose work follows a failed call of another communicator, or nil.
// Unless a kernel has reported such a failure, it looks only at the ranks whose kernels would not.
func (g *Group) followedFailure(kernelReported bool) (found *Failure) {
	for _, r := range g.Ranks {
		var stale bool
		order := r.Engine.Order()
		r.IfAttached(func() { stale = order.SawRetiredLaunch() })
		if stale {
			return AbortedBy(r.Index, "is on a device that replayed a graph with a call of a closed communicator: after Shrink or Close, capture it again", device.ErrClosed)
		}
		if !kernelReported && !order.Unwatched() {
			continue
		}
		for _, other := range order.FailedPredecessors() {
			if found = other.(*Rank).failureOfFollower(r.Index); !found.Provisional {
				return found
			}
		}
	}
	return found
}

// failureOfFollower returns the failure of a rank of another communicator, whose work follows a failed call of r.
// It does not call Check, which looks at what r follows and so might lead back to the caller.
func (r *Rank) failureOfFollower(rank int) *Failure {
	first := r.Group.failure.Load()
	if final := r.final.Load(); final != nil {
		if first = *final; first == nil {
			return follows(rank, ErrCommClosed)
		}
	} else if first == nil || first.Provisional {
		if first = r.Group.readReports(); first == nil || first.Provisional {
			return follows(rank, nil)
		}
	}
	f := follows(rank, r.Describe(first))
	f.FirstKind = cmp.Or(first.FirstKind, first.Kind)
	return f
}

// follows is the failure of a rank whose work follows a failed call. Without that call's error it is provisional.
func follows(rank int, first error) *Failure {
	f := AbortedBy(rank, "made a call that follows a failed call of another communicator", first)
	f.follows, f.Provisional = true, first == nil
	return f
}
