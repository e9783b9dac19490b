package plan_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives/plan"
)

func newPlan(t require.TestingT, r plan.Request) *plan.Plan {
	p, err := plan.New(r)
	require.NoError(t, err)
	return p
}

func nameOf(r plan.Request) string {
	return fmt.Sprintf("%v %v of %d (root %d, direct %t, by %v, depth %d, groups of %d with multicast %t, inner %v, outer %v)",
		r.Algorithm, r.Collective, r.Ranks, r.Root, r.Direct, r.Reduction, r.Depth, r.Machine.GroupSize, r.Machine.GroupMulticast, r.Inner, r.Outer)
}

func divisors(n int) (all []int) {
	for d := 1; d <= n; d++ {
		if n%d == 0 {
			all = append(all, d)
		}
	}
	return all
}

// vary replaces each request with one for each choice.
func vary[T any](requests []plan.Request, choices []T, set func(*plan.Request, T)) (varied []plan.Request) {
	for _, r := range requests {
		for _, choice := range choices {
			set(&r, choice)
			varied = append(varied, r)
		}
	}
	return varied
}

// mainForms returns every algorithm's plain form of every collective.
func mainForms(ranks int) (forms []plan.Request) {
	for a := plan.OneShot; a <= plan.Hierarchical; a++ {
		for _, c := range plan.Collectives() {
			if r := (plan.Request{Collective: c, Algorithm: a, Ranks: ranks}); plan.Serves(a, c) {
				if sizes := divisors(ranks); a == plan.Hierarchical {
					r.Machine.GroupSize = sizes[len(sizes)/2]
				}
				forms = append(forms, r)
			}
		}
	}
	return forms
}

// allForms returns every request that New accepts, with a few roots and depths.
func allForms(ranks int) (forms []plan.Request) {
	for _, main := range mainForms(ranks) {
		rs := vary([]plan.Request{main}, []bool{false, true}, func(r *plan.Request, direct bool) { r.Direct = direct })
		rs = vary(rs, []plan.Reduction{plan.InRegisters, plan.ByRed, plan.ByPullRed}, func(r *plan.Request, by plan.Reduction) { r.Reduction = by })
		switch {
		case main.Collective.Rooted():
			rs = vary(rs, []int{0, ranks / 2, ranks - 1}[:min(ranks, 3)], func(r *plan.Request, root int) { r.Root = root })
		case main.Algorithm == plan.Ring:
			rs = vary(rs, []int{0, 2, 3, 4}, func(r *plan.Request, depth int) { r.Depth = depth })
		case main.Algorithm == plan.Hierarchical:
			levels := []plan.Algorithm{plan.OneShot, plan.TwoShot, plan.Ring, plan.Tree, plan.Multimem}
			rs = vary(rs, divisors(ranks), func(r *plan.Request, size int) { r.Machine.GroupSize = size })
			rs = vary(rs, []bool{false, true}, func(r *plan.Request, own bool) { r.Machine.GroupMulticast = own })
			rs = vary(rs, levels, func(r *plan.Request, a plan.Algorithm) { r.Inner = a })
			rs = vary(rs, levels[:4], func(r *plan.Request, a plan.Algorithm) { r.Outer = a })
		}
		for _, r := range rs {
			if r.Check() == nil {
				forms = append(forms, r)
			}
		}
	}
	return forms
}

func assertProved(t *testing.T, r plan.Request) {
	t.Helper()
	if err := plan.Verify(newPlan(t, r)); err != nil {
		assert.NoError(t, err, nameOf(r))
	}
}

func TestMainFormsAreProvedForEveryRankCount(t *testing.T) {
	t.Parallel()
	for ranks := 1; ranks <= 72; ranks++ {
		if testing.Short() && ranks > 17 && ranks != 72 {
			continue
		}
		for _, r := range mainForms(ranks) {
			assertProved(t, r)
		}
		for _, r := range []plan.Request{
			{Algorithm: plan.TwoShot, Direct: true},
			{Algorithm: plan.Ring, Depth: 3},
			{Algorithm: plan.Ring, Depth: 3, Direct: true},
			{Algorithm: plan.Ring, Direct: true, Reduction: plan.ByRed},
			{Algorithm: plan.Multimem, Reduction: plan.ByRed},
			{Algorithm: plan.Multimem, Reduction: plan.ByPullRed},
			{Algorithm: plan.Multimem, Reduction: plan.ByPullRed, Direct: true},
		} {
			r.Collective, r.Ranks = plan.AllReduce, ranks
			assertProved(t, r)
		}
	}
}

func TestEveryFormIsProvedForSmallTeams(t *testing.T) {
	t.Parallel()
	most := 16
	if testing.Short() {
		most = 6
	}
	for ranks := 1; ranks <= most; ranks++ {
		for _, r := range allForms(ranks) {
			assertProved(t, r)
		}
	}
}

func TestSampledFormsAreProvedForLargerTeams(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(1, 2))
	for ranks := 17; ranks <= 72; ranks++ {
		if testing.Short() && ranks%24 != 0 {
			continue
		}
		// Hierarchies have most of the forms, so they are drawn apart.
		var flat, layered []plan.Request
		for _, r := range allForms(ranks) {
			if r.Algorithm == plan.Hierarchical {
				layered = append(layered, r)
			} else {
				flat = append(flat, r)
			}
		}
		for range 8 {
			assertProved(t, flat[random.IntN(len(flat))])
			assertProved(t, layered[random.IntN(len(layered))])
		}
	}
}

func TestLargeHierarchiesAreProved(t *testing.T) {
	t.Parallel()
	racks := plan.Machine{GroupSize: 72, GroupMulticast: true}
	forms := []plan.Request{
		{Collective: plan.AllReduce, Ranks: 144, Machine: plan.Machine{GroupSize: 8}},
		{Collective: plan.AllReduce, Ranks: 144, Machine: racks, Reduction: plan.ByPullRed, Outer: plan.OneShot},
		{Collective: plan.AllGather, Ranks: 144, Machine: racks, Outer: plan.Tree},
		{Collective: plan.ReduceScatter, Ranks: 144, Machine: racks, Inner: plan.Ring, Outer: plan.TwoShot},
		{Collective: plan.AllReduce, Ranks: 576, Machine: racks, Reduction: plan.ByPullRed},
		{Collective: plan.AllReduce, Ranks: 576, Machine: plan.Machine{GroupSize: 8}, Outer: plan.Tree},
		{Collective: plan.AllReduce, Ranks: 576, Machine: plan.Machine{GroupSize: 8}, Outer: plan.OneShot},
		{Collective: plan.AllGather, Ranks: 576, Machine: racks},
		{Collective: plan.ReduceScatter, Ranks: 576, Machine: plan.Machine{GroupSize: 8}, Outer: plan.Tree},
	}
	if testing.Short() {
		forms = forms[:2]
	}
	for _, r := range forms {
		r.Algorithm = plan.Hierarchical
		assertProved(t, r)
	}
}
