package collectives_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

func (tm *team) shrink() ([]*collectives.Comm, []error) {
	return atOnce(len(tm.comms), func(rank int) (*collectives.Comm, error) { return tm.comms[rank].Shrink(tm.t.Context()) })
}

func TestSurvivorsOfALossShrinkAndKeepTheirBuffers(t *testing.T) {
	testdev.Parallel(t)
	for lost, want := range map[int][]int{0: {1, 2, 3}, 2: {0, 1, 3}} {
		sum := newSums(newJoinedTeam(t, 4, collectives.WithGroupSize(2), collectives.WithAlgorithm(collectives.Hierarchical)), true, 1000)
		kept := newSums(sum.team, true, 1000)
		kept.run()
		sum.start(1, 3)
		sum.comms[lost].Sever()

		rest := teamOf(t, allMade(sum.without(lost).shrink())(t))
		for rank, c := range rest.comms {
			require.Equal(t, rank, c.Rank())
			require.Equal(t, want, c.ParentRanks())
			rest.requireHolds(rank, kept.dst[want[rank]], kept.want)
			require.ErrorIs(t, errorOf(sum.comms[want[rank]].Shrink(t.Context())), collectives.ErrClosed)
		}
		newSumsIn(rest, slices.Delete(slices.Clone(sum.dst), lost, lost+1), slices.Delete(slices.Clone(sum.src), lost, lost+1)).run()
		newSums(rest, true, 1000).run()
	}
}

func TestShrinkLeavesOutARankThatStalled(t *testing.T) {
	testdev.Parallel(t)
	for _, name := range []string{"local", "joined"} {
		t.Run(name, func(t *testing.T) {
			sum := newSums(teamsOfThree[name](t), true, 1000)
			sum.start(0, 2)
			sum.setTimeout(brief)
			sum.requireAllTold(collectives.ErrTimeout, 1)
			sum.setTimeout(2 * patience)
			rest := teamOf(t, allMade(sum.without(1).shrink())(t))
			require.ErrorIs(t, errorOf(sum.comms[1].Shrink(t.Context())), collectives.ErrExcluded)
			require.Equal(t, []int{0, 2}, rest.comms[1].ParentRanks())
			newSums(rest, true, 1000).run()
		})
	}
}

func TestShrinkKeepsARankThatWasOnlyWaiting(t *testing.T) {
	tm := newTeam(t, 3)
	buffers := tm.alloc(false, cftdev.Int32, 1)
	for _, rank := range []int{1, 0} {
		require.NoError(t, tm.comms[rank].Recv(tm.streams[rank], buffers[rank], rank+1))
	}
	require.NoError(t, tm.comms[0].SetTimeout(brief))
	tm.requireFailure(collectives.ErrTimeout, 1)
	rest := teamOf(t, allMade(tm.without(2).shrink())(t))
	require.Equal(t, []int{0, 1}, rest.comms[0].ParentRanks())
}

func TestOneGoroutineShrinksLocalRanksInTurn(t *testing.T) {
	tm := newTeam(t, 4)
	for _, want := range [][]int{{1, 2, 3}, {1, 2}} {
		require.NoError(t, tm.comms[0].Close())
		var comms []*collectives.Comm
		for _, c := range tm.comms[1:] {
			comms = append(comms, made(c.Shrink(t.Context()))(t))
			require.Equal(t, tm.comms[0].MaxCTAs(), comms[0].MaxCTAs())
		}
		require.Equal(t, want, comms[0].ParentRanks())
		tm = teamOf(t, comms)
		newSums(tm, true, 1000).run()
	}
}

func TestShrinkSurvivesASecondLoss(t *testing.T) {
	testdev.Parallel(t)
	random := rand.New(rand.NewPCG(6, 1))
	for round := range scaled(t, 10, 20) {
		t.Run(fmt.Sprint(round), func(t *testing.T) {
			tm := newJoinedTeam(t, 4)
			tm.comms[1].Sever()
			second, delay := []int{0, 2, 3}[round%3], time.Duration(random.Int64N(int64(15*time.Millisecond)))
			severed := make(chan struct{})
			time.AfterFunc(delay, func() {
				tm.comms[second].Sever()
				close(severed)
			})
			comms, problems := atOnce(4, func(rank int) (c *collectives.Comm, err error) {
				if c = tm.comms[rank]; rank == 1 {
					return c, nil
				}
				for c, err = c.Shrink(t.Context()); err == nil && rank != second && c.Size() > 2; c, err = c.Shrink(t.Context()) {
					<-c.Done()
				}
				return c, err
			})
			<-severed
			if problems[second] == nil {
				require.NoError(t, comms[second].Close())
			}
			problems[second] = nil
			all := &team{t: t, comms: allMade(comms, problems)(t), streams: tm.streams}
			newSums(teamOf(t, all.without(1, second).comms), true, 100).run()
		})
	}
}
