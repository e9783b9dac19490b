package collectives_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

var errFirst = errors.New("the first cause")

func smallTeam(t *testing.T, options ...collectives.Option) *team {
	t.Helper()
	return newTeam(t, 2, append(options, collectives.WithMaxCTAs(2))...)
}

// doomed is a call of rank 0 that its peer never makes.
type doomed struct{ *sums }

func newDoomed(t *testing.T) doomed {
	t.Helper()
	return doomed{newSums(smallTeam(t, collectives.WithName("first")), false, 100)}
}

func (d doomed) fail() { d.comms[1].Abort(errFirst) }

// behind returns a team whose rank 0 shares the doomed call's stream.
func (d doomed) behind(tm *team) *team {
	return tm.on(append([]*cftdev.Stream{d.streams[0]}, tm.streams[1:]...))
}

// requireFollowed requires every rank to blame rank 0, and to name the first cause.
func (tm *team) requireFollowed() {
	tm.t.Helper()
	tm.requireAllTold(collectives.ErrAborted, 0)
	for rank := range tm.comms {
		require.ErrorContains(tm.t, tm.outcome(rank), `follows a failed call of another communicator: rank 0 of "first"`)
		require.ErrorContains(tm.t, tm.outcome(rank), errFirst.Error())
	}
}

func TestACallThatFollowsAFailedOneFailsOnEveryRank(t *testing.T) {
	teams := map[string]func(*testing.T) *team{
		"local":   func(t *testing.T) *team { return smallTeam(t) },
		"joined":  func(t *testing.T) *team { return newJoinedTeam(t, 2) },
		"domains": func(t *testing.T) *team { tm, _ := newDomains(t, 0, 1, 1); return tm },
	}
	for name, newSecond := range teams {
		for _, failsFirst := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", already failed ", failsFirst), func(t *testing.T) {
				first := newDoomed(t)
				second := newSums(first.behind(newSecond(t)), false, 100)
				first.start(0)
				for rank := 1; rank < len(second.comms); rank++ {
					second.start(rank)
				}
				if failsFirst {
					first.fail()
					require.ErrorIs(t, first.outcome(0), errFirst)
					_ = second.call(0) // It may be refused.
				} else {
					second.start(0)
					first.fail()
				}
				second.requireFollowed()
			})
		}
	}
}

func TestAFailureIsFollowedByEveryPath(t *testing.T) {
	paths := map[string]func(t *testing.T, first doomed, second *sums){
		"an event": func(t *testing.T, first doomed, second *sums) {
			event := made(testdev.Shared(t).NewEvent())(t)
			first.start(0)
			require.NoError(t, errors.Join(first.streams[0].Record(event), second.streams[0].WaitEvent(event), event.Close()))
			second.callAll()
		},
		"one graph": func(t *testing.T, first doomed, second *sums) {
			s := second.streams[0]
			graph := made(s.Capture(func() error {
				return errors.Join(first.comms[0].AllReduce(s, first.dst[0], first.src[0], collectives.Sum), second.call(0))
			}))(t)
			require.NoError(t, errors.Join(graph.Launch(s), graph.Close()))
			second.start(1)
		},
		"two graphs": func(t *testing.T, first doomed, second *sums) {
			ofFirst, ofSecond := first.graphs(), second.graphs()
			require.NoError(t, ofFirst[0].Launch(second.streams[0]))
			second.replay(ofSecond)
		},
		"a send": func(t *testing.T, first doomed, second *sums) {
			require.NoError(t, first.comms[0].Recv(second.streams[0], first.dst[0], 1))
			require.NoError(t, second.comms[0].Send(second.streams[0], second.src[0], 1))
			require.NoError(t, second.comms[1].Recv(second.streams[1], second.dst[1], 0))
		},
		"a third communicator": func(t *testing.T, first doomed, second *sums) {
			between := first.behind(newTeam(t, 1, collectives.WithMaxCTAs(1)))
			first.start(0)
			require.NoError(t, between.comms[0].Barrier(first.streams[0]))
			require.NoError(t, between.comms[0].Barrier(second.streams[0]))
			second.callAll()
		},
		"a refused call": func(t *testing.T, first doomed, second *sums) {
			first.fail()
			require.ErrorIs(t, first.comms[0].Barrier(second.streams[0]), errFirst)
			second.start(1)
			_ = second.call(0) // It may be refused.
		},
	}
	for name, queue := range paths {
		t.Run(name, func(t *testing.T) {
			first, second := newDoomed(t), newSums(smallTeam(t), false, 100)
			first.wait()
			second.wait()
			queue(t, first, second)
			first.fail()
			second.requireFailure(collectives.ErrAborted, 0)
			require.ErrorIs(t, second.outcome(1), errFirst)
			second.requireUnwritten(1, second.dst[1])
		})
	}
}

func TestUserKernelsFollowFailuresAndAreFollowed(t *testing.T) {
	t.Run("follow", func(t *testing.T) {
		first := newDoomed(t)
		r := newUserRing(first.behind(smallTeam(t)), 2)
		first.start(0)
		r.each(r.step)
		first.fail()
		r.requireFollowed()
	})
	t.Run("are followed", func(t *testing.T) {
		r := newUserRing(smallTeam(t, collectives.WithName("first")), 2)
		second := newSums(smallTeam(t).on(r.streams), false, 100)
		require.NoError(t, r.pass(0, true))
		second.callAll()
		r.comms[1].Abort(errFirst)
		second.requireFollowed()
	})
}

func TestTheCallersOwnStreamsAndGraphsFollowFailures(t *testing.T) {
	caller := testdev.NewStreamOwner(t, testdev.Shared(t))
	first := doomed{newSums(smallTeam(t, collectives.WithName("first")).foreignStreams(caller), false, 100)}
	second := newSums(first.behind(smallTeam(t)), false, 100)
	_, replay := caller.Capture(first.streams[0].Handle(), func() {
		first.start(0)
		second.start(0)
	})
	replay()
	second.start(1)
	first.fail()
	second.requireFollowed()
	second.requireUnwritten(1, second.dst[1])
}

func TestWorkThatFollowsNoFailedCallGoesOn(t *testing.T) {
	first := newDoomed(t)
	beside := newSums(smallTeam(t), false, 100)
	earlier := newSums(first.behind(smallTeam(t)), false, 100)
	first.run()
	earlier.run()
	first.start(0)
	beside.callAll()
	first.fail()
	first.requireFailure(collectives.ErrAborted, 1)
	beside.check()
	beside.run()

	// It followed only a call that succeeded. Its old stream now holds the failed one, which Wait must not pass over.
	require.ErrorIs(t, earlier.outcome(0), errFirst)
	newSums(earlier.on(earlier.newStreams()), false, 100).run()

	require.NoError(t, first.comms[0].Close())
	earlier.run()
}

func TestAMeshNamesTheFirstCauseAndTheJobsRanks(t *testing.T) {
	world := newTeam(t, 4, collectives.WithMaxCTAs(4))
	rows := world.split([][]int{{0, 1}, {2, 3}}, collectives.WithName("row"))
	columns := world.split([][]int{{0, 2}, {1, 3}}, collectives.WithName("column"))
	data := newSums(world, false, 100).src
	for rank, s := range world.streams {
		row, column := rows[rank/2].comms[rank%2], columns[rank%2].comms[rank/2]
		require.Equal(t, rank, column.JobRank())
		part := data[rank].Slice(0, 100-rank/3)
		_ = row.AllReduce(s, part, part, collectives.Sum) // Rank 3 differs, and calls may be refused from then on.
		_ = column.AllReduce(s, data[rank], data[rank], collectives.Sum)
	}
	for rank, s := range world.streams {
		require.NoError(t, s.Sync(t.Context()))
		var failure *collectives.Error
		require.ErrorAs(t, columns[rank%2].comms[rank/2].Wait(t.Context(), s), &failure)
		assert.ErrorIs(t, failure, collectives.ErrMismatch)
		assert.Equal(t, []any{"column", rank, []int{1}, []int{2 + rank%2}}, []any{failure.Name, failure.JobRank, failure.Ranks, failure.JobRanks})
		assert.ErrorContains(t, failure, fmt.Sprintf(`rank %d of "row" (job rank %d)`, rank%2, 2+rank%2))
		assert.ErrorContains(t, failure, "rank 1 is job rank 3")
	}
	require.NoError(t, errors.Join(rows[0].comms[0].Err(), world.comms[0].Err()))
}

func TestShrinkDealsWithAFailureAndKeepsTheName(t *testing.T) {
	first := newDoomed(t)
	graphs := first.graphs()
	first.start(0)
	first.fail()
	rest := teamOf(t, allMade(first.shrink())(t)).on(first.streams)
	require.Equal(t, "first", rest.comms[1].Name())
	for rank, graph := range graphs {
		require.ErrorIs(t, graph.Launch(first.streams[rank]), collectives.ErrClosed)
	}
	newSums(rest, true, 100).run()
	require.ErrorContains(t, errorOf(collectives.NewLocal(t.Context(), nil, collectives.WithName(string(make([]byte, 129))))), "at most 128")
}

func TestShrinkDealsWithTheFailureThatItFollowed(t *testing.T) {
	first := newDoomed(t)
	second := first.behind(smallTeam(t))
	first.start(0)
	newSums(second, false, 100).callAll()
	first.fail()
	second.requireFollowed()
	newSums(teamOf(t, allMade(second.shrink())(t)).on(second.streams), false, 100).run()
	newSums(teamOf(t, allMade(first.shrink())(t)).on(first.streams), false, 100).run()
}

func TestCloseReturnsAFailedCallThatNothingHasReported(t *testing.T) {
	sum := newSums(smallTeam(t), false, 100)
	require.NoError(t, errors.Join(sum.call(0), sum.callPrefix(1, 99), sum.streams[0].Sync(t.Context())))
	require.ErrorIs(t, sum.comms[0].Close(), collectives.ErrMismatch)
}
