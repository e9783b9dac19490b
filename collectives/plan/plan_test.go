package plan_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives/plan"
)

// The kernels that are specialised for these plans compute this numbering instead of reading it.
func TestShotsNumberTheirSlotsBySenderAndReduceInRankOrder(t *testing.T) {
	const ranks = 5
	for _, a := range []plan.Algorithm{plan.OneShot, plan.TwoShot} {
		p := newPlan(t, plan.Request{Collective: plan.AllReduce, Algorithm: a, Ranks: ranks})
		for rank, schedule := range p.Schedules {
			var want []plan.Place
			for slot := range ranks - 1 {
				want = append(want, mailbox(rank, slot))
			}
			want = append(want[:rank:rank], append([]plan.Place{input(rank, rank%p.Slices)}, want[rank:]...)...)
			assert.Equal(t, want, schedule.Steps[1].Moves[0].Sources, "%v, rank %d", a, rank)
		}
	}
}

func TestDepthBoundsARingsSlots(t *testing.T) {
	for depth := 2; depth <= 4; depth++ {
		p := newPlan(t, plan.Request{Collective: plan.AllReduce, Algorithm: plan.Ring, Ranks: 8, Depth: depth})
		assert.Equal(t, depth, p.Slots*p.Sets)
	}
}

func TestBadRequests(t *testing.T) {
	for want, change := range map[string]func(*plan.Request){
		"unknown collective Collective(0)": func(r *plan.Request) { r.Collective = 0 },
		"unknown algorithm Algorithm(200)": func(r *plan.Request) { r.Algorithm = 200 },
		"0 ranks: want 1 to 1024":          func(r *plan.Request) { r.Ranks = 0 },
		"1025 ranks: want 1 to 1024":       func(r *plan.Request) { r.Ranks = plan.MaxRanks + 1 },
		"root is 4: want 0 to 3":           func(r *plan.Request) { r.Root = 4 },
		"depth is 1":                       func(r *plan.Request) { r.Depth = 1 },
		"there is no tree AllToAll":        func(r *plan.Request) { r.Collective = plan.AllToAll },
		"tree AllReduce has no direct":     func(r *plan.Request) { r.Direct = true },
		"cannot reduce by pullRed":         func(r *plan.Request) { r.Reduction = plan.ByPullRed },
		"does not divide the 4 ranks":      func(r *plan.Request) { r.Machine.GroupSize = 3 },
		"and no group size":                func(r *plan.Request) { r.Machine.GroupMulticast = true },
		"the links have 1 rows":            func(r *plan.Request) { r.Machine.Links = [][]float64{{1}} },
		"has quality NaN":                  func(r *plan.Request) { r.Machine.Links = linksOf(4, func(_, _ int) float64 { return math.NaN() }) },
		"hierarchical needs groups":        func(r *plan.Request) { r.Algorithm = plan.Hierarchical },
		"the inner algorithm is":           func(r *plan.Request) { r.Inner = plan.Hierarchical },
		"the outer algorithm is multimem":  func(r *plan.Request) { r.Outer = plan.Multimem },
		"multicast reaches only one group": func(r *plan.Request) {
			r.Algorithm, r.Machine = plan.Multimem, plan.Machine{GroupSize: 2, GroupMulticast: true}
		},
	} {
		r := plan.Request{Collective: plan.AllReduce, Algorithm: plan.Tree, Ranks: 4}
		change(&r)
		p, err := plan.New(r)
		require.ErrorContains(t, err, want)
		require.Nil(t, p)
	}
}
