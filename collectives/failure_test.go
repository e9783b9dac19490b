package collectives_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

func requireDone(t *testing.T, c *collectives.Comm) {
	t.Helper()
	select {
	case <-c.Done():
	case <-time.After(patience):
		require.Failf(t, "Done is still open", "rank %d", c.Rank())
	}
}

func requireNotDone(t *testing.T, c *collectives.Comm) {
	t.Helper()
	select {
	case <-c.Done():
		require.Failf(t, "Done is closed", "rank %d: %v", c.Rank(), c.Err())
	default:
	}
}

func TestARankThatNeverCallsIsNamed(t *testing.T) {
	testdev.Parallel(t)
	// In a ring, most ranks wait for a neighbour that is itself only waiting.
	for _, algorithm := range []collectives.Algorithm{collectives.TwoShot, collectives.Ring} {
		for _, protocol := range protocols {
			t.Run(fmt.Sprintf("%v %v", algorithm, protocol), func(t *testing.T) {
				sum := newSums(newTeam(t, 4, collectives.WithAlgorithm(algorithm), collectives.WithProtocol(protocol)), true, 20_000)
				sum.run()
				sum.refill()
				sum.start(0, 1, 3)
				sum.setTimeout(brief)

				failure := sum.requireFailure(collectives.ErrTimeout, 2)
				require.EqualValues(t, 2, failure.call)
				require.ErrorContains(t, failure.err, "rank 2 never began AllReduce(20000 x int32")
				sum.requireUnwritten(2, sum.dst[2])
				requireUsableDevice(t)
			})
		}
	}
}

func TestEveryAbsentRankIsNamed(t *testing.T) {
	sum := newSums(newTeam(t, 4, collectives.WithTimeout(brief)), false, 0)
	sum.start(1)
	sum.requireFailure(collectives.ErrTimeout, 0, 2, 3)
}

func TestTheTimeoutStartsWhenAKernelWaits(t *testing.T) {
	hold := newHolder(t)
	sum := newSums(newTeam(t, 2, collectives.WithTimeout(2*brief)), true, 100)
	releases := []func(){hold(sum.streams[0]), hold(sum.streams[1])}
	sum.callAll()
	time.Sleep(3 * brief)
	for _, release := range releases {
		release()
	}
	sum.check()
}

func TestFailureIsPermanentAndEndsQueuedCalls(t *testing.T) {
	sum := newSums(newTeam(t, 2), true, 100)
	// If each of these waited out the timeout, they would outlast the test's patience.
	for range 2 * patience / brief {
		sum.start(0)
	}
	sum.setTimeout(brief)
	failure := sum.requireFailure(collectives.ErrTimeout, 1)
	require.EqualValues(t, 1, failure.call)

	sum.comms[1].Abort(errors.New("too late"))
	for rank, c := range sum.comms {
		require.ErrorIs(t, sum.call(rank), collectives.ErrTimeout)
		require.ErrorIs(t, errorOf(c.Alloc(t.Context(), cftdev.Int32, 1)), collectives.ErrTimeout)
		require.NoError(t, c.Close())
		require.ErrorIs(t, c.Err(), collectives.ErrTimeout)
		require.NotErrorIs(t, c.Err(), collectives.ErrAborted)
	}
	requireUsableDevice(t)
}

func TestCancellingWaitStopsOnlyTheWaiting(t *testing.T) {
	sum := newSums(newTeam(t, 3), true, 1000)
	sum.start(0, 1)
	ctx, cancel := context.WithCancel(t.Context())
	defer time.AfterFunc(20*time.Millisecond, cancel).Stop()
	for range 2 { // first while it waits, then before it begins
		require.ErrorIs(t, sum.comms[0].Wait(ctx, sum.streams[0]), context.Canceled)
	}
	require.NoError(t, sum.comms[0].Err())
	sum.start(2)
	sum.check()
}

func TestDoneClosesOnFailureWithoutAnyWait(t *testing.T) {
	sum := newSums(newTeam(t, 3), true, 1000)
	for _, c := range sum.comms {
		requireNotDone(t, c)
	}
	sum.run()
	sum.start(0, 2)
	requireNotDone(t, sum.comms[0])
	sum.setTimeout(brief)
	for _, c := range sum.comms {
		requireDone(t, c)
		require.ErrorIs(t, c.Err(), collectives.ErrTimeout)
	}
}

func TestErrIsSetOnceAFailedCallHasEnded(t *testing.T) {
	sum := newSums(newTeam(t, 2), true, 1000)
	require.NoError(t, errors.Join(sum.callPrefix(0, 1000), sum.callPrefix(1, 999)))
	require.NoError(t, sum.streams[0].Sync(t.Context()))
	require.ErrorIs(t, sum.comms[0].Err(), collectives.ErrMismatch)
}

func TestAbortFromAnotherGoroutineReachesEveryRank(t *testing.T) {
	for _, protocol := range protocols {
		t.Run(protocol.String(), func(t *testing.T) {
			sum := newSums(newTeam(t, 4, collectives.WithProtocol(protocol)), true, 20_000)
			sum.start(0, 1, 2, 0, 1, 2)
			cause, aborted := errors.New("the request was withdrawn"), make(chan struct{})
			time.AfterFunc(20*time.Millisecond, func() {
				defer close(aborted)
				sum.comms[1].Abort(cause)
			})

			failure := sum.requireFailure(collectives.ErrAborted, 1)
			<-aborted
			require.ErrorIs(t, failure.err, cause)
			require.ErrorContains(t, failure.err, cause.Error())
			requireDone(t, sum.comms[3])
			require.ErrorIs(t, sum.call(3), cause)
			requireUsableDevice(t)
		})
	}
}

func TestAbortKeepsQueuedCallsFromRunning(t *testing.T) {
	hold := newHolder(t)
	sum := newSums(newTeam(t, 2), true, 1000)
	sum.wait()
	releases := []func(){hold(sum.streams[0]), hold(sum.streams[1])}
	sum.callAll()
	sum.comms[0].Abort(nil)
	for _, release := range releases {
		release()
	}
	sum.requireFailure(collectives.ErrAborted, 0)
	for rank, dst := range sum.dst {
		sum.requireUnwritten(rank, dst)
	}
}

func TestAbortLeavesAnotherWaitingCommunicatorAlone(t *testing.T) {
	doomed, spared := newSums(newTeam(t, 2), true, 1000), newSums(newTeam(t, 2), true, 1000)
	doomed.start(0)
	spared.start(0)
	doomed.comms[0].Abort(nil)
	doomed.requireFailure(collectives.ErrAborted, 0)
	for _, c := range doomed.comms {
		require.NoError(t, c.Close())
	}
	spared.start(1)
	spared.check()
}

func TestRanksThatShareAStreamAreToldSo(t *testing.T) {
	tm := newTeam(t, 2, collectives.WithTimeout(100*time.Millisecond))
	buffers := tm.alloc(true, cftdev.Float32, 8)
	for rank, c := range tm.comms {
		require.NoError(t, c.AllReduce(tm.streams[0], buffers[rank], buffers[rank], collectives.Sum))
	}
	require.ErrorContains(t, tm.requireFailure(collectives.ErrTimeout, 1).err, "ranks 0 and 1 share a stream")
}
