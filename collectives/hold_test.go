package collectives_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

func (s *sums) callAndHold(rank, n int) error {
	err := s.callPrefix(rank, n)
	if _, refused := errors.AsType[*collectives.Error](err); refused {
		err = nil // A peer's failure may come first, and holds the stream too.
	}
	return errors.Join(err, s.comms[rank].HoldIfFailed(s.streams[rank]))
}

func (tm *team) requireHeld(rank int) {
	tm.t.Helper()
	require.Eventually(tm.t, tm.comms[rank].Holding, patience, time.Millisecond)
	ctx, cancel := context.WithTimeout(tm.t.Context(), 50*time.Millisecond)
	defer cancel()
	require.ErrorIs(tm.t, tm.streams[rank].Sync(ctx), context.DeadlineExceeded)
}

func (tm *team) requireReleased(rank int) {
	tm.t.Helper()
	ctx, cancel := context.WithTimeout(tm.t.Context(), patience)
	defer cancel()
	require.NoError(tm.t, tm.streams[rank].Sync(ctx))
	require.False(tm.t, tm.comms[rank].Holding())
}

func TestAFailedCallHoldsItsStream(t *testing.T) {
	teams := map[string]func(*testing.T) *team{
		"local":  func(t *testing.T) *team { return smallTeam(t) },
		"joined": func(t *testing.T) *team { return newJoinedTeam(t, 2) },
		"domains": func(t *testing.T) *team {
			tm, _ := newDomains(t, 0, 1)
			return tm
		},
	}
	for name, build := range teams {
		t.Run(name, func(t *testing.T) {
			s := newSums(build(t), false, 100)
			for rank := range 2 {
				require.NoError(t, s.callAndHold(rank, 100))
			}
			for _, c := range s.comms {
				require.NoError(t, c.Drain(t.Context()))
			}
			s.check()

			for rank := range 2 {
				require.NoError(t, s.callAndHold(rank, 100-rank))
			}
			for rank, c := range s.comms {
				require.ErrorIs(t, c.Drain(t.Context()), collectives.ErrMismatch)
				s.requireHeld(rank)
			}
			s.comms[0].Abort(nil)
			s.requireReleased(0)
			require.NoError(t, s.callAndHold(0, 100))
			s.requireReleased(0)
			s.requireHeld(1) // A peer's Abort does not end it.
			require.NoError(t, s.comms[1].Close())
			s.requireReleased(1)
		})
	}
}

func TestAfterTheFirstHoldAFailedKernelHoldsByItself(t *testing.T) {
	for name, fail := range map[string]func(*sums, []*cftdev.Graph){
		"in the call": func(s *sums, graphs []*cftdev.Graph) { s.replay(graphs) },
		"before a call": func(s *sums, _ []*cftdev.Graph) {
			gate := newDoomed(s.t) // It keeps the call from beginning until its rank has failed.
			require.NoError(s.t, gate.comms[0].Barrier(s.streams[0]))
			require.NoError(s.t, s.callPrefix(0, 100))
			s.comms[1].Abort(nil)
			gate.comms[1].Abort(nil)
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSums(smallTeam(t), false, 100)
			graphs := s.capture(func(rank int) error { return s.callPrefix(rank, 100-rank) })
			require.NoError(t, s.comms[0].HoldIfFailed(s.streams[0]))
			s.run()
			fail(s, graphs)
			s.requireHeld(0)
			s.requireReleased(1)
			s.comms[0].Abort(nil)
			s.requireReleased(0)
		})
	}
}

func TestACallThatIsRefusedAfterAGoodOneHoldsItsStream(t *testing.T) {
	s := newSums(smallTeam(t), false, 100)
	require.NoError(t, s.comms[0].HoldIfFailed(s.streams[0]))
	s.run()
	s.comms[1].Abort(nil)
	require.NoError(t, s.callAndHold(0, 100))
	s.requireHeld(0)
}

// A user's kernel cannot hold its stream, so a call that does not run just before the hold must not stand in for it.
func TestAFailedUserKernelIsHeldWhateverCallWasQueuedLast(t *testing.T) {
	type step = func() error
	for name, queue := range map[string]func(call, kernel, hold step, captured func(step) step) error{
		"a captured call": func(call, kernel, hold step, captured func(step) step) error {
			err := kernel()
			captured(call)
			return errors.Join(err, hold())
		},
		"a replayed kernel": func(call, kernel, hold step, captured func(step) step) error {
			replay := captured(kernel)
			return errors.Join(call(), replay(), hold())
		},
		"a captured hold": func(call, kernel, hold step, captured func(step) step) error {
			err, replay := call(), captured(hold)
			return errors.Join(err, kernel(), replay())
		},
		"two captures": func(call, kernel, hold step, captured func(step) step) error {
			captured(call)
			replay := captured(hold)
			return errors.Join(kernel(), replay())
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newUserRing(smallTeam(t), 2)
			c, s := r.comms[0], r.streams[0]
			call := func() error {
				if id := made(s.CaptureID())(t); id != 0 {
					return c.Barrier(s)
				}
				return errors.Join(c.Barrier(s), r.comms[1].Barrier(r.streams[1]), s.Sync(t.Context()))
			}
			captured := func(record step) step {
				graph := made(s.Capture(record))(t)
				t.Cleanup(func() { require.NoError(t, graph.Close()) })
				return func() error { return graph.Launch(s) }
			}
			require.NoError(t, c.HoldIfFailed(s))
			require.NoError(t, queue(call, func() error { return r.pass(0, true) }, func() error { return c.HoldIfFailed(s) }, captured))
			r.comms[1].Abort(nil)
			r.requireHeld(0)
			c.Abort(nil)
			r.requireReleased(0)
		})
	}
}

func TestAHeldKernelDoesNotCountAsOneThatMayWriteToAPeer(t *testing.T) {
	r := newUserRing(smallTeam(t), 2)
	require.NoError(t, errors.Join(r.comms[1].HoldIfFailed(r.streams[1]), r.comms[1].Barrier(r.streams[1])))
	r.comms[0].Abort(nil)
	r.requireHeld(1)
	require.NoError(t, r.comms[0].Close())
	r.comms[1].Abort(nil)
	require.NoError(t, cftdev.Upload(r.streams[0], r.inbox[0], r.numbers(0, 0)))
}

func TestAnAbortEndsTheHoldOfACallThatHasNotBegun(t *testing.T) {
	first, second := newDoomed(t), newSums(smallTeam(t), false, 100)
	second.wait()
	require.NoError(t, first.callAndHold(0, 100))
	second.team = second.on(first.streams)
	require.NoError(t, second.callAndHold(0, 100))
	require.NoError(t, second.comms[0].Close())
	first.comms[0].Abort(nil)
	first.requireReleased(0)
}

func TestTheCallersGraphHoldsUntilAnAbortAfterClose(t *testing.T) {
	caller := testdev.NewStreamOwner(t, testdev.Shared(t))
	s := newSums(newTeam(t, 1).foreignStreams(caller), false, 100)
	_, replay := caller.Capture(s.streams[0].Handle(), func() { require.NoError(t, s.callAndHold(0, 100)) })
	replay()
	s.check()
	require.NoError(t, s.comms[0].Close())
	require.ErrorIs(t, s.comms[0].HoldIfFailed(s.streams[0]), collectives.ErrClosed)
	replay()
	s.requireHeld(0)
	s.comms[0].Abort(nil)
	replay()
	s.requireReleased(0)
}

func TestDrainWaitsOnEveryStream(t *testing.T) {
	s := newSums(smallTeam(t), false, 100)
	s.start(0)
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, s.comms[0].Drain(ctx), context.DeadlineExceeded)
	s.start(1)
	require.NoError(t, s.comms[0].Drain(t.Context()))
	other := made(s.comms[0].Device().NewStream())(t)
	got := make([]int32, 100)
	require.NoError(t, errors.Join(cftdev.Download(other, got, s.dst[0]), other.Close()))
	require.Equal(t, s.want, got)
	s.check()
}

func TestDrainAwaitsTheReportOfAFailureThatHoldsAStream(t *testing.T) {
	tm := smallTeam(t)
	c, s := tm.comms[0], tm.streams[0]
	c.PublishFailure(s)
	require.NoError(t, c.HoldIfFailed(s))
	time.AfterFunc(20*time.Millisecond, func() { tm.comms[1].Abort(nil) })
	require.ErrorIs(t, c.Drain(t.Context()), collectives.ErrAborted)
	<-c.Done()
}

func TestACallThatIsRefusedForAnothersFailureHoldsItsStream(t *testing.T) {
	first, second := newDoomed(t), newSums(smallTeam(t), false, 100)
	second.wait()
	first.fail()
	require.ErrorIs(t, first.comms[0].Barrier(second.streams[0]), errFirst)
	require.ErrorIs(t, second.call(0), errFirst)
	require.NoError(t, second.comms[0].HoldIfFailed(second.streams[0]))
	require.True(t, second.comms[0].Holding())
	second.requireHeld(0)
	second.comms[0].Abort(nil)
	second.requireReleased(0)
}
