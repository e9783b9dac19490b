package cpurt_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

const ctas = 3

// eachGroup runs test for each of the groups at each width.
func eachGroup(t *testing.T, groups []string, test func(r *rig, group string, threads int)) {
	t.Helper()
	for _, group := range groups {
		for _, threads := range widths {
			t.Run(fmt.Sprintf("%s of %d threads", group, threads), func(t *testing.T) { test(newRig(t), group, threads) })
		}
	}
}

func TestThreadsKnowWhereTheyAre(t *testing.T) {
	r := newRig(t)
	for _, threads := range append([]int{1024}, widths...) {
		for fact := range uint64(6) {
			r.run("identify", ctas, threads, fact)
			r.requireReports(ctas*threads, func(thread int) int {
				rank, warp := thread%threads, min(threads, warpThreads)
				return []int{ctas, threads, threads / warp, warp, rank / warp, rank % warp}[fact]
			})
		}
	}
}

func TestSyncsOrderSharedMemory(t *testing.T) {
	const turns = 7
	eachGroup(t, []string{"Warp", "Cta"}, func(r *rig, group string, threads int) {
		size := groupSize(group, threads)
		r.run("rotate<"+group+">", ctas, threads, turns)
		r.requireReports(ctas*threads, func(thread int) int { return thread/size*size + (thread+turns)%size })
	})
}

func TestAVoteReachesItsGroupAndNoOther(t *testing.T) {
	eachGroup(t, []string{"Warp", "Cta"}, func(r *rig, group string, threads int) {
		size := groupSize(group, threads)
		for _, dissenter := range []int{0, threads + threads/2, ctas*threads - 1} {
			r.run("vote<"+group+">", ctas, threads, uint64(dissenter))
			r.requireReports(ctas*threads, func(thread int) int {
				if thread/size == dissenter/size {
					return 0b101
				}
				return 0b111
			})
		}
	})
}

func TestAThreadThatHasEndedIsNotWaitedFor(t *testing.T) {
	const threads = 64
	for _, stayer := range []int{0, 40, threads - 1} {
		r := newRig(t)
		r.run("leaveEarly", 1, threads, uint64(stayer))
		r.requireReports(threads, func(thread int) int { return map[int]int{stayer: 2}[thread] })
	}
}

func TestAWaitingThreadLetsOthersRun(t *testing.T) {
	for _, threads := range widths {
		r := newRig(t)
		r.run("relay", ctas, threads, memoryBytes-8)
		r.requireReports(ctas*threads, func(thread int) int { return ctas*threads - 1 - thread })
	}
}

func TestAWaitThatCannotEndSaysWhy(t *testing.T) {
	const timedOut, aborted, peerFailed, awaited, peer = 1, 2, 3, 9, 5
	for want, provoke := range map[uint64]func(*rig){
		awaited<<32 | timedOut: func(r *rig) { r.setTimeout(time.Millisecond) },
		awaited<<32 | aborted:  func(r *rig) { r.watch[4] = 1 },
		peer<<32 | peerFailed:  func(r *rig) { r.watch[16], r.watch[28] = peer, 1 },
	} {
		r := newRig(t)
		r.out[0] = 1
		provoke(r)
		require.NoError(t, r.try("awaitNothing", 1, 5, awaited))
		require.Equal(t, want, r.errorWord())
		r.requireReports(5, func(int) int { return 0 })
	}
}

func TestGridsRunSideBySide(t *testing.T) {
	const threads, turns = 64, 501
	rigs := []*rig{newRig(t), newRig(t), newRig(t), newRig(t)}
	var grids errgroup.Group
	for _, r := range rigs {
		grids.Go(func() error { return r.try("rotate<Cta>", 1, threads, turns) })
	}
	require.NoError(t, grids.Wait())
	for _, r := range rigs {
		r.requireReports(threads, func(thread int) int { return (thread + turns) % threads })
	}
}
