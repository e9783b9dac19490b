package engine

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives/plan"
)

func TestRanksThatShareAGPUAreGroupedAndNeighbours(t *testing.T) {
	for devices, groupSize := range map[string]int{"aaaa": 0, "abcd": 0, "aabb": 2, "aaabbbccc": 3, "abab": 0, "aaab": 0, "aabbaa": 0} {
		require.Equal(t, groupSize, MachineOf(strings.Split(devices, "")).GroupSize, devices)
	}

	const devices = "abababab"
	p, err := plan.New(plan.Request{Collective: plan.AllGather, Algorithm: plan.Ring, Ranks: len(devices), Machine: MachineOf(strings.Split(devices, ""))})
	require.NoError(t, err)
	crossings := 0
	for rank, schedule := range p.Schedules {
		if next := schedule.Steps[0].Moves[0].Destinations[1].Rank; devices[next] != devices[rank] {
			crossings++
		}
	}
	require.Equal(t, 2, crossings)
}

// A plan that a kernel cannot hold fails the set-up, or if it is hierarchical its call.
func TestEveryPlanFitsAKernel(t *testing.T) {
	machines := []Machine{{Ranks: MaxRanks, Machine: plan.Machine{GroupSize: 8}}}
	for _, size := range []int{2, 8, 36} {
		for inner := plan.OneShot; inner <= plan.Multimem && !testing.Short(); inner++ {
			for outer := plan.OneShot; outer <= plan.Tree; outer++ {
				machines = append(machines, Machine{Ranks: MaxRanks, Machine: plan.Machine{GroupSize: size}, Inner: inner, Outer: outer})
			}
		}
	}
	for i, m := range machines {
		for _, f := range m.forms() {
			if f.root > 1 || i > 0 && (f.algorithm != plan.Hierarchical || f.collective != plan.AllReduce) {
				continue
			}
			p, err := plan.New(m.request(f))
			require.NoError(t, err)
			for _, v := range encodeAll(f, p, everyRank(m.Ranks)) {
				require.NoError(t, v.err, "%+v on %+v", v.variant, m)
			}
		}
	}
}
