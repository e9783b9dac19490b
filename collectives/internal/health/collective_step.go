package health

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/job/peers"
	"github.com/weft-gpu/weft/internal/job/rendezvous"
)

// stepTimeouts is how many set-up timeouts a step may take once every rank has come to it.
const stepTimeouts = 6

// ErrTooLong is the cause of a context that ended because a peer took too long.
var ErrTooLong = errors.New("the time was up")

// CollectiveStep runs step on the host once every process has called it with the same request. If one does not come,
// the communicator fails. The rank's group must have a Monitor.
func (r *Rank) CollectiveStep(ctx context.Context, request string, step func(context.Context) error) error {
	m := r.Group.Monitor
	setupTimeout, err := device.SetupTimeout()
	if err != nil {
		return err
	}
	ctx, done := EndWith(ctx, m.Healthy)
	defer done()
	select {
	case m.stepLock <- struct{}{}:
		defer func() { <-m.stepLock }()
	case <-ctx.Done():
		return cmp.Or(r.Err(), ctx.Err())
	}
	arrival, cancel := context.WithTimeoutCause(ctx, time.Duration(r.Timeout.Load()), ErrTooLong)
	defer cancel()
	if _, err = m.Exchange(arrival, request, peers.Message{}); err == nil {
		ctx, cancel := StepContext(ctx, setupTimeout)
		defer cancel()
		err = step(ctx)
	}
	if topics, ok := errors.AsType[*peers.TopicError](err); ok {
		return r.Describe(differing(topics.Topics, "called"))
	}
	if IsAbsence(err) {
		// Some ranks may have gone on as if the step had succeeded.
		if !r.Closing.Load() {
			r.Group.Abort(m.explainAbsence(request, err))
		}
		return cmp.Or(r.Err(), err)
	}
	if failure, ok := errors.AsType[*Failure](err); ok {
		return r.Describe(failure)
	}
	return err
}

// AwaitLocalRanks waits for each rank's channel to close, where all ranks are in this process. If one does not come, the
// communicator fails.
func (r *Rank) AwaitLocalRanks(ctx context.Context, step string, arrived []chan struct{}) error {
	came := func(rank int) bool {
		select {
		case <-arrived[rank]:
			return true
		default:
			return false
		}
	}
	for _, peer := range r.Group.Ranks {
		select {
		case <-arrived[peer.Index]:
		case <-peer.Done:
		case <-r.Done:
		case <-ctx.Done():
		}
		if came(peer.Index) {
			continue
		}
		if err := r.Err(); err != nil {
			return err
		}
		failure := ClosedBefore(peer.Index, step)
		if !peer.Closing.Load() {
			absent := &peers.AbsentError{Ranks: []int{peer.Index}, Cause: context.Cause(ctx)}
			for rank := peer.Index + 1; rank < len(arrived); rank++ {
				if !came(rank) {
					absent.Ranks = append(absent.Ranks, rank)
				}
			}
			failure = absenceFrom(step, r.Index, absent)
		}
		r.Group.Abort(failure)
		return r.Err()
	}
	return nil
}

// StepContext bounds a step that every process has come to.
func StepContext(ctx context.Context, setupTimeout time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, stepTimeouts*setupTimeout, ErrTooLong)
}

// EndWith returns a child of ctx that also ends with other, and for the same cause.
func EndWith(ctx, other context.Context) (_ context.Context, done func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// IsAbsence reports whether err comes from an exchange that some ranks took no part in.
func IsAbsence(err error) bool {
	_, ok := errors.AsType[*peers.AbsentError](err)
	return ok
}

// explainAbsence turns the error of a step that some ranks took no part in into a failure.
func (m *PeerMonitor) explainAbsence(step string, err error) *Failure {
	if failure := m.knownFailure(); failure != nil {
		return failure
	}
	absent, _ := errors.AsType[*peers.AbsentError](err)
	return absenceFrom(step, m.Rank(), absent)
}

// absenceFrom explains why a rank's wait for others ended.
func absenceFrom(step string, rank int, absent *peers.AbsentError) *Failure {
	detail := fmt.Sprintf("%s never came to %s", RankList(absent.Ranks), step)
	switch cause := absent.Cause; {
	case errors.Is(cause, ErrTooLong):
		return &Failure{Ranks: absent.Ranks, Kind: ErrTimeout, Detail: detail}
	case errors.Is(cause, context.DeadlineExceeded):
		return &Failure{Ranks: absent.Ranks, Kind: ErrTimeout, Cause: cause, Detail: detail}
	case errors.Is(cause, rendezvous.ErrLost):
		return &Failure{Ranks: absent.Ranks, Kind: ErrLost, Detail: detail + ": " + cause.Error()}
	case errors.Is(cause, rendezvous.ErrGone):
		return &Failure{Ranks: absent.Ranks, Kind: ErrAborted, Detail: detail + ": " + cause.Error()}
	default:
		return AbortedBy(rank, "stopped waiting in "+step, cause)
	}
}

// AbsenceFromJoin returns nil unless err is a rendezvous that some ranks took no part in.
func AbsenceFromJoin(err error, overdue bool) *Failure {
	absent, ok := errors.AsType[*peers.AbsentError](err)
	if !ok {
		return nil
	}
	kind := ErrAborted
	if errors.Is(err, rendezvous.ErrLost) {
		kind = ErrLost
	} else if overdue || errors.Is(err, context.DeadlineExceeded) {
		kind = ErrTimeout
	}
	return &Failure{Ranks: absent.Ranks, Kind: kind, Cause: absent.Cause, Detail: err.Error()}
}
