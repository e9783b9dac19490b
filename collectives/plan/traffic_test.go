package plan_test

import (
	"math/bits"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives/plan"
)

func measure(t *testing.T, p *plan.Plan) *plan.Traffic {
	t.Helper()
	traffic, err := plan.Measure(p)
	require.NoError(t, err)
	return traffic
}

func busiest(loads []plan.Load) (most plan.Bound) {
	for _, l := range loads {
		most = plan.Bound{Sent: max(most.Sent, float64(l.Sent)), Received: max(most.Received, float64(l.Received))}
	}
	return most
}

func TestTrafficOfEightRanks(t *testing.T) {
	type request = plan.Request
	for _, c := range []struct {
		r request
		// These are the busiest rank's, in eighths of the message.
		sent, received, boundSent, boundReceived float64
		exchanges, counters                      int
	}{
		{request{Collective: plan.AllReduce, Algorithm: plan.OneShot}, 56, 56, 14, 14, 1, 7},
		{request{Collective: plan.AllReduce, Algorithm: plan.TwoShot}, 14, 14, 14, 14, 2, 7},
		{request{Collective: plan.AllReduce, Algorithm: plan.TwoShot, Direct: true}, 14, 14, 14, 14, 2, 7},
		{request{Collective: plan.AllReduce, Algorithm: plan.Ring}, 14, 14, 14, 14, 14, 1},
		{request{Collective: plan.AllReduce, Algorithm: plan.Ring, Depth: 2}, 14, 14, 14, 14, 14, 1},
		{request{Collective: plan.AllReduce, Algorithm: plan.Tree}, 16, 16, 14, 14, 6, 4},
		{request{Collective: plan.AllReduce, Algorithm: plan.Multimem, Reduction: plan.ByPullRed}, 9, 9, 8, 8, 2, 8},
		{request{Collective: plan.AllReduce, Algorithm: plan.Multimem, Reduction: plan.ByRed}, 8, 64, 8, 14, 1, 8},
		{request{Collective: plan.AllGather, Algorithm: plan.Tree}, 7, 7, 7, 7, 3, 3},
		{request{Collective: plan.AllGather, Algorithm: plan.Multimem}, 1, 8, 1, 7, 1, 8},
		{request{Collective: plan.ReduceScatter, Algorithm: plan.Multimem, Reduction: plan.ByPullRed}, 8, 1, 7, 1, 1, 0},
		{request{Collective: plan.Broadcast, Algorithm: plan.OneShot}, 56, 8, 8, 8, 1, 1},
		{request{Collective: plan.Reduce, Algorithm: plan.Ring}, 8, 8, 8, 8, 7, 1},
		{request{Collective: plan.AllToAll, Algorithm: plan.OneShot}, 7, 7, 7, 7, 1, 7},
		{request{Collective: plan.Barrier, Algorithm: plan.OneShot}, 0, 0, 0, 0, 0, 0},
	} {
		c.r.Ranks = 8
		p := newPlan(t, c.r)
		traffic, scale := measure(t, p), float64(p.Slices)/8
		assert.Equal(t, plan.Bound{Sent: c.sent * scale, Received: c.received * scale}, busiest(traffic.Ranks), nameOf(c.r))
		assert.Equal(t, plan.Bound{Sent: c.boundSent * scale, Received: c.boundReceived * scale}, traffic.RankBound, nameOf(c.r))
		assert.Equal(t, c.exchanges, traffic.Exchanges, nameOf(c.r))
		assert.Equal(t, c.counters, p.Counters(), nameOf(c.r))
	}
}

func TestHierarchiesSendTheLeastBetweenGroups(t *testing.T) {
	r := plan.Request{Collective: plan.AllReduce, Algorithm: plan.Hierarchical, Ranks: 12, Machine: plan.Machine{GroupSize: 4}}
	traffic := measure(t, newPlan(t, r))
	assert.Equal(t, slices.Repeat([]plan.Load{{Sent: 16, Received: 16}}, 3), traffic.Groups)
	assert.InDelta(t, 16, traffic.GroupBound.Sent, 1e-9)

	r.Algorithm = plan.TwoShot
	assert.Equal(t, plan.Load{Sent: 64, Received: 64}, measure(t, newPlan(t, r)).Groups[0])
}

func TestNoPlanBeatsItsBounds(t *testing.T) {
	for ranks := 1; ranks <= 8; ranks++ {
		for _, r := range allForms(ranks) {
			if r.Machine.GroupSize == 0 && ranks%2 == 0 {
				r.Machine.GroupSize = 2
			}
			traffic := measure(t, newPlan(t, r))
			rank, group := busiest(traffic.Ranks), busiest(traffic.Groups)
			slack := min(rank.Sent-traffic.RankBound.Sent, rank.Received-traffic.RankBound.Received,
				group.Sent-traffic.GroupBound.Sent, group.Received-traffic.GroupBound.Received)
			require.Greater(t, slack, -1e-9, nameOf(r))
		}
	}
}

// These are the formulas of the manual's page on algorithms.
func TestExchangesAndBytesFollowTheirFormulas(t *testing.T) {
	for n := 4; n <= 40; n += 2 {
		const g = 2
		others, floorLog, ceilLog := float64(n-1)/float64(n), bits.Len(uint(n))-1, bits.Len(uint(n-1))
		for _, c := range []struct {
			a         plan.Algorithm
			c         plan.Collective
			exchanges int
			messages  float64
		}{
			{plan.OneShot, plan.AllReduce, 1, float64(n - 1)},
			{plan.OneShot, plan.Reduce, 1, float64(n - 1)},
			{plan.OneShot, plan.AllGather, 1, others},
			{plan.TwoShot, plan.AllReduce, 2, 2 * others},
			{plan.Ring, plan.AllReduce, 2 * (n - 1), 2 * others},
			{plan.Ring, plan.ReduceScatter, n - 1, others},
			{plan.Ring, plan.Broadcast, n - 1, 1},
			{plan.Tree, plan.AllReduce, 2 * floorLog, 2},
			{plan.Tree, plan.AllGather, ceilLog, others},
			{plan.Tree, plan.ReduceScatter, ceilLog, others},
			{plan.Tree, plan.Broadcast, ceilLog, 1},
			{plan.Tree, plan.Reduce, ceilLog, 1},
			{plan.Multimem, plan.Broadcast, 1, 1},
			{plan.Hierarchical, plan.AllReduce, 2 * g, 2 * others},
			{plan.Hierarchical, plan.AllGather, g, others},
			{plan.Hierarchical, plan.ReduceScatter, g, others},
		} {
			p := newPlan(t, plan.Request{Collective: c.c, Algorithm: c.a, Ranks: n, Machine: plan.Machine{GroupSize: n / g}})
			traffic := measure(t, p)
			most := busiest(traffic.Ranks)
			assert.Equal(t, c.exchanges, traffic.Exchanges, nameOf(p.Request))
			assert.InDelta(t, c.messages, max(most.Sent, most.Received)/float64(p.Slices), 1e-9, nameOf(p.Request))
		}
	}
}
