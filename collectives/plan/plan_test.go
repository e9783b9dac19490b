package plan_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives/plan"
)

func requests(ranks int) (all []plan.Request) {
	for _, collective := range []plan.Collective{plan.AllReduce, plan.AllGather, plan.ReduceScatter} {
		for _, algorithm := range []plan.Algorithm{plan.OneShot, plan.TwoShot, plan.Ring} {
			r := plan.Request{Collective: collective, Algorithm: algorithm, Ranks: ranks}
			all = append(all, r)
			if r.Direct = plan.CanBeDirect(collective, algorithm); r.Direct {
				all = append(all, r)
			}
		}
	}
	return all
}

func newPlan(t *testing.T, r plan.Request) *plan.Plan {
	t.Helper()
	p, err := plan.New(r)
	require.NoError(t, err)
	require.Equal(t, r, p.Request)
	return p
}

// shape lists each step's counts of waits, signals, moves, sources and destinations.
func shape(schedule plan.Schedule) (counts [][5]int) {
	for _, step := range schedule.Steps {
		var first plan.Move
		if len(step.Moves) > 0 {
			first = step.Moves[0]
		}
		counts = append(counts, [5]int{len(step.Waits), len(step.Signals), len(step.Moves), len(first.Sources), len(first.Destinations)})
	}
	return counts
}

func requireSound(t *testing.T, r plan.Request) {
	t.Helper()
	p := newPlan(t, r)
	for _, inPlace := range []bool{false, true} {
		outputs, err := simulate(p, inPlace)
		require.NoError(t, err, "%+v, in place %t", r, inPlace)
		for at, v := range outputs {
			if r.Algorithm != plan.Ring && !slices.IsSorted(v.ranks) {
				require.Failf(t, "not reduced in rank order", "%+v: %+v holds %v", r, at, v.ranks)
			}
		}
	}
	// One launch geometry serves every rank.
	for rank, schedule := range p.Schedules {
		require.Equal(t, shape(p.Schedules[0]), shape(schedule), "%+v: rank %d", r, rank)
		require.Len(t, schedule.Slots, len(p.Schedules[0].Slots), "%+v: rank %d", r, rank)
		require.Equal(t, r.Direct || r.Ranks == 1, len(schedule.Slots) == 0, "%+v: rank %d", r, rank)
	}
}

func TestEveryPlanIsSound(t *testing.T) {
	teams := []int{72}
	for ranks := range 20 {
		teams = append(teams, ranks+1)
	}
	for _, ranks := range teams {
		t.Run(fmt.Sprintf("%d ranks", ranks), func(t *testing.T) {
			for _, r := range requests(ranks) {
				requireSound(t, r)
			}
		})
	}
}

func TestARingSignalsOnlyTheNextRank(t *testing.T) {
	const ranks = 5
	p := newPlan(t, plan.Request{Collective: plan.AllReduce, Algorithm: plan.Ring, Ranks: ranks})
	for rank, schedule := range p.Schedules {
		require.Len(t, schedule.Steps, 2*ranks-1)
		for _, step := range schedule.Steps {
			for _, signal := range step.Signals {
				require.Equal(t, (rank+1)%ranks, signal.Peer)
			}
		}
	}
}

func TestTheSimulationFindsBrokenPlans(t *testing.T) {
	for _, c := range []struct {
		want   string
		direct bool
		damage func(steps []plan.Step)
	}{
		{"may be read before it is written", false, func(s []plan.Step) { s[1].Waits = s[1].Waits[1:] }},
		{"deadlock", false, func(s []plan.Step) { s[0].Signals = s[0].Signals[1:] }},
		{"nobody waits", true, func(s []plan.Step) { s[1].Waits = nil }},
		{"is written twice", false, func(s []plan.Step) { s[2].Moves[1].Destinations = s[2].Moves[0].Destinations }},
		{"differ in shape", false, func(s []plan.Step) { s[0].Moves[1].Destinations = nil }},
		{"holds slice 1, not 0", true, func(s []plan.Step) { s[0].Moves[0].Sources[2].Index = 1 }},
		{"of ranks [0 1 1]", true, func(s []plan.Step) { s[0].Moves[0].Sources[2].Rank = 1 }},
		{"8 outputs are written", true, func(s []plan.Step) { s[0].Moves[0].Destinations = s[0].Moves[0].Destinations[:2] }},
		{"may end while a peer still uses", true, func(s []plan.Step) { s[0].Moves, s[1].Moves = nil, s[0].Moves }},
	} {
		p := newPlan(t, plan.Request{Collective: plan.AllReduce, Algorithm: plan.TwoShot, Ranks: 3, Direct: c.direct})
		c.damage(p.Schedules[0].Steps)
		_, err := simulate(p, false)
		require.ErrorContains(t, err, c.want)
	}
}

func TestBadRequests(t *testing.T) {
	for want, r := range map[string]plan.Request{
		"unknown collective Collective(0)":      {Algorithm: plan.Ring, Ranks: 2},
		"unknown collective Collective(200)":    {Collective: 200, Algorithm: plan.Ring, Ranks: 2},
		"unknown algorithm Algorithm(0)":        {Collective: plan.AllReduce, Ranks: 2},
		"unknown algorithm Algorithm(200)":      {Collective: plan.AllReduce, Algorithm: 200, Ranks: 2},
		"0 ranks: want 1 to 1024":               {Collective: plan.AllReduce, Algorithm: plan.Ring},
		"-1 ranks: want 1 to 1024":              {Collective: plan.AllReduce, Algorithm: plan.Ring, Ranks: -1},
		"1025 ranks: want 1 to 1024":            {Collective: plan.AllReduce, Algorithm: plan.Ring, Ranks: plan.MaxRanks + 1},
		"ring AllGather has no direct form":     {Collective: plan.AllGather, Algorithm: plan.Ring, Ranks: 2, Direct: true},
		"one-shot AllReduce has no direct form": {Collective: plan.AllReduce, Algorithm: plan.OneShot, Ranks: 2, Direct: true},
	} {
		p, err := plan.New(r)
		require.EqualError(t, err, "plan: "+want)
		require.Nil(t, p)
	}
}
