package multinode

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/internal/device"
)

func TestEqualDomainsTalkOnlyAlongRails(t *testing.T) {
	domains := [][]int{{0, 3}, {1, 4}, {2, 5}}
	for rank := range 6 {
		l, rail := newLayout(domains, rank), [][]int{{0, 1, 2}, {3, 4, 5}}[rank/3]
		require.Equal(t, rail, l.holders(rank))
		require.Equal(t, rail, l.held())
	}
}

func TestAnIntegerMeanOfTooManyRanksIsRefused(t *testing.T) {
	r := Rank{ranks: maxIntegerMeanRanks + 1}
	require.ErrorContains(t, r.Check(&engine.Descriptor{Op: engine.Avg, DType: device.Int32}), "there are 129")
	require.NoError(t, r.Check(&engine.Descriptor{Op: engine.Avg, DType: device.Float32}))
}
