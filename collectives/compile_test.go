package collectives_test

import (
	_ "embed"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

//go:embed testdata/ring.cu
var ringText string

var ringSource = cftdev.Source{Name: "ring.cu", Text: ringText}

func ringLine(comment string) int {
	before, _, _ := strings.Cut(ringText, "// "+comment)
	return 1 + strings.Count(before, "\n")
}

// userRing is a team that has compiled ring.cu. Each rank's data starts as its own numbers.
type userRing struct {
	*team
	grid             cftdev.Grid
	passOn, add      []*cftdev.Kernel
	reservations     []*collectives.Reservation
	data, out, inbox []cftdev.Buffer
	windows          []cftdev.Window
}

func newUserRing(tm *team, ctas int) *userRing {
	t, words := tm.t, 64*ctas
	r := &userRing{
		team: tm, grid: cftdev.Grid{CTAs: ctas, Threads: 64, SharedBytes: 4*64 + cftdev.QueueBytes},
		data: tm.alloc(false, cftdev.Int32, words), out: tm.alloc(false, cftdev.Int32, words), inbox: tm.alloc(true, cftdev.Int32, words),
	}
	tm.each(func(rank int, c *collectives.Comm, s *cftdev.Stream) error {
		compiled, err := c.Compile(t.Context(), ringSource)
		require.NoError(t, err)
		passOn, passErr := compiled.Kernel("pass_on")
		add, addErr := compiled.Kernel("add")
		reservation, reserveErr := c.Reserve(t.Context(), collectives.Needs{Barriers: ctas})
		window, windowErr := c.Window(r.inbox[rank])
		r.passOn, r.add = append(r.passOn, passOn), append(r.add, add)
		r.reservations, r.windows = append(r.reservations, reservation), append(r.windows, window)
		return errors.Join(passErr, addErr, reserveErr, windowErr, cftdev.Upload(s, r.data[rank], r.numbers(rank, 0)))
	})
	tm.wait()
	return r
}

func (r *userRing) numbers(rank, added int) []int32 {
	numbers := make([]int32, 64*r.grid.CTAs)
	for i := range numbers {
		numbers[i] = int32(100000*rank + i + added)
	}
	return numbers
}

func (r *userRing) pass(rank int, waits bool) error {
	return r.passOn[rank].Launch(r.streams[rank], r.grid, r.reservations[rank].Context(), r.windows[rank], r.out[rank], r.data[rank], waits)
}

// step adds 1 to the rank's data, and passes it on.
func (r *userRing) step(rank int, _ *collectives.Comm, s *cftdev.Stream) error {
	return errors.Join(r.add[rank].Launch(s, r.grid, r.data[rank], 1, r.data[rank].Len()), r.pass(rank, true))
}

func (r *userRing) requirePassed(steps int) {
	r.wait()
	for rank, s := range r.streams {
		got := make([]int32, r.out[rank].Len())
		require.NoError(r.t, cftdev.Download(s, got, r.out[rank]))
		require.Equal(r.t, r.numbers((rank+len(r.comms)-1)%len(r.comms), steps), got)
	}
}

func modelRing(t *testing.T, seed uint64) *userRing {
	needsCPU(t)
	return newUserRing(newTeam(t, 3, collectives.WithModel(collectives.Model{Seed: seed})), 2)
}

func TestUserKernelsMixWithCollectivesAndGraphs(t *testing.T) {
	r := newUserRing(newTeam(t, 3), 2)
	r.each(r.step)
	r.requirePassed(1)

	sums, graphs := r.alloc(false, cftdev.Int32, 128), make([]*cftdev.Graph, 3)
	r.each(func(rank int, c *collectives.Comm, s *cftdev.Stream) (err error) {
		graphs[rank], err = s.Capture(func() error {
			return errors.Join(r.step(rank, c, s), c.AllReduce(s, sums[rank], r.out[rank], collectives.Sum))
		})
		return err
	})
	for range 3 {
		r.each(func(rank int, _ *collectives.Comm, s *cftdev.Stream) error { return graphs[rank].Launch(s) })
		r.each(r.step)
	}
	r.requirePassed(7)
	var first [1]int32
	require.NoError(t, cftdev.Download(r.streams[0], first[:], sums[0].Slice(0, 1)))
	assert.EqualValues(t, 300000+3*6, first[0])

	require.NoError(t, r.reservations[0].Free())
	require.ErrorContains(t, graphs[0].Launch(r.streams[0]), "freed")
	require.NoError(t, r.comms[1].Close())
	require.ErrorIs(t, graphs[1].Launch(r.streams[1]), collectives.ErrClosed)
	require.ErrorIs(t, r.pass(1, true), collectives.ErrClosed)
}

func TestModelPassesARightUserKernel(t *testing.T) {
	r := modelRing(t, 1)
	r.each(r.step)
	r.each(r.step)
	r.requirePassed(2)
}

func TestModelNamesTheLinesOfAWrongUserKernel(t *testing.T) {
	violation := func(r *userRing) []collectives.Site {
		var v *collectives.ViolationError
		require.ErrorAs(t, r.comms[0].Wait(t.Context(), r.streams[0]), &v)
		require.ErrorIs(t, r.add[0].Launch(r.streams[0], r.grid, r.data[0], 1, 128), collectives.ErrViolation)
		return []collectives.Site{{File: v.At.File, Line: v.At.Line}, {File: v.Other.File, Line: v.Other.Line}}
	}
	at := func(comment string) collectives.Site {
		return collectives.Site{File: "ring.cu", Line: ringLine(comment)}
	}

	r := modelRing(t, 2)
	r.each(func(rank int, _ *collectives.Comm, _ *cftdev.Stream) error { return r.pass(rank, false) })
	for rank, c := range r.comms {
		_ = c.Wait(t.Context(), r.streams[rank]) // Any rank may be the one that is caught.
	}
	assert.ElementsMatch(t, []collectives.Site{at("the put"), at("the load")}, violation(r))

	r = modelRing(t, 3)
	require.NoError(t, r.add[0].Launch(r.streams[0], r.grid, r.data[0], 1, 7))
	assert.Equal(t, []collectives.Site{at("the update"), at("the update")}, violation(r))
}

func TestUserKernelRefusesWhatIsNotItsRanks(t *testing.T) {
	r, other := newUserRing(newTeam(t, 2), 1), newUserRing(newTeam(t, 2), 1)
	launch := func(context cftdev.Context, window cftdev.Window) error {
		return r.passOn[0].Launch(r.streams[0], r.grid, context, window, r.out[0], r.data[0], true)
	}
	freed, err := r.comms[0].Alloc(t.Context(), cftdev.Int32, 64)
	require.NoError(t, err)
	stale, err := r.comms[0].Window(freed)
	require.NoError(t, errors.Join(err, freed.Free()))
	for _, window := range []cftdev.Window{{}, stale, r.windows[1], other.windows[0]} {
		require.ErrorContains(t, launch(r.reservations[0].Context(), window), "argument 2, the Window")
	}
	for _, context := range []cftdev.Context{{}, r.reservations[1].Context(), other.reservations[0].Context()} {
		require.ErrorContains(t, launch(context, r.windows[0]), "argument 1, the Context")
	}
	plain, err := r.comms[0].Device().Compile(t.Context(), ringSource)
	require.NoError(t, err)
	_, err = plain.Kernel("pass_on")
	require.ErrorContains(t, err, "with Comm.Compile")

	r.each(r.step)
	r.requirePassed(1)
}

func TestUserKernelsOfEveryRankFitAtTheirLimit(t *testing.T) {
	testdev.RequireGPU(t)
	for name, shared := range map[string]int{"small": 4*64 + cftdev.QueueBytes, "a multiprocessor each": 96 << 10} {
		t.Run(name, func(t *testing.T) {
			tm := newTeam(t, 4)
			most := newUserRing(tm, 1).passOn[0].MaxCTAs(64, shared)
			require.Positive(t, most)
			require.LessOrEqual(t, most, tm.comms[0].MaxCTAs())
			r := newUserRing(tm, most)
			r.grid.SharedBytes = shared
			r.each(r.step)
			r.requirePassed(1)
			r.grid.CTAs++
			require.ErrorContains(t, r.pass(0, true), "must all run at once")
		})
	}
}

func TestUserKernelWithoutItsPeerTimesOut(t *testing.T) {
	r := newUserRing(newTeam(t, 2), 1)
	require.NoError(t, r.comms[0].SetTimeout(50*time.Millisecond))
	require.NoError(t, r.pass(0, true))
	require.ErrorIs(t, r.comms[0].Wait(t.Context(), r.streams[0]), collectives.ErrTimeout)
	require.ErrorIs(t, r.pass(1, true), collectives.ErrTimeout)
}

// Were the communicator's memory unmapped under the queued kernels, they would fault.
func TestCloseEndsQueuedUserKernelsBeforeFreeing(t *testing.T) {
	r := newUserRing(newTeam(t, 2), 1)
	for range 4 {
		require.NoError(t, r.pass(0, true))
	}
	require.NoError(t, errors.Join(r.comms[0].Close(), r.comms[1].Close()))
	require.NoError(t, r.streams[0].Sync(t.Context()))
	require.ErrorIs(t, r.comms[1].Err(), collectives.ErrAborted)
}
