package collectives_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/testutil/launchtest"
	"github.com/weft-gpu/weft/internal/testutil/netnstest"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

func TestProcessesJoinUnderALauncher(t *testing.T) {
	testdev.Parallel(t)
	const ranks = 3
	for _, launcher := range launchtest.Launchers() {
		t.Run(launcher, func(t *testing.T) {
			playIfChild(t, func(p *process) {
				require.Equal(t, p.Rank(), p.LocalRank())
				for range 2 { // A job's address serves again.
					sum := newSums(p.join(p.Job), true, 5000)
					for _, protocol := range protocols {
						sum.run(collectives.WithProtocol(protocol))
					}
				}
			})
			words := slices.Concat(launchtest.Prefix(t, launcher, ranks), childCommand(t))
			ctx, cancel := context.WithTimeout(t.Context(), childTimeout(t)+patience)
			defer cancel()
			cmd := exec.CommandContext(ctx, words[0], words[1:]...)
			cmd.Env = childEnvironment()
			cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(syscall.SIGTERM) }, patience
			output, err := cmd.CombinedOutput()
			require.NoError(t, err, "%s", output)
			for rank := range ranks {
				require.Contains(t, string(output), fmt.Sprintf("rank %d of %d %s", rank, ranks, playedMark))
			}
		})
	}
}

func TestProcessesThatDisagreeOnTheJobAllGetBothValues(t *testing.T) {
	testdev.Parallel(t)
	runProcesses(t, cast{ranks: 3}, func(p *process) {
		onGPU(t) // Opens the device, so that all come to Join at once.
		pids, rank := p.gather(strconv.Itoa(os.Getpid())), p.Rank()
		cases := []struct {
			ranks, sizes [3]int
			want         []string
		}{
			{[3]int{0, 1, 1}, [3]int{3, 3, 3}, []string{"two processes claim rank 1", "pid " + pids[1], "pid " + pids[2]}},
			{[3]int{0, 1, 0}, [3]int{3, 3, 3}, []string{"two processes claim rank 0", "pid " + pids[0], "pid " + pids[2]}},
			{[3]int{0, 1, 2}, [3]int{3, 2, 3}, []string{"the world size is 3 on rank 0, but 2 on rank 1"}},
			{[3]int{0, 1, 2}, [3]int{3, 3, 4}, []string{"the world size is 3 on rank 0, but 4 on rank 2"}},
		}
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		// Side by side, since rank 0 lingers for the ranks that never come.
		problems := make([]error, len(cases))
		var all sync.WaitGroup
		for i, c := range cases {
			all.Go(func() { _, problems[i] = p.tryJoin(ctx, p.another(strconv.Itoa(i), c.ranks[rank], c.sizes[rank])) })
		}
		all.Wait()
		for i, c := range cases {
			require.ErrorIs(t, problems[i], collectives.ErrMismatch)
			for _, want := range c.want {
				require.ErrorContains(t, problems[i], want)
			}
		}
		newSums(p.join(p.Job), true, 1000).run()
	})
}

func TestProcessesMeetAcrossNetworkNamespaces(t *testing.T) {
	testdev.Parallel(t)
	play := func(p *process) {
		join := func(limit time.Duration, token string, options ...collectives.Option) error {
			p.meet()
			ctx, cancel := context.WithTimeout(t.Context(), limit)
			defer cancel()
			return errorOf(p.tryJoin(ctx, collectives.AtAddress(p.Rank(), 2, os.Getenv("WEFT_ADDR"), token), options...))
		}
		var m meeting
		err := join(patience, "sesame", m.option())
		require.Error(t, err, "cpu ranks on two hosts share no memory")
		require.NotErrorIs(t, err, context.DeadlineExceeded)
		require.True(t, m.over.Load(), "the ranks never met: %v", err)
		p.note(err.Error())
		require.ErrorContains(t, err, "the ranks are in 2 NVLink domains")

		err = join(patience, "sesame", collectives.WithMaxCTAs(1+p.Rank()))
		requireBlames(t, err, collectives.ErrMismatch, 1)
		require.ErrorContains(t, err, "rank 0 set MaxCTAs 1, but rank 1 set MaxCTAs 2")

		if err = join(1500*time.Millisecond, []string{"sesame", "barley"}[p.Rank()]); p.Rank() == 0 {
			requireBlames(t, err, collectives.ErrTimeout, 1)
		} else {
			require.ErrorContains(t, err, "the token was refused")
		}
	}
	playIfChild(t, play)
	a, b := netnstest.Pair(t)
	t.Log(runProcesses(t, cast{
		ranks: 2, environment: []string{"WEFT_TEST_DEVICE=cpu", "WEFT_ADDR=" + a.Name + ":29400"},
		command: func(ctx context.Context, rank int, words []string) *exec.Cmd {
			return []netnstest.Host{a, b}[rank].Command(ctx, words[0], words[1:]...)
		},
	}, play)[0])
}
