package collectives_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/exercise"
)

func deviceRounds(t *testing.T) int {
	t.Helper()
	if onGPU(t) {
		return 500
	}
	return 5
}

func TestHandoffs(t *testing.T) {
	const ranks = 3
	eachRig(t, ranks, func(t *testing.T, r *rig) {
		for _, c := range coops {
			for action := exercise.PutThenLoad; action <= exercise.OwnPut; action++ {
				in, rounds := r.randomBytes(c.bytes()), deviceRounds(t)
				args := exercise.Args{Action: action, LaneBytes: uint32(c.laneBytes), Rounds: uint32(rounds)}
				for rank, got := range r.run("handoffs_"+c.name, args, in, nil, c.bytes()) {
					origin, added := (rank+ranks-rounds%ranks)%ranks, rounds
					if action == exercise.OwnPut {
						origin, added = rank, 1
					}
					want := mapWords(in[origin], 4, func(_ int, word uint64) uint64 { return word + uint64(added) })
					require.NoError(t, sameBytes(got, want, "the reference's"), "%s, handoff %d, rank %d", c.name, action, rank)
				}
			}
		}
	})
}

func TestBarriers(t *testing.T) {
	const ranks = 6
	teams := []struct {
		args    exercise.Args
		members func(rank, peer int) bool
	}{
		{exercise.Args{Mask: ranks}, func(int, int) bool { return true }},
		{exercise.Args{Mask: ranks, Form: exercise.Multicast}, func(int, int) bool { return true }},
		{exercise.Args{Mask: 3}, func(rank, peer int) bool { return rank/3 == peer/3 }},
		{exercise.Args{Mask: 2, Op: 1}, func(rank, peer int) bool { return rank%2 == peer%2 }},
	}
	eachRig(t, ranks, func(t *testing.T, r *rig) {
		for i, tm := range teams {
			// The barriers carry on from one launch to the next.
			r.reserve(collectives.Needs{Barriers: threadCoop.groups(), Multicast: true})
			for _, c := range coops {
				in, rounds := r.randomBytes(c.bytes()), uint64(deviceRounds(t))
				args := tm.args
				args.LaneBytes, args.Rounds = uint32(c.laneBytes), uint32(rounds)
				for rank, got := range r.run("barriers_"+c.name, args, in, nil, c.bytes()) {
					want := mapWords(in[0], 4, func(i int, _ uint64) (sum uint64) {
						for peer := range ranks {
							if tm.members(rank, peer) {
								sum += wordAt(in[peer], 4, i)
							}
						}
						return sum * (rounds * (rounds + 1) / 2)
					})
					require.NoError(t, sameBytes(got, want, "the reference's"), "%s, team %d, rank %d", c.name, i, rank)
				}
			}
		}
	})
}

func TestABarrierNamesTheRankThatNeverCame(t *testing.T) {
	r := newRig(newTeam(t, 3, collectives.WithTimeout(200*time.Millisecond)))
	for _, rank := range []int{0, 2} {
		r.launch(rank, "barriers_warp", exercise.Args{Mask: 3, LaneBytes: 16, Rounds: 1})
	}
	require.ErrorContains(t, r.requireFailure(collectives.ErrTimeout, 1).err, "gave up waiting for rank 1")
	requireUsableDevice(t)
}

func TestMisusedBarriersFailTheCommunicator(t *testing.T) {
	alone, pair := exercise.Args{Mask: 1, LaneBytes: 16, Rounds: 1}, exercise.Args{Mask: 2, LaneBytes: 16, Rounds: 1}
	t.Run("not reserved", func(t *testing.T) {
		r := newRig(newTeam(t, 2))
		r.reserve(collectives.Needs{Barriers: 1})
		r.launch(1, "barriers_cta", alone)
		require.ErrorContains(t, r.requireFailure(collectives.ErrAborted, 1).err, "barrier or counter 1")
	})
	t.Run("two teams", func(t *testing.T) {
		r := newRig(newTeam(t, 2))
		r.run("barriers_cta", pair, nil, nil, 0)
		r.launch(0, "barriers_cta", alone)
		require.ErrorContains(t, r.requireFailure(collectives.ErrAborted, 0).err, "another team")
	})
}

func TestGoAndKernelsAgreeOnTeamsAndAddresses(t *testing.T) {
	const ranks, peer, offset = 4, 2, 4096
	r := newRig(newTeam(t, ranks))
	for rank, got := range r.run("describe_teams", exercise.Args{Op: peer, Mask: offset}, nil, nil, 22*8) {
		c := r.contexts[rank]
		require.Equal(t, cftdev.Team{Size: ranks, Rank: rank, Stride: 1}, c.Flat())
		require.Equal(t, ranks, c.ReachableGroup().Size*c.AcrossReachableGroups().Size)
		var want []int
		for _, team := range []cftdev.Team{c.Flat(), c.MulticastGroup(), c.ReachableGroup(), c.AcrossMulticastGroups(), c.AcrossReachableGroups()} {
			require.Equal(t, rank, c.RankOf(team, team.Rank))
			want = append(want, team.Size, team.Rank, team.Stride, c.RankOf(team, team.Size-1))
		}
		window := r.window(rank, r.in[rank])
		address, err := c.Translate(window, offset, peer)
		require.NoError(t, err)
		for i, value := range append(want, int(address.Endpoint), int(address.Offset)) {
			require.EqualValues(t, value, wordAt(got, 8, i), fmt.Sprint("word ", i))
		}

		_, err = c.Translate(window, window.Bytes()+1, peer)
		require.ErrorContains(t, err, "offset is")
		_, err = c.Translate(window, 0, ranks)
		require.ErrorContains(t, err, "peer is 4")
	}
}
