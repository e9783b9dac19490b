package engine

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/tuning/costmodel"
)

func TestAProcessEncodesOnlyItsOwnRankAndAsAllWould(t *testing.T) {
	const own = 3
	m := &Machine{Ranks: 6, Machine: plan.Machine{GroupSize: 2}}
	whole, err := newLibrary(m, everyRank(m.Ranks))
	require.NoError(t, err)
	part, err := newLibrary(m, []int{own})
	require.NoError(t, err)
	require.Equal(t, whole.words[own], part.words[own])
	require.Len(t, part.programs, len(whole.programs))
	for v, p := range part.programs {
		require.Equal(t, whole.programs[v].shape, p.shape)
		require.Equal(t, whole.programs[v].spans[own], p.spans[own])
		require.Equal(t, v.algorithm == plan.Hierarchical, p.spans[0].words > 0, "%+v", v)
	}
}

// BenchmarkPlanning is the planning that one process of a Join does.
func BenchmarkPlanning(b *testing.B) {
	for _, ranks := range []int{32, MaxRanks} {
		b.Run(fmt.Sprint(ranks, " ranks"), func(b *testing.B) {
			m := Machine{Ranks: ranks, Counts: true, Multicasts: true}
			m.Assume(costmodel.ProfileFor(90, ranks))
			for b.Loop() {
				_, err := planFor(m, newLayout(ranks, &Config{Channels: 64}, true), 64, []int{1})
				require.NoError(b, err)
			}
		})
	}
}
