package collectives_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/cpurt"
)

func bulkSum() trial {
	return trial{
		collective: plan.AllReduce, dtype: cftdev.Float32, op: collectives.Sum, count: 1000,
		algorithm: collectives.TwoShot, protocol: collectives.Bulk,
	}
}

func TestModelViolationsReachEveryRank(t *testing.T) {
	needsCPU(t)
	s := scenario{team: checkedTeam{ranks: 3, ctas: 2}, trial: bulkSum()}
	steps, err := s.play(t, 0, cpurt.Step{})
	require.NoError(t, err)
	var acquire cpurt.Step
	for _, step := range steps {
		if step.Action == "acquire fabric to generic" {
			acquire = step
		}
	}
	b := s.team.open(t, collectives.WithSkipped(acquire))
	require.Error(t, b.attempt(s.trial))
	for rank, c := range b.comms {
		<-c.Done()
		require.NotNil(t, c.ModelCheck())
		require.ErrorIs(t, c.Err(), collectives.ErrViolation)
		var failure *collectives.Error
		var v *collectives.ViolationError
		require.ErrorAs(t, c.Err(), &failure)
		require.ErrorAs(t, c.Err(), &v)
		require.Equal(t, rank, failure.Rank)
		require.Equal(t, []int{v.At.Rank}, failure.Ranks)
		require.Equal(t, []string{"missing-acquire", "tiles.cuh", "port.cuh"}, []string{v.Rule, v.At.File, v.Other.File})
		require.NotEqual(t, v.At.Rank, v.Other.Rank)
		require.ErrorContains(t, c.Err(), "missing-acquire at "+v.At.String())
	}
}

func TestModelLeavesOtherFailuresAsTheyAre(t *testing.T) {
	needsCPU(t)
	callAlone := func(b *bench, tr trial) {
		st := b.stage(tr, 0, b.randomInputs(tr)[0])
		require.NoError(b.t, tr.enqueue(b.comms[0], b.streams[0], st.dst, st.src))
	}
	pair := checkedTeam{ranks: 2, ctas: 1}
	t.Run("timeout", func(t *testing.T) {
		b := pair.open(t, collectives.WithTimeout(50*time.Millisecond))
		callAlone(b, bulkSum())
		require.ErrorIs(t, b.comms[0].Wait(t.Context(), b.streams[0]), collectives.ErrTimeout)
	})
	t.Run("abort", func(t *testing.T) {
		b := pair.open(t)
		callAlone(b, bulkSum())
		time.Sleep(50 * time.Millisecond) // Lets the kernel begin to wait.
		b.comms[1].Abort(nil)
		require.ErrorIs(t, b.comms[0].Wait(t.Context(), b.streams[0]), collectives.ErrAborted)
	})
	t.Run("mismatch", func(t *testing.T) {
		b, other := pair.open(t), bulkSum()
		other.op = collectives.Max
		callAlone(b, bulkSum())
		st := b.stage(other, 1, b.randomInputs(other)[1])
		require.NoError(t, other.enqueue(b.comms[1], b.streams[1], st.dst, st.src))
		require.ErrorIs(t, b.comms[0].Wait(t.Context(), b.streams[0]), collectives.ErrMismatch)
	})
}
