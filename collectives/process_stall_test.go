package collectives_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// requireTimeout has a call that waits run out of time, and blame a rank.
func (tm *team) requireTimeout(blamed int) {
	tm.t.Helper()
	tm.setTimeout(2 * brief)
	requireDone(tm.t, tm.comm())
	requireBlames(tm.t, tm.outcome(tm.rank()), collectives.ErrTimeout, blamed)
	tm.setTimeout(2 * patience)
}

func (tm *team) requireShrinksTo(ranks ...int) {
	tm.t.Helper()
	var rest *team
	requirePrompt(tm.t, "Shrink", func() { rest = tm.process.teamOf(made(tm.comm().Shrink(tm.t.Context()))(tm.t)) })
	require.Equal(tm.t, ranks, rest.comm().ParentRanks())
	newSums(rest, true, 1000).run()
}

func TestProcessesGoOnWithoutARankThatNeverCalls(t *testing.T) {
	testdev.Parallel(t)
	const absent = 1
	runProcesses(t, cast{ranks: 3}, func(p *process) {
		sum := newSums(p.join(p.Job), true, 20_000)
		sum.run()
		if p.Rank() != absent {
			sum.callAll()
		}
		p.meet()
		sum.requireTimeout(absent)
		require.Eventually(t, func() bool {
			return strings.Contains(sum.comm().Err().Error(), "rank 1 last enqueued call 1, AllReduce(20000 x int32")
		}, patience, time.Millisecond)
		if p.Rank() != absent {
			sum.requireShrinksTo(0, 2)
		}
		p.meet()
		if p.Rank() == absent {
			require.ErrorIs(t, errorOf(sum.comm().Shrink(t.Context())), collectives.ErrExcluded)
			requireUsableDevice(t)
		}
	})
}

func isStopped(pid int) bool {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	return strings.Contains(string(status), "State:\tT")
}

func TestProcessesGoOnWithoutAStoppedRank(t *testing.T) {
	testdev.Parallel(t)
	skipUnderMPS(t)
	const stopped = 0
	runProcesses(t, cast{ranks: 3}, func(p *process) {
		timed, aborted := newSums(p.join(p.Job), true, 20_000), newSums(p.join(p.Job), true, 20_000)
		timed.run()
		aborted.run()
		if p.Rank() != stopped {
			timed.callAll()
			aborted.callAll()
		}
		pid := made(strconv.Atoi(p.gather(strconv.Itoa(os.Getpid()))[stopped]))(t)
		if p.Rank() == stopped {
			require.NoError(t, syscall.Kill(pid, syscall.SIGSTOP))
			p.meet()
			for _, tm := range []*team{timed.team, aborted.team} {
				requireDone(t, tm.comm())
				require.Error(t, tm.outcome(stopped))
			}
			require.ErrorIs(t, errorOf(timed.comm().Shrink(t.Context())), collectives.ErrExcluded)
			return
		}
		require.Eventually(t, func() bool { return isStopped(pid) }, patience, time.Millisecond)
		timed.requireTimeout(stopped)
		requirePrompt(t, "Abort and Close", func() {
			aborted.comm().Abort(nil)
			require.NoError(t, aborted.comm().Close())
		})
		require.ErrorIs(t, aborted.outcome(p.Rank()), collectives.ErrAborted)
		timed.requireShrinksTo(1, 2)
		require.NoError(t, syscall.Kill(pid, syscall.SIGCONT))
		p.meet()
	})
}

func TestProcessesCloseOneOfTwoStuckCommunicatorsOnOneRank(t *testing.T) {
	testdev.Parallel(t)
	const closer, late = 1, 2
	runProcesses(t, cast{ranks: 3}, func(p *process) {
		for _, abortFirst := range []bool{true, false} {
			p.run(fmt.Sprint("abort ", abortFirst), func(p *process) {
				t, rank := p.t, p.Rank()
				closed, kept := newSums(p.join(p.Job), true, 1<<18), newSums(p.join(p.Job), true, 1<<18)
				if rank != late {
					closed.callAll()
					kept.callAll()
				}
				p.meet()
				if rank == closer {
					requirePrompt(t, "Close", func() {
						if abortFirst {
							closed.comm().Abort(nil)
						}
						require.NoError(t, errors.Join(closed.comm().Close(), closed.comm().Close()))
					})
				}
				requireDone(t, closed.comm())
				requireBlames(t, closed.outcome(rank), collectives.ErrAborted, closer)
				require.NotErrorIs(t, closed.outcome(rank), collectives.ErrLost)
				requireNotDone(t, kept.comm())
				p.meet()
				if rank == late {
					kept.callAll()
				}
				kept.check()
			})
		}
	})
}

// joinedCycle joins, ends in the i-th of several ways, and closes.
func joinedCycle(p *process, i int) {
	t, rank := p.t, p.Rank()
	way := i % 8
	if way == 1 {
		requireBlames(t, errorOf(p.tryJoin(t.Context(), p.Job, collectives.WithMaxCTAs(1+rank))), collectives.ErrMismatch, 1)
		return
	}
	if way == 2 {
		cancelledJoin(p, i)
		return
	}
	sum := newChain(p.join(p.Job), 1000)
	sum.run()
	p.meet()
	c := sum.comm()
	var want error
	switch way {
	case 3:
		if want = collectives.ErrAborted; rank == 0 {
			sum.callAll()
			c.Abort(nil)
		}
	case 4:
		want = collectives.ErrMismatch
		require.NoError(t, sum.callPrefix(rank, 1+rank))
	case 5:
		if want = collectives.ErrTimeout; rank == 0 {
			require.NoError(t, c.SetTimeout(time.Millisecond))
			require.ErrorIs(t, errorOf(c.Alloc(t.Context(), cftdev.Int32, 1<<20)), want)
		}
	case 6:
		if want = collectives.ErrLost; rank == 0 {
			c.Sever()
			return
		}
	case 7:
		newChain(p.teamOf(made(c.Shrink(t.Context()))(t)), 1000).run()
	}
	if want != nil {
		requireDone(t, c)
		require.ErrorIs(t, sum.outcome(rank), want)
	}
}

// cancelledJoin has one rank give up at some point of the set-up, which may be after its end.
func cancelledJoin(p *process, i int) {
	ctx, cancel := context.WithCancel(p.t.Context())
	defer cancel()
	var m meeting
	if p.Rank() == i/8%2 {
		m.then = func() { time.AfterFunc(time.Duration(i/16%16)*250*time.Microsecond, cancel) }
	}
	c, err := p.tryJoin(ctx, p.Job, m.option())
	if err == nil {
		require.NoError(p.t, c.Close())
	} else if !errors.Is(err, context.Canceled) {
		requireBlames(p.t, err, collectives.ErrAborted, i/8%2)
	}
}

func TestProcessesLeakNothingOverManyJoins(t *testing.T) {
	testdev.Parallel(t)
	runProcesses(t, cast{ranks: 2}, func(p *process) {
		require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 256, Max: 256}))
		inUse := newMemoryGauge(t)
		entries := func(folder string) int { return len(made(os.ReadDir(folder))(t)) }
		// A GPU's gauge counts both processes, so both rest while it is read.
		after := func(cycles int) (deviceBytes, goBytes int64) {
			for i := range cycles {
				p.run(strconv.Itoa(i), func(p *process) { joinedCycle(p, i) })
			}
			time.Sleep(brief / 2) // Memory goes once the kernels are seen to have ended.
			var stats runtime.MemStats
			runtime.GC()
			runtime.ReadMemStats(&stats)
			p.meet()
			defer p.meet()
			return inUse(), int64(stats.HeapAlloc)
		}
		deviceBefore, goBefore := after(8)
		goroutines, descriptors, threads := goleak.IgnoreCurrent(), entries("/proc/self/fd"), entries("/proc/self/task")
		deviceAfter, goAfter := after(max(8, scaled(t, 48, 500)))
		goleak.VerifyNone(t, goroutines)
		require.LessOrEqual(t, entries("/proc/self/fd"), descriptors, "descriptors")
		require.LessOrEqual(t, entries("/proc/self/task"), threads+32, "threads") // Go starts them as it sees fit.
		require.LessOrEqual(t, deviceAfter-deviceBefore, int64(8<<20), "device memory")
		require.LessOrEqual(t, goAfter-goBefore, int64(4<<20), "Go's heap")
	})
}
