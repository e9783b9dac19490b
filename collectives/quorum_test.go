package collectives_test

import (
	"os"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

func TestAMinorityGoesOnOnlyWithALowerQuorum(t *testing.T) {
	testdev.Parallel(t)
	for _, name := range []string{"local", "joined"} {
		alone := func(t *testing.T, options ...collectives.Option) *sums {
			sum := newSums(teamsOfThree[name](t, options...), true, 1000)
			sum.start(0)
			sum.setTimeout(brief)
			sum.requireAllTold(collectives.ErrTimeout, 1, 2)
			return sum
		}
		t.Run(name, func(t *testing.T) {
			require.ErrorIs(t, errorOf(alone(t).comms[0].Shrink(t.Context())), collectives.ErrNoQuorum)
		})
		t.Run(name+" with a quorum of 1", func(t *testing.T) {
			sum := alone(t, collectives.WithQuorum(1))
			rest := teamOf(t, allMade(sum.without(1, 2).shrink())(t))
			require.Equal(t, []int{0}, rest.comms[0].ParentRanks())
			require.ErrorIs(t, errorOf(sum.comms[1].Shrink(t.Context())), collectives.ErrExcluded)
			require.ErrorContains(t, errorOf(rest.comms[0].Split(t.Context(), []int{0}, collectives.WithQuorum(2))), "keeps its parent's quorum, 1")
		})
	}
}

func TestRanksMustHaveOneValidQuorum(t *testing.T) {
	_, problems := joinAll(t.Context(), t, 2, func(rank int) []collectives.Option {
		return []collectives.Option{collectives.WithQuorum(1)}[:rank]
	})
	for _, err := range problems {
		require.ErrorIs(t, err, collectives.ErrMismatch)
		require.ErrorContains(t, err, `"WithQuorum" is "a majority" on rank 0, but "1" on rank 1`)
	}
	_, problems = joinAll(t.Context(), t, 1, func(int) []collectives.Option { return []collectives.Option{collectives.WithQuorum(0)} })
	require.ErrorContains(t, problems[0], "WithQuorum(0): want 1 to")
}

func TestProcessesGoOnWithoutARankThatStopsInShrink(t *testing.T) {
	testdev.Parallel(t)
	skipUnderMPS(t)
	const stopped = 0
	// Rank 0 stops either while it waits for the others, or once it has agreed with them and should be setting up.
	for name, agrees := range map[string]bool{"after calling": false, "in the set-up": true} {
		t.Run(name, func(t *testing.T) {
			runProcesses(t, cast{ranks: 3}, func(p *process) {
				t := p.t
				c := p.join(p.Job).comm()
				require.NoError(t, c.SetTimeout(2*time.Second))
				pid := made(strconv.Atoi(p.gather(strconv.Itoa(os.Getpid()))[stopped]))(t)
				stop := func() { _ = syscall.Kill(pid, syscall.SIGSTOP) } // The others' result shows whether it did.
				if p.Rank() == stopped {
					if agrees {
						require.ErrorIs(t, c.AgreeAndThen(t.Context(), stop), collectives.ErrExcluded)
						return
					}
					time.AfterFunc(time.Second, stop)
					require.ErrorIs(t, errorOf(c.Shrink(t.Context())), collectives.ErrExcluded)
					return
				}
				if !agrees {
					require.Eventually(t, func() bool { return isStopped(pid) }, patience, time.Millisecond)
				}
				rest := p.teamOf(made(c.Shrink(t.Context()))(t))
				if p.Rank() == 1 {
					require.NoError(t, syscall.Kill(pid, syscall.SIGCONT))
				}
				require.Equal(t, []int{1, 2}, rest.comm().ParentRanks())
				rest.setTimeout(patience)
				newSums(rest, true, 1000).run()
			})
		})
	}
}
