package collectives_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
	"github.com/weft-gpu/weft/tuning"
)

func shortSearch() tuning.Options {
	return tuning.Options{Sizes: []int64{1 << 10}, Cases: []tuning.Case{
		{Collective: plan.Reduce, Elements: tuning.Sum32, Buffers: tuning.Plain},
		{Collective: plan.AllReduce, Elements: tuning.Sum32, Buffers: tuning.Symmetric},
	}}
}

// tuneJoined has rank 1 change its options, or cancel its context.
func tuneJoined(tm *team, change func(o *tuning.Options, cancel func())) ([]*tuning.Table, []error) {
	return atOnce(len(tm.comms), func(rank int) (*tuning.Table, error) {
		ctx, cancel := context.WithCancel(tm.t.Context())
		defer cancel()
		options := shortSearch()
		if rank == 1 {
			change(&options, cancel)
		}
		return collectives.Tune(ctx, tm.comms[rank:rank+1], options)
	})
}

func TestJoinedRanksGetTheSameTimingsAndTable(t *testing.T) {
	testdev.Parallel(t)
	tm := newJoinedTeam(t, 2)
	samples := make([][]tuning.Sample, 2)
	options := shortSearch()
	options.Sizes = []int64{160 << 10} // Only the root of so long a Reduce draws stretches to check.
	tables := allMade(atOnce(2, func(rank int) (*tuning.Table, error) {
		own := options
		own.Record = func(s tuning.Sample) { samples[rank] = append(samples[rank], s) }
		return collectives.Tune(t.Context(), tm.comms[rank:rank+1], own)
	}))(t)
	assert.Len(t, tables[0].Entries, 2)
	assert.Equal(t, tables[0], tables[1])
	assert.NotEmpty(t, samples[0])
	assert.Equal(t, samples[0], samples[1])

	_, problems := atOnce(2, func(rank int) ([]tuning.Comparison, error) {
		table := tables[rank].Clone()
		table.Entries = table.Entries[rank:]
		return collectives.VerifyTuning(t.Context(), tm.comms[rank:rank+1], table, options)
	})
	for _, err := range problems {
		assert.ErrorIs(t, err, collectives.ErrMismatch)
	}
}

func TestWhatStopsOneTuningProcessStopsAll(t *testing.T) {
	tm := newJoinedTeam(t, 2)
	for want, change := range map[string]func(*tuning.Options, func()){
		"rank 1: context canceled": func(_ *tuning.Options, cancel func()) { cancel() },
		"context canceled":         func(o *tuning.Options, cancel func()) { o.Progress = func(tuning.Case, int, int) { cancel() } },
		"rank 1 passed Sizes [64]": func(o *tuning.Options, _ func()) { o.Sizes = []int64{64} },
		"rank 1: option Prune":     func(o *tuning.Options, _ func()) { o.Prune = 0.5 },
	} {
		tables, problems := tuneJoined(tm, change)
		for rank, err := range problems {
			assert.ErrorContains(t, err, want)
			assert.Nil(t, tables[rank])
			require.NoError(t, tm.comms[rank].Err())
		}
	}
	for _, table := range allMade(tuneJoined(tm, func(o *tuning.Options, _ func()) { o.Budget = time.Nanosecond }))(t) {
		assert.Empty(t, table.Entries)
	}
}

func TestAResultThatIsWrongInOneProcessIsWrongInAll(t *testing.T) {
	tm := newJoinedTeam(t, 2)
	// Only the root has an output.
	trial := tuning.Trial{Case: shortSearch().Cases[0], Bytes: 1 << 10, Choice: tuning.Choice{CTAs: 1}}
	_, problems := atOnce(2, func(rank int) (bool, error) {
		return false, collectives.MeasureDamaged(t.Context(), tm.comms[rank:rank+1], trial, 3)
	})
	for _, err := range problems {
		assert.ErrorIs(t, err, tuning.ErrWrongResult)
		assert.ErrorContains(t, err, "rank 0")
	}
}
