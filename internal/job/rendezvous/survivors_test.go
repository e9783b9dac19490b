package rendezvous

import (
	"context"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/job/peers"
)

// patienceBut has no patience with some ranks, and plenty with the rest.
func patienceBut(ranks ...int) func(int) time.Duration {
	return func(rank int) time.Duration {
		if slices.Contains(ranks, rank) {
			return 0
		}
		return hung
	}
}

func TestSurvivorsLeaveOutTheDeadTheClosedAndTheLate(t *testing.T) {
	groups := localJob(t, 6)
	groups[0].Sever()
	require.NoError(t, groups[3].Close())
	callers, next := []int{2, 4, 5}, make([]*Group, 3)
	each(3, func(i int) {
		g := groups[callers[i]]
		_, err := g.Exchange(within(t, hung), "doomed", peers.Message{})
		assert.Error(t, err)
		var ranks []int
		ranks, next[i], err = g.Survivors(within(t, hung), 0, patienceBut(1))
		assert.NoError(t, err)
		assert.Equal(t, callers, ranks)
	})
	_, _, err := groups[2].Survivors(within(t, hung), 0, patienceBut())
	assert.ErrorContains(t, err, "already called")
	closeAll(groups[2], groups[4], groups[5])
	assertExchangeWorks(t, next...)
	closeAll(next...)
	_, _, err = groups[1].Survivors(within(t, hung), 0, patienceBut())
	assert.ErrorIs(t, err, ErrExpelled)
	_, _, err = groups[0].Survivors(within(t, hung), 0, patienceBut())
	assert.ErrorIs(t, err, errSevered)
}

func TestSurvivorsStopsWithItsContext(t *testing.T) {
	groups := localJob(t, 2)
	_, _, err := groups[1].Survivors(within(t, time.Millisecond), 0, patienceBut())
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	assert.ErrorContains(t, err, "ranks [0] have not answered")
	ranks, next, err := groups[0].Survivors(within(t, hung), 0, patienceBut())
	closeAll(next)
	assert.NoError(t, err)
	assert.Equal(t, []int{0}, ranks)
}

// sent returns how many bytes a rank has queued for its peers.
func sent(g *Group) (bytes int) {
	for _, l := range g.mesh.allLinks() {
		l.mu.Lock()
		bytes += l.queued
		l.mu.Unlock()
	}
	return bytes
}

// eachSeed runs a randomised trial with so many seeds, or a fifth of them under -short, on several goroutines.
func eachSeed(t *testing.T, seeds, workers int, trial func(*testing.T, uint64)) {
	if testing.Short() {
		seeds /= 5
	}
	each(workers, func(worker int) {
		for seed := worker; seed < seeds; seed += workers {
			trial(t, uint64(seed))
		}
	})
}

func TestSurvivorsAgreeWheneverRanksDie(t *testing.T) {
	t.Parallel()
	eachSeed(t, 120, 4, agreeAmidFaults)
}

func agreeAmidFaults(t *testing.T, seed uint64) {
	const size = 5
	random := rand.New(rand.NewPCG(seed, 0))
	groups := joinAll(t, useAllGather(joiners(t, size, Config{Address: freshName()})))
	defer closeAll(groups...)
	// Ranks fail after a number of their own frames, which lands inside the agreement on any machine.
	type fate struct {
		severed, cancelled bool
		afterFrames        int
		delay              time.Duration
		patience           func(int) time.Duration
	}
	fates, late := make([]fate, size), random.IntN(3*size)
	for rank := range fates {
		luck := random.IntN(8)
		fates[rank] = fate{severed: luck < 3, cancelled: luck == 3, afterFrames: random.IntN(3 * size), patience: patienceBut()}
		if rank == late {
			fates[rank].delay = tick + time.Duration(random.IntN(2000)-1000)*time.Microsecond
		} else if random.IntN(2) == 0 {
			fates[rank].patience = patienceBut(late)
		}
	}
	lists, next, errs := make([][]int, size), make([]*Group, size), make([]error, size)
	defer closeAll(next...)
	each(size, func(rank int) {
		g, f := groups[rank], fates[rank]
		ctx, cancel := context.WithTimeout(t.Context(), hung)
		first := sent(g)
		each(2, func(task int) {
			if task == 0 {
				time.Sleep(f.delay)
				lists[rank], next[rank], errs[rank] = g.Survivors(ctx, 1, f.patience)
				cancel()
			} else if f.severed || f.cancelled {
				after(ctx, g, first, f.afterFrames)
				if f.severed {
					g.Sever()
				}
				cancel()
			}
		})
	})
	var alive []int
	for rank, f := range fates {
		if errs[rank] != nil {
			assert.NotErrorIs(t, errs[rank], context.DeadlineExceeded, "seed %d", seed)
			assert.True(t, f.severed || f.cancelled || rank == late, "seed %d, rank %d: %v", seed, rank, errs[rank])
			continue
		}
		assert.Contains(t, lists[rank], rank, "seed %d", seed)
		if !f.severed {
			alive = append(alive, rank)
			assert.Equal(t, lists[alive[0]], lists[rank], "seed %d", seed)
		}
	}
	// A second round drops whoever was listed but did not make it.
	each(len(alive), func(i int) {
		again, last, err := next[alive[i]].Survivors(within(t, hung), 1, patienceBut())
		if assert.NoError(t, err, "seed %d", seed) {
			assert.Len(t, again, len(alive), "seed %d", seed)
			assert.Equal(t, alive, last.members, "seed %d", seed)
			closeAll(last)
		}
	})
}
