package collectives_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/selftest/exercise"
	cta "github.com/weft-gpu/weft/internal/testutil/ctaexercise"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// rig runs the exercises on every rank of a team.
type rig struct {
	*team
	*exercise.Rig
}

// eachRig runs some cases on the device as it is. On cpu it also does so with each capability emulated.
func eachRig(t *testing.T, ranks int, cases func(*exercise.Rig) []exercise.Case) {
	t.Helper()
	variants := map[string][]collectives.Option{"as it is": nil}
	if !onGPU(t) {
		variants["emulated multicast"] = []collectives.Option{collectives.WithHardware(false, true)}
		variants["emulated counting"] = []collectives.Option{collectives.WithHardware(true, false)}
		variants["both emulated"] = []collectives.Option{collectives.WithHardware(false, false)}
		if ranks <= 3 && !testing.Short() { // The model's time grows with the square of the threads.
			model := collectives.WithModel(collectives.Model{Seed: 1})
			variants["under the model"] = []collectives.Option{model}
			variants["both emulated, under the model"] = []collectives.Option{model, collectives.WithHardware(false, false)}
		}
	}
	for name, options := range variants {
		t.Run(name, func(t *testing.T) { newRig(newTeam(t, ranks, options...)).pass(cases) })
	}
}

func newRig(tm *team) *rig {
	tm.t.Helper()
	rounds := 5
	if onGPU(tm.t) {
		rounds = 500
	}
	r, err := exercise.NewRig(tm.t.Context(), tm.comms, tm.streams, rounds)
	require.NoError(tm.t, err)
	tm.t.Cleanup(func() { require.NoError(tm.t, r.Close()) })
	r.Model = (*collectives.Comm).ModelCheck
	return &rig{tm, r}
}

func (r *rig) pass(cases func(*exercise.Rig) []exercise.Case) {
	r.t.Helper()
	require.NotEmpty(r.t, cases(r.Rig))
	for _, c := range cases(r.Rig) {
		require.NoError(r.t, c.Run(r.t.Context()), c.Name)
	}
}

// run returns the start of each rank's `out`.
func (r *rig) run(kernel string, args exercise.Args, outBytes int) [][]byte {
	r.t.Helper()
	outs, err := r.Run(r.t.Context(), kernel, args, nil, nil, outBytes)
	require.NoError(r.t, err)
	return outs
}

func TestGoAndTheHeaderAgreeOnTheArguments(t *testing.T) {
	require.Len(t, new(exercise.Args).Bytes(), exercise.KernelArgsBytes())
	require.Len(t, new(cta.Args).Bytes(), cta.KernelArgsBytes())
}

func TestPutsAndGets(t *testing.T) {
	testdev.Parallel(t)
	eachRig(t, 3, (*exercise.Rig).PutsAndGets)
}

func TestEveryReductionTheHardwareHas(t *testing.T) {
	testdev.Parallel(t)
	eachRig(t, 3, (*exercise.Rig).ReductionsByType)
}

// The sum of so many 8-bit floats is exact only if some are zero.
func TestEveryReductionOnEightRanks(t *testing.T) {
	testdev.Parallel(t)
	newRig(newTeam(t, 8)).pass((*exercise.Rig).ReductionsByType)
}

func TestReductionsByThreadWarpAndCTA(t *testing.T) {
	testdev.Parallel(t)
	eachRig(t, 3, (*exercise.Rig).ReductionsByGroup)
}

func TestAQueueKeepsWithinTheLimitsOnBytesInFlight(t *testing.T) {
	newRig(newTeam(t, 2)).pass((*exercise.Rig).Floods)
}

func TestHandoffs(t *testing.T) {
	testdev.Parallel(t)
	eachRig(t, 3, (*exercise.Rig).Handoffs)
}

func TestBarriers(t *testing.T) {
	testdev.Parallel(t)
	eachRig(t, 6, (*exercise.Rig).Barriers)
}

func TestABarrierNamesTheRankThatNeverCame(t *testing.T) {
	r := newRig(newTeam(t, 3, collectives.WithTimeout(200*time.Millisecond)))
	for _, rank := range []int{0, 2} {
		require.NoError(t, r.Launch(rank, "barriers_warp", exercise.Args{Mask: 3, LaneBytes: 16, Rounds: 1}))
	}
	require.ErrorContains(t, r.requireFailure(collectives.ErrTimeout, 1).err, "gave up waiting for rank 1")
	requireUsableDevice(t)
}

func TestMisusedBarriersFailTheCommunicator(t *testing.T) {
	alone, pair := exercise.Args{Mask: 1, LaneBytes: 16, Rounds: 1}, exercise.Args{Mask: 2, LaneBytes: 16, Rounds: 1}
	t.Run("not reserved", func(t *testing.T) {
		r := newRig(newTeam(t, 2))
		require.NoError(t, r.Reserve(t.Context(), collectives.Needs{Barriers: 1}))
		require.NoError(t, r.Launch(1, "barriers_cta", alone))
		require.ErrorContains(t, r.requireFailure(collectives.ErrAborted, 1).err, "barrier or counter 1")
	})
	t.Run("two teams", func(t *testing.T) {
		r := newRig(newTeam(t, 2))
		r.run("barriers_cta", pair, 0)
		require.NoError(t, r.Launch(0, "barriers_cta", alone))
		require.ErrorContains(t, r.requireFailure(collectives.ErrAborted, 0).err, "another team")
	})
}

func TestGoAndKernelsAgreeOnTeamsAndAddresses(t *testing.T) {
	const ranks, peer, offset = 4, 2, 4096
	r := newRig(newTeam(t, ranks))
	for rank, got := range r.run("describe_teams", exercise.Args{Op: peer, Mask: offset}, 22*8) {
		args, err := r.Args(rank, exercise.Args{})
		require.NoError(t, err)
		c, window := args.Context, args.In
		require.Equal(t, cftdev.Team{Size: ranks, Rank: rank, Stride: 1}, c.Flat())
		require.Equal(t, ranks, c.ReachableGroup().Size*c.AcrossReachableGroups().Size)
		var want []int
		for _, team := range []cftdev.Team{c.Flat(), c.MulticastGroup(), c.ReachableGroup(), c.AcrossMulticastGroups(), c.AcrossReachableGroups()} {
			require.Equal(t, rank, c.RankOf(team, team.Rank))
			want = append(want, team.Size, team.Rank, team.Stride, c.RankOf(team, team.Size-1))
		}
		address, err := c.Translate(window, offset, peer)
		require.NoError(t, err)
		for i, value := range append(want, int(address.Endpoint), int(address.Offset)) {
			require.EqualValues(t, value, element(got, cftdev.Uint64, i), fmt.Sprint("word ", i))
		}

		_, err = c.Translate(window, window.Bytes()+1, peer)
		require.ErrorContains(t, err, "offset is")
		_, err = c.Translate(window, 0, ranks)
		require.ErrorContains(t, err, "peer is 4")
	}
}
