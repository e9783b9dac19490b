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
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

func (s *sums) graphs() []*cftdev.Graph {
	s.t.Helper()
	return s.capture(func(rank int) error { return s.call(rank) })
}

func TestReplaysUseEachRoundsInput(t *testing.T) {
	testdev.Parallel(t)
	tm := newTeam(t, 4)
	alone, eager := newSums(tm, true, 33), newSums(tm, false, 500)
	three := []*sums{newSums(tm, false, 7), newSums(tm, true, 4096), newSums(tm, true, 1001)}
	ofOne := alone.graphs()
	ofThree := tm.capture(func(rank int) error {
		return errors.Join(three[0].call(rank, forced(0)...), three[1].call(rank, forced(5)...), three[2].call(rank, forced(7)...))
	})
	for round := range scaled(t, 1000, 300) {
		all := append([]*sums{alone, eager}, three...)
		for _, sum := range all {
			sum.refill()
		}
		for turn := range tm.comms {
			rank := (round + turn) % len(tm.comms)
			if turn == len(tm.comms)-1 && round%7 == 0 {
				time.Sleep(200 * time.Microsecond)
			}
			require.NoError(t, ofOne[rank].Launch(tm.streams[rank]))
			// An odd or even number of calls in a round changes which half of the scratch space a replay gets.
			for range 1 + round%3%2 {
				require.NoError(t, eager.call(rank, forced(round)...))
			}
			require.NoError(t, ofThree[rank].Launch(tm.streams[rank]))
		}
		for _, sum := range all {
			sum.check()
		}
	}
}

func TestCapturingRunsNothingAndTakesNoNumber(t *testing.T) {
	sum := newSums(newTeam(t, 2), true, 100)
	s := sum.streams[0]
	graph := made(s.Capture(func() error {
		require.ErrorContains(t, sum.callPrefix(0, 101), "out of range")
		return sum.call(0)
	}))(t)
	t.Cleanup(func() { require.NoError(t, graph.Close()) })
	sum.requireUnwritten(0, sum.dst[0])
	sum.run()

	sum.refill()
	require.NoError(t, graph.Launch(s))
	sum.start(1)
	sum.check()
}

// foreignStreams returns the team on streams that the caller made.
func (tm *team) foreignStreams(caller testdev.StreamOwner) *team {
	tm.t.Helper()
	streams := make([]*cftdev.Stream, len(tm.comms))
	for rank, c := range tm.comms {
		streams[rank] = made(c.Device().WrapStream(caller.Stream()))(tm.t)
		tm.t.Cleanup(func() { require.NoError(tm.t, streams[rank].Close()) })
	}
	return tm.on(streams)
}

func TestACallIsOnlyItsLaunchesInTheCallersCapture(t *testing.T) {
	const count = 3000
	caller := testdev.NewStreamOwner(t, testdev.Shared(t))
	b := newBench(newTeam(t, 3).foreignStreams(caller), 3*4*count)
	// The first trial's capture is the communicator's first call.
	eachSchedule(func(tr trial) {
		tr.dtype, tr.op, tr.count = cftdev.Float32, collectives.Sum, count
		tr.src.symmetric, tr.dst.symmetric = tr.algorithm != collectives.OneShot, tr.algorithm != collectives.OneShot
		b.runReplays(tr, func(s *cftdev.Stream, record func() error) func() error {
			nodes, replay := caller.Capture(s.Handle(), func() { require.NoError(t, record(), tr) })
			switch {
			case !onGPU(t):
			case tr.src.symmetric: // A zero-copy call may have a second launch.
				require.Contains(t, []int{1, 2}, nodes, tr)
			default:
				require.Equal(t, 1, nodes, tr)
			}
			return func() error {
				replay()
				return nil
			}
		})
	})
}

// A GPU's driver puts the branches in hardware queues of its own choice, so some of these streams share one with a branch.
func TestAGraphWithBranchesEndsOnEveryStream(t *testing.T) {
	d, slow := testdev.Shared(t), newSums(newTeam(t, 1, collectives.WithMaxCTAs(1)), false, 1<<20)
	var all []*sums
	var ends []*cftdev.Event
	for range 6 {
		all, ends = append(all, newSums(newTeam(t, 1), false, 100)), append(ends, made(d.NewEvent())(t))
		all[len(all)-1].wait()
	}
	origin, fork := all[0].streams[0], made(d.NewEvent())(t)
	slow.wait()
	slow.team = slow.on(all[0].streams)
	graph := made(origin.Capture(func() error {
		err := origin.Record(fork)
		for i, sum := range all {
			s := sum.streams[0]
			err = errors.Join(err, s.WaitEvent(fork))
			for _, earlier := range ends[max(i-3, 0):max(i-1, 0)] {
				err = errors.Join(err, s.WaitEvent(earlier))
			}
			err = errors.Join(err, sum.call(0), s.Record(ends[i]), origin.WaitEvent(ends[i]))
		}
		return err
	}))(t)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	for range 40 {
		s := made(d.NewStream())(t)
		t.Cleanup(func() { require.NoError(t, s.Close()) })
		slow.start(0) // It keeps one replay queued while the next is launched.
		require.NoError(t, errors.Join(graph.Launch(origin), graph.Launch(s)))
		require.NoError(t, s.Sync(ctx))
	}
	for _, sum := range all {
		sum.check()
	}
	for _, e := range append(ends, fork) {
		require.NoError(t, e.Close())
	}
	require.NoError(t, graph.Close())
}

func TestABranchOfAGraphGoesOnWhileAnotherWaits(t *testing.T) {
	first, second := newSums(smallTeam(t), false, 100), newSums(smallTeam(t), false, 100)
	d, s, side := testdev.Shared(t), first.streams[0], second.streams[0]
	fork, join := made(d.NewEvent())(t), made(d.NewEvent())(t)
	graph := made(s.Capture(func() error {
		return errors.Join(s.Record(fork), first.call(0), side.WaitEvent(fork), second.call(0), side.Record(join), s.WaitEvent(join))
	}))(t)
	t.Cleanup(func() { require.NoError(t, errors.Join(graph.Close(), fork.Close(), join.Close())) })
	// Rank 1 takes the branches one after the other, in both orders.
	for _, order := range [][]*sums{{first, second}, {second, first}} {
		first.refill()
		second.refill()
		second.wait()
		require.NoError(t, graph.Launch(s))
		for _, sum := range order {
			sum.start(1)
			require.NoError(t, sum.outcome(1))
		}
		first.check()
		second.check()
	}
}

func TestEveryCollectiveIsReplayed(t *testing.T) {
	b := newBench(newTeam(t, 3), 4<<10)
	eachSchedule(func(tr trial) { b.runReplays(sample(b.random, 3, 4<<10, tr), b.graphOf) })
}

func TestTheCallersGraphFailsTheDevicesRanksAfterClose(t *testing.T) {
	caller := testdev.NewStreamOwner(t, testdev.Shared(t))
	sum := newSums(newTeam(t, 2).foreignStreams(caller), false, 20_000)
	replays := make([]func(), len(sum.comms))
	for rank, s := range sum.streams {
		_, replays[rank] = caller.Capture(s.Handle(), func() { sum.start(rank) })
	}
	sum.wait()
	successor := teamOf(t, allMade(sum.shrink())(t)).on(sum.streams)
	for _, replay := range replays {
		replay()
	}
	require.ErrorContains(t, successor.outcome(0), "capture it again")
	require.ErrorIs(t, successor.outcome(1), collectives.ErrClosed)
	for rank, dst := range sum.dst {
		sum.requireUnwritten(rank, dst)
	}
	closeAll(t, successor.comms)
	requireUsableDevice(t)
}

// untracked makes the team's graphs stand for those of other CUDA code, whose replays nothing orders.
func (tm *team) untracked() *team {
	for _, c := range tm.comms {
		c.Untrack()
	}
	return tm
}

func TestReplaysAndCallsRunInTheOrderIssued(t *testing.T) {
	hold := newHolder(t)
	chain := newChain(newTeam(t, 3), 1000)
	doubled := chain.capture(func(rank int) error { return chain.callPrefix(rank, 500) })
	second, third := chain.on(chain.newStreams()), chain.on(chain.newStreams())
	chain.wait()
	release := hold(chain.streams[0])
	chain.callAll()
	second.replay(doubled)
	third.each(func(rank int, c *collectives.Comm, s *cftdev.Stream) error {
		return c.AllReduce(s, chain.dst[rank], chain.dst[rank], collectives.Sum)
	})
	time.Sleep(brief / 10)
	release()
	third.wait()
	chain.expectAgain(1, 500)
	chain.expectAgain(1, 1000)
	chain.check()
}

func TestAReplayThatOverlapsACallFails(t *testing.T) {
	for _, other := range []string{"replay", "eager call"} {
		t.Run(other, func(t *testing.T) {
			sum := newSums(newTeam(t, 2).untracked(), true, 20_000)
			first, second, beside := sum.graphs(), sum.graphs(), sum.on(sum.newStreams())
			sum.wait()
			// Rank 1 never calls, so neither of rank 0's kernels can end before the other begins.
			if other == "replay" {
				require.NoError(t, first[0].Launch(sum.streams[0]))
			} else {
				sum.start(0)
			}
			require.NoError(t, second[0].Launch(beside.streams[0]))
			require.ErrorContains(t, sum.requireFailure(collectives.ErrAborted, 0).err, "two calls at once")
			beside.requireFailure(collectives.ErrAborted, 0)
			requireUsableDevice(t)
		})
	}
}

func TestRacingReplaysFailOrAreRight(t *testing.T) {
	for attempt := range 2 * len(routes) {
		t.Run(fmt.Sprint(attempt), func(t *testing.T) {
			tm := newTeam(t, 1+attempt%2, collectives.WithTimeout(brief)).untracked()
			a, b := newSums(tm, true, 20_000), newSums(tm.on(tm.newStreams()), true, 20_000)
			ofA := a.capture(func(rank int) error { return a.call(rank, forced(attempt/2)...) })
			ofB := b.capture(func(rank int) error { return b.call(rank, forced(attempt/2)...) })
			for range 20 {
				a.refill()
				b.refill()
				a.wait()
				b.wait()
				a.replay(ofA)
				b.replay(ofB)
				var err error
				for rank := range tm.comms {
					err = errors.Join(err, a.outcome(rank), b.outcome(rank))
				}
				if err != nil {
					var failure *collectives.Error
					require.ErrorAs(t, err, &failure)
					return
				}
				a.check()
				b.check()
			}
		})
	}
}

func TestReplaysAfterAFailureReturnAtOnce(t *testing.T) {
	sum := newSums(newTeam(t, 3), true, 20_000)
	graphs := sum.graphs()
	require.NoError(t, graphs[0].Launch(sum.streams[0]))
	sum.setTimeout(brief)
	sum.requireFailure(collectives.ErrTimeout, 1, 2)

	sum.setTimeout(time.Hour)
	// One rank at a time, so that a replay that waited for a peer would hang.
	for rank, graph := range graphs {
		for range 3 {
			require.NoError(t, graph.Launch(sum.streams[rank]))
		}
		require.ErrorIs(t, sum.outcome(rank), collectives.ErrTimeout)
	}
	require.EqualValues(t, 1, sum.requireFailure(collectives.ErrTimeout, 1, 2).call)
	requireUsableDevice(t)
}

func TestReplaysAfterAbortDoNothing(t *testing.T) {
	sum := newSums(newTeam(t, 2), true, 20_000)
	graphs := sum.graphs()
	sum.replay(graphs)
	sum.check()
	sum.refill()
	sum.comms[1].Abort(nil)
	sum.replay(graphs)
	sum.requireFailure(collectives.ErrAborted, 1)
	for rank, dst := range sum.dst {
		sum.requireUnwritten(rank, dst)
	}
}

func TestReplaysAfterCloseAreRefused(t *testing.T) {
	sum := newSums(newTeam(t, 2), true, 20_000)
	graphs := sum.graphs()
	sum.replay(graphs)
	sum.check()
	sum.refill()
	sum.wait()
	closeAll(t, sum.comms)
	// A new communicator may get the old one's memory, and must not be disturbed.
	successor := newSums(newTeam(t, 2), true, 20_000)
	for rank, dst := range sum.dst {
		require.ErrorIs(t, graphs[rank].Launch(sum.streams[rank]), collectives.ErrClosed)
		sum.requireUnwritten(rank, dst)
	}
	successor.run()
}

func TestCloseEndsAWaitingReplay(t *testing.T) {
	sum := newSums(newTeam(t, 2), true, 20_000)
	require.NoError(t, sum.graphs()[0].Launch(sum.streams[0]))
	time.Sleep(20 * time.Millisecond)
	closeAll(t, sum.comms)
	require.Error(t, sum.outcome(0))
	requireUsableDevice(t)
}

func TestAReplayIsRefusedOnceItsBufferIsFreed(t *testing.T) {
	tm := newTeam(t, 1)
	c, s, kept := tm.comms[0], tm.streams[0], tm.alloc(false, cftdev.Int32, 8)[0]
	for _, collective := range plan.DataCollectives() {
		tr := trial{collective: collective, op: collectives.Sum}
		dst, src := kept, made(c.Device().Alloc(cftdev.Int32, 8))(t)
		doomed := src
		if collective.Output().PerRank {
			dst, src = src, dst
		}
		graph := tm.capture(func(int) error { return tr.enqueue(c, s, dst, src) })[0]
		require.NoError(t, doomed.Free())
		require.ErrorContains(t, graph.Launch(s), "freed", collective)
	}
	newSums(tm, true, 8).run()
}

func TestSetTimeoutReachesACapturedGraph(t *testing.T) {
	sum := newSums(newTeam(t, 2, collectives.WithTimeout(time.Hour)), true, 100)
	graphs := sum.graphs()
	sum.replay(graphs)
	sum.check()
	require.NoError(t, sum.comms[0].SetTimeout(brief))
	require.NoError(t, graphs[0].Launch(sum.streams[0]))
	require.EqualValues(t, 2, sum.requireFailure(collectives.ErrTimeout, 1).call)
}
