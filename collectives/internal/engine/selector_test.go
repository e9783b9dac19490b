package engine

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/tuning"
	"github.com/weft-gpu/weft/tuning/costmodel"
)

func sharedEstimator(b testing.TB) *Estimator {
	b.Helper()
	m := Machine{Ranks: 8, Multicasts: true}
	m.Assume(costmodel.ProfileFor(90, 1))
	e, err := NewEstimator(m, 16, true, plan.DataCollectives()...)
	require.NoError(b, err)
	return e
}

func TestALowerCapGetsTheModelsChoiceForItWhateverCameBefore(t *testing.T) {
	e := sharedEstimator(t)
	m, changed := e.WithSelector(16), 0
	for range 2 {
		for _, c := range tuning.Cases() {
			for bytes := int64(1 << 10); bytes <= largestModelled; bytes *= 4 {
				for _, deterministic := range []bool{false, true} {
					d := Typical(c, bytes, m.Ranks, 8)
					best := e.best(d)
					d.Deterministic = deterministic
					want := d
					if want.take(&m, &best) {
						changed++
					}
					want.applyRule(&m)
					require.Equal(t, want.Public(), m.Untuned(d), "%v, %d bytes", c, bytes)
					require.Equal(t, want.Public(), m.Untuned(d), "%v, %d bytes, again", c, bytes)
				}
			}
		}
	}
	require.NotZero(t, changed)
}

func BenchmarkWorkingOutTheModel(b *testing.B) {
	e := sharedEstimator(b)
	for b.Loop() {
		e.WithSelector(16)
	}
}

func BenchmarkChoosing(b *testing.B) {
	m := sharedEstimator(b).WithSelector(16)
	for name, channels := range map[string]int{"lookup": 16, "lower cap": 8} {
		b.Run(name, func(b *testing.B) {
			call := Typical(tuning.Cases()[0], 1<<20, m.Ranks, channels)
			for b.Loop() {
				d := call
				d.fillIn(&m, true)
			}
		})
	}
}
