package collectives_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/testutil/fakecuda"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// split makes one round of calls, rank by rank, and returns a team for each list.
func (tm *team) split(lists [][]int, options ...collectives.Option) (teams []*team) {
	tm.t.Helper()
	children := make([]*collectives.Comm, len(tm.comms))
	for rank, c := range tm.comms {
		var own []int
		if i := slices.IndexFunc(lists, func(list []int) bool { return slices.Contains(list, rank) }); i >= 0 {
			own = lists[i]
		}
		children[rank] = made(c.Split(tm.t.Context(), own, options...))(tm.t)
		require.Equal(tm.t, own == nil, children[rank] == nil)
	}
	for _, list := range lists {
		var comms []*collectives.Comm
		for i, rank := range list {
			require.Equal(tm.t, []int{i, len(list)}, []int{children[rank].Rank(), children[rank].Size()})
			comms = append(comms, children[rank])
		}
		teams = append(teams, teamOf(tm.t, comms))
	}
	return teams
}

func TestAParentAndTwoChildrenRunSideBySide(t *testing.T) {
	testdev.Parallel(t)
	var options []collectives.Option
	if !onGPU(t) { // This is an H100's default, so that the calls compete for room as they do there.
		options = []collectives.Option{collectives.WithMaxCTAs(32)}
	}
	parent := newTeam(t, 4, options...)
	// A rank has room for two calls at the default cap, and these come in different orders.
	half := collectives.WithMaxCTAs(max(1, parent.comms[0].MaxCTAs()/2))
	teams := slices.Concat([]*team{parent}, parent.split([][]int{{0, 1}, {2, 3}}, half), parent.split([][]int{{2, 0}, {3, 1}}, half))
	var all []*sums
	for _, tm := range teams {
		all = append(all, newSums(tm, true, 300_000))
	}
	// Every team has a kernel waiting before any can finish.
	for _, sum := range all {
		sum.start(0)
	}
	for _, sum := range slices.Backward(all) {
		for rank := 1; rank < len(sum.comms); rank++ {
			sum.start(rank)
		}
		sum.check()
	}
}

func TestChildrenOfAnyShapeSplitAgainAndOutliveTheirParent(t *testing.T) {
	parent := newTeam(t, 5)
	children := parent.split([][]int{{4, 0, 2}, {1}})
	closeAll(t, parent.comms)
	grandchild := children[0].split([][]int{{2, 1}})[0]
	for _, tm := range append(children, grandchild) {
		require.Equal(t, parent.comms[0].TransportInfo().Transport, tm.comms[0].TransportInfo().Transport)
		newSums(tm, true, 5000).run()
	}
	closeAll(t, children[0].comms)
	newTraffic(grandchild, shift([]int{0, 1}, ofBytes(5000))...).run()
}

func TestSplitWaitsForNoKernelAndNoPeer(t *testing.T) {
	sum := newSums(newTeam(t, 2, collectives.WithTimeout(patience)), true, 1000)
	sum.start(0)
	var mine, theirs []*collectives.Comm
	lists := [][]int{{0, 1}, {1, 0}}
	for _, list := range lists { // Rank 0 is two calls ahead.
		mine = append(mine, made(sum.comms[0].Split(t.Context(), list))(t))
	}
	for _, list := range lists {
		theirs = append(theirs, made(sum.comms[1].Split(t.Context(), list))(t))
	}
	newSums(teamOf(t, []*collectives.Comm{mine[0], theirs[0]}), true, 1000).run()
	newSums(teamOf(t, []*collectives.Comm{theirs[1], mine[1]}), true, 1000).run()
	sum.start(1)
	sum.check()
}

func TestRanksSplitFromGoroutinesOfTheirOwn(t *testing.T) {
	parent := newTeam(t, 4)
	children := make([]*collectives.Comm, 4)
	var ranks errgroup.Group
	for rank, c := range parent.comms {
		ranks.Go(func() (err error) {
			children[rank], err = c.Split(t.Context(), []int{rank &^ 1, rank | 1})
			return err
		})
	}
	require.NoError(t, ranks.Wait())
	newSums(teamOf(t, children[:2]), true, 1000).run()
	newSums(teamOf(t, children[2:]), true, 1000).run()
}

func TestParentAndChildrenFailIndependently(t *testing.T) {
	parent := newTeam(t, 2)
	doomed, spared := parent.split([][]int{{0, 1}})[0], parent.split([][]int{{0, 1}})[0]
	doomed.comms[1].Abort(nil)
	doomed.requireFailure(collectives.ErrAborted, 1)
	newSums(parent, true, 100).run()
	parent.comms[0].Abort(nil)
	newSums(spared, true, 100).run()
	require.ErrorIs(t, errorOf(parent.comms[1].Split(t.Context(), []int{1})), collectives.ErrAborted)
}

func TestAChildInheritsItsParentsSettings(t *testing.T) {
	links := [][]float64{{0, 1, 2, 3}, {4, 5, 6, 7}, {8, 9, 10, 11}, {12, 13, 14, 15}}
	parent := newTeam(t, 4, collectives.WithMaxCTAs(7), collectives.WithTimeout(brief), collectives.WithAlgorithm(collectives.Tree),
		collectives.WithMachine(plan.Machine{GroupSize: 2, Links: links}))
	child := parent.split([][]int{{3, 0, 2}})[0]
	require.Equal(t, 7, child.comms[0].MaxCTAs())
	require.Equal(t, plan.Machine{Links: [][]float64{{15, 12, 14}, {3, 0, 2}, {11, 8, 10}}}, child.comms[0].GivenMachine())

	overridden := child.split([][]int{{0, 1}}, collectives.WithMaxCTAs(5), collectives.WithGroupSize(1))[0].comms[0]
	require.Equal(t, []int{5, 1}, []int{overridden.MaxCTAs(), overridden.GivenMachine().GroupSize})

	newSums(child, true, 100).start(0, 1)
	require.ErrorContains(t, child.requireFailure(collectives.ErrTimeout, 2).err, "tree")
}

func TestAChildHasAModelOfItsOwn(t *testing.T) {
	needsCPU(t)
	parent := checkedTeam{ranks: 3, ctas: 2, mailBytes: smallMail}.open(t)
	child := parent.split([][]int{{2, 0}})[0]
	require.Equal(t, parent.comms[0].TransportInfo(), child.comms[0].TransportInfo())
	newSums(child, true, 100).run()
	require.NotEmpty(t, child.comms[0].CheckingModel().Steps())
	require.Empty(t, parent.comms[0].CheckingModel().Steps())
}

func TestMembersThatDifferMayTryAgain(t *testing.T) {
	parent := newTeam(t, 4, collectives.WithMaxCTAs(4))
	split := func(rank int, ranks []int, options ...collectives.Option) (*collectives.Comm, error) {
		return parent.comms[rank].Split(t.Context(), ranks, options...)
	}
	requireMismatch := func(want string, rank int, ranks []int, options ...collectives.Option) {
		t.Helper()
		err := errorOf(split(rank, ranks, options...))
		require.ErrorIs(t, err, collectives.ErrMismatch)
		require.ErrorContains(t, err, want)
	}
	first := made(split(0, []int{0, 1}))(t)
	require.Nil(t, made(split(3, nil))(t))
	requireMismatch("rank 0 asked for ranks [0 1], but rank 1 for ranks [1 0]", 1, []int{1, 0})
	requireMismatch("rank 0 asked for ranks [0 1], but rank 1 for ranks [1]", 1, []int{1})
	requireMismatch("rank 0 asked for ranks [0 1], but rank 1 for no ranks", 1, nil)
	requireMismatch("rank 0 asked for ranks [0 1], but rank 2 for ranks [1 2]", 2, []int{1, 2})
	requireMismatch("rank 3 asked for no ranks, but rank 2 for ranks [2 3]", 2, []int{2, 3})
	requireMismatch("[0 1] with Timeout 20s, but rank 1 for ranks [0 1] with Timeout 1s", 1, []int{0, 1}, collectives.WithTimeout(time.Second))
	requireMismatch("[0 1] with MaxCTAs 4, but rank 1 for ranks [0 1] with MaxCTAs 2", 1, []int{0, 1}, collectives.WithMaxCTAs(2))
	requireMismatch("but rank 1 for ranks [0 1] with Algorithm ring", 1, []int{0, 1}, collectives.WithAlgorithm(collectives.Ring))

	// Options that change nothing are no difference.
	second := made(split(1, []int{0, 1}, collectives.WithMaxCTAs(4), collectives.WithTransport(first.TransportInfo().Transport)))(t)
	newSums(teamOf(t, []*collectives.Comm{first, second}), true, 100).run()
	newSums(parent, true, 100).run()
}

func TestBadSplitsAreRefusedByName(t *testing.T) {
	parent := newTeam(t, 3)
	c, ctx := parent.comms[1], t.Context()
	cancelled, cancel := context.WithCancel(ctx)
	cancel()
	foreign := collectives.Mapped
	if onGPU(t) {
		foreign = collectives.CPU
	}
	var noComm *collectives.Comm
	var noContext context.Context
	for want, err := range map[string]error{
		"ranks has 4 entries":                              errorOf(c.Split(ctx, []int{0, 1, 2, 1})),
		"ranks[1] is 3: want 0 to 2":                       errorOf(c.Split(ctx, []int{1, 3})),
		"ranks[0] is -1":                                   errorOf(c.Split(ctx, []int{-1, 1})),
		"ranks lists rank 1 twice":                         errorOf(c.Split(ctx, []int{1, 1})),
		"ranks is [0 2]: want this rank, 1":                errorOf(c.Split(ctx, []int{0, 2})),
		"option 0 is nil":                                  errorOf(c.Split(ctx, []int{1}, nil)),
		"WithMaxCTAs(0)":                                   errorOf(c.Split(ctx, []int{1}, collectives.WithMaxCTAs(0))),
		"the group size is 2":                              errorOf(c.Split(ctx, []int{0, 1, 2}, collectives.WithGroupSize(2))),
		"WithTransport(" + foreign.String() + "): a child": errorOf(c.Split(ctx, []int{1}, collectives.WithTransport(foreign))),
		"context canceled":                                 errorOf(c.Split(cancelled, []int{1})),
		"ctx is nil":                                       errorOf(c.Split(noContext, []int{1})),
		"communicator is nil":                              errorOf(noComm.Split(ctx, nil)),
	} {
		assert.ErrorContains(t, err, "Split: "+want)
	}
	// This would fail if a refused call had taken a turn.
	newSums(parent.split([][]int{{0, 1, 2}})[0], true, 100).run()
	require.NoError(t, c.Close())
	require.ErrorIs(t, errorOf(c.Split(ctx, nil)), collectives.ErrClosed)
}

func TestUnclaimedChildrenCloseWithTheirRank(t *testing.T) {
	inUse := newMemoryGauge(t)
	abandon := func() {
		parent := made(collectives.NewLocal(t.Context(), slices.Repeat([]*cftdev.Device{testdev.Shared(t)}, 3)))(t)
		require.NoError(t, parent[2].Close()) // One leaves before the child is made, and one after.
		child := made(parent[0].Split(t.Context(), []int{0, 1, 2}))(t)
		closeAll(t, append(parent, child))
	}
	abandon() // fills the pools
	before := inUse()
	for range 4 {
		abandon()
	}
	require.LessOrEqual(t, inUse()-before, int64(4<<20))
}

func TestSplitKeepsTheModeOnPretendGPUs(t *testing.T) {
	if !fakecuda.Active() {
		fakecuda.Rerun(t, "^"+t.Name()+"$", slices.Concat(fakecuda.Environment(t), fakecuda.Blackwell())...)
		return
	}
	var devices []*cftdev.Device
	for ordinal := range 3 {
		devices = append(devices, made(cftdev.Open(fmt.Sprint("cuda:", ordinal)))(t))
		t.Cleanup(func() { require.NoError(t, devices[ordinal].Close()) })
	}
	for _, transport := range []collectives.Transport{collectives.Fabric, collectives.Mapped} {
		parent := made(collectives.NewLocal(t.Context(), devices, collectives.WithTransport(transport)))(t)
		want := parent[0].TransportInfo()
		require.True(t, want.HardwareMulticast)

		t.Setenv("FAKE_CUDA_KERNEL", transport.String()+" crashes") // A probe would now end the process.
		pair, lone := made(parent[0].Split(t.Context(), []int{2, 0}))(t), made(parent[1].Split(t.Context(), []int{1}))(t)
		require.Equal(t, want, pair.TransportInfo())
		require.Same(t, devices[0], pair.Device())

		got := lone.TransportInfo()
		require.Len(t, got.Skipped, 1)
		require.Contains(t, got.Skipped[0], "multicast needs at least 2 ranks")
		want.HardwareMulticast, want.WideSums, want.Skipped = false, false, got.Skipped
		require.Equal(t, want, got)
		require.NoError(t, errors.Join(pair.Close(), lone.Close()))
		closeAll(t, parent)
	}
}
