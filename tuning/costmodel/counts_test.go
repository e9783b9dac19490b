package costmodel_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/tuning"
	"github.com/weft-gpu/weft/tuning/costmodel"
)

// predictGather predicts a direct AllGather in which the links' rates play no part.
func predictGather(t *testing.T, ranks int, change func(*costmodel.Launch)) float64 {
	t.Helper()
	profile, err := costmodel.ProfileNamed("nvl72")
	require.NoError(t, err)
	profile.LinkRate = 0
	p, err := plan.New(plan.Request{Collective: plan.AllGather, Algorithm: plan.OneShot, Ranks: ranks, Direct: true})
	require.NoError(t, err)
	work, err := costmodel.WorkOf(p, false)
	require.NoError(t, err)
	l := costmodel.Launch{Protocol: tuning.Bulk, Sharing: 1, CTAs: 1, Warps: 1, Rounds: 1, Sets: 1, SliceBytes: 16, PieceBytes: 16, SlotBytes: 16}
	change(&l)
	return profile.Predict(&work, &l)
}

func TestEachPeerCostsAHeaderATransferAndASignal(t *testing.T) {
	same := func(*costmodel.Launch) {}
	assert.InDelta(t, 64*3*0.01, predictGather(t, 72, same)-predictGather(t, 8, same), 1e-3)
}

func TestSubmitsInARowCostARoundTripEach(t *testing.T) {
	blocks := func(n int64) func(*costmodel.Launch) {
		return func(l *costmodel.Launch) {
			l.Submits, l.SliceBytes, l.PieceBytes, l.SlotBytes = true, n<<12, n<<12, n<<12
		}
	}
	assert.InDelta(t, 10*(1.2+7*0.01), predictGather(t, 8, blocks(20))-predictGather(t, 8, blocks(10)), 1e-3)
}

func TestCountedWritesSaveARoundTripOnlyWhereTheHardwareCounts(t *testing.T) {
	bulk := predictGather(t, 8, func(l *costmodel.Launch) { l.Counts = true })
	assert.InDelta(t, bulk, predictGather(t, 8, func(l *costmodel.Launch) { l.Protocol = tuning.Counted }), 1e-9)
	assert.InDelta(t, bulk-1.2-7*0.01, predictGather(t, 8, func(l *costmodel.Launch) { l.Protocol, l.Counts = tuning.Counted, true }), 1e-3)
}
