package plan_test

import (
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/testutil/property"
)

func linksOf(ranks int, quality func(a, b int) float64) [][]float64 {
	links := make([][]float64, ranks)
	for a := range ranks {
		for b := range ranks {
			links[a] = append(links[a], quality(a, b))
		}
	}
	return links
}

// ringLinks plans a ring, proves it, and returns the qualities of the links that it uses, rising.
func ringLinks(t require.TestingT, links [][]float64) (used []float64) {
	p := newPlan(t, plan.Request{Collective: plan.ReduceScatter, Algorithm: plan.Ring, Ranks: len(links), Machine: plan.Machine{Links: links}})
	require.NoError(t, plan.Verify(p))
	for rank, schedule := range p.Schedules {
		next := schedule.Steps[0].Moves[0].Destinations[0].Rank
		used = append(used, min(links[rank][next], links[next][rank]))
	}
	slices.Sort(used)
	return used
}

func TestRingsAvoidWeakLinks(t *testing.T) {
	const dead, socket, pcie, nvlink = 0, 10, 25, 300
	either := func(is bool, yes, no float64) float64 {
		if is {
			return yes
		}
		return no
	}
	for name, c := range map[string]struct {
		quality func(a, b int) float64
		want    []float64
	}{
		"bridged pairs": {
			func(a, b int) float64 { return either(a%4 == b%4, nvlink, pcie) },
			[]float64{pcie, pcie, pcie, pcie, nvlink, nvlink, nvlink, nvlink},
		},
		"two sockets": {
			func(a, b int) float64 { return either((a%4 < 2) == (b%4 < 2), pcie, socket) },
			[]float64{socket, socket, pcie, pcie, pcie, pcie, pcie, pcie},
		},
		"bridged pairs on two sockets": {
			func(a, b int) float64 { return either(a%4 == b%4, nvlink, either(a%2 == b%2, pcie, socket)) },
			[]float64{socket, socket, pcie, pcie, nvlink, nvlink, nvlink, nvlink},
		},
		"a link that is dead one way": {
			func(a, b int) float64 { return either(a == 3 && b == 2, dead, nvlink) },
			slices.Repeat([]float64{nvlink}, 6),
		},
		"a dead link where the ring closes": {
			func(a, b int) float64 { return either(a*b == 0 && a+b == 4, dead, nvlink) },
			slices.Repeat([]float64{nvlink}, 5),
		},
		"ranks dealt in turn to two devices": {
			func(a, b int) float64 { return either(a%2 == b%2, 3000, nvlink) },
			[]float64{nvlink, nvlink, 3000, 3000, 3000, 3000, 3000},
		},
		"a cube": {
			func(a, b int) float64 { return either(bits.OnesCount(uint(a^b)) == 1, nvlink, pcie) },
			slices.Repeat([]float64{nvlink}, 16),
		},
		"a torus": {
			func(a, b int) float64 {
				x, y := (a/9-b/9+8)%8, (a%9-b%9+9)%9
				return either(x == 0 && (y == 1 || y == 8) || y == 0 && (x == 1 || x == 7), nvlink, pcie)
			},
			slices.Repeat([]float64{nvlink}, 72),
		},
	} {
		assert.Equal(t, c.want, ringLinks(t, linksOf(len(c.want), c.quality)), name)
	}
}

func TestRingsFindAHiddenRingOfStrongLinks(t *testing.T) {
	property.Check(t, 1000, func(t *rapid.T) {
		ranks := rapid.IntRange(4, 12).Draw(t, "ranks")
		links, anyRank := linksOf(ranks, func(_, _ int) float64 { return 1 }), rapid.IntRange(0, ranks-1)
		join := func(a, b int) { links[a][b], links[b][a] = 2, 2 }
		order := rapid.Permutation([]int{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}[:ranks]).Draw(t, "ring")
		for i, a := range order {
			join(a, order[(i+1)%ranks])
			join(anyRank.Draw(t, "decoy from"), anyRank.Draw(t, "decoy to"))
		}
		require.Equal(t, 2.0, ringLinks(t, links)[0], "%v", links)
	})
}

func TestEqualLinksKeepRankOrder(t *testing.T) {
	r := plan.Request{Collective: plan.AllReduce, Algorithm: plan.Ring, Ranks: 7}
	plain := newPlan(t, r)
	r.Machine.Links = linksOf(r.Ranks, func(_, _ int) float64 { return 5 })
	require.Equal(t, plain.Schedules, newPlan(t, r).Schedules)
}

func TestEveryRingAndTreeIsProvedOnUnequalLinks(t *testing.T) {
	random := rand.New(rand.NewPCG(11, 12))
	links := linksOf(8, func(_, _ int) float64 { return random.Float64() })
	for _, r := range allForms(len(links)) {
		follows := func(a plan.Algorithm) bool { return a == plan.Ring || a == plan.Tree }
		if r.Machine.Links = links; follows(r.Algorithm) || follows(r.Inner) || follows(r.Outer) {
			assertProved(t, r)
		}
	}
}
