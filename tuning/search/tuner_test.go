package search_test

import (
	"context"
	"errors"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/testutil/property"
	"github.com/weft-gpu/weft/tuning"
	"github.com/weft-gpu/weft/tuning/search"
)

var (
	fingerprint = tuning.Fingerprint{Device: "Some GPU", Transport: "mapped", Layout: "0,0", MaxCTAs: 16, Kernels: "abc.1"}
	allReduce   = tuning.Case{Collective: plan.AllReduce, Elements: tuning.Sum32, Buffers: tuning.Plain}
	oneShot     = tuning.Choice{Algorithm: plan.OneShot, Protocol: tuning.Packet, CTAs: 16}
	twoShot     = tuning.Choice{Algorithm: plan.TwoShot, Protocol: tuning.Bulk, CTAs: 16}
	tiled       = tuning.Choice{Algorithm: plan.TwoShot, Protocol: tuning.Bulk, CTAs: 8, TileBytes: 16 << 10}
	ring        = tuning.Choice{Algorithm: plan.Ring, Protocol: tuning.Counted, CTAs: 16}
)

// curve is a choice's true time at each size.
type curve struct {
	choice tuning.Choice
	time   func(bytes float64) float64
}

func line(latency, bytesPerMicrosecond float64) func(float64) float64 {
	return func(bytes float64) float64 { return latency + bytes/bytesPerMicrosecond }
}

// simulation is a subject with known times. Its first curve is the untuned choice.
type simulation struct {
	curves []curve
	// noise multiplies each timing, if set.
	noise   func() float64
	predict bool
	timings map[tuning.Choice]int
}

func (s *simulation) time(c tuning.Choice, bytes int64) float64 {
	for _, curve := range s.curves {
		if curve.choice == c {
			return curve.time(float64(bytes))
		}
	}
	return math.NaN()
}

func (s *simulation) subject() search.Subject {
	s.timings = map[tuning.Choice]int{}
	return search.Subject{
		Fingerprint: fingerprint,
		Untuned:     func(tuning.Case, int64) tuning.Choice { return s.curves[0].choice },
		Candidates: func(_ tuning.Case, bytes int64) (all []tuning.Candidate) {
			for _, c := range s.curves {
				if all = append(all, tuning.Candidate{Choice: c.choice}); s.predict {
					all[len(all)-1].Predicted = c.time(float64(bytes))
				}
			}
			return all
		},
		Measure: func(_ context.Context, t tuning.Trial) (float64, error) {
			if s.timings[t.Choice]++; s.noise != nil {
				return s.time(t.Choice, t.Bytes) * s.noise(), nil
			}
			return s.time(t.Choice, t.Bytes), nil
		},
	}
}

var oneCase = tuning.Options{Cases: []tuning.Case{allReduce}}

func (s *simulation) ranges(t rapid.TB, o tuning.Options) []tuning.Range {
	t.Helper()
	table, err := search.Run(context.Background(), s.subject(), o)
	require.NoError(t, err)
	require.NoError(t, table.Check())
	return table.Entries[0].Ranges
}

func TestPicksAreWithinFivePercentAtEverySize(t *testing.T) {
	fewer, smallTiles := twoShot, twoShot
	fewer.CTAs, smallTiles.TileBytes = tiled.CTAs, tiled.TileBytes
	property.Check(t, 30, func(t *rapid.T) {
		scale := rapid.Float64Range(1, 4).Draw(t, "scale")
		// The best at large sizes differs from its plan's defaults in both CTAs and tile.
		s := &simulation{noise: func() float64 { return rapid.Float64Range(1, 1.005).Draw(t, "noise") }, curves: []curve{
			{oneShot, line(3, 2e4*scale)}, {twoShot, line(9, 1e5*scale)}, {fewer, line(9, 0.9e5*scale)},
			{smallTiles, line(14, 1.15e5*scale)}, {tiled, line(15, 1.3e5*scale)}, {ring, line(40, 1.5e5*scale)},
		}}
		ranges := s.ranges(t, oneCase)
		for size := float64(1 << 10); size < 256<<20; size *= 1.01 {
			best, bestSteady := math.Inf(1), math.Inf(1)
			for _, c := range s.curves {
				if best = min(best, c.time(size)); c.choice.RoundsOnce() {
					bestSteady = min(bestSteady, c.time(size))
				}
			}
			r := tuning.RangeOf(ranges, int64(size))
			require.Less(t, s.time(r.Choice, int64(size)), 1.05*best, "%.0f bytes, %v", size, r.Choice)
			if !r.Choice.RoundsOnce() {
				require.Less(t, s.time(r.Fallback, int64(size)), 1.05*bestSteady, "%.0f bytes, %v", size, r.Fallback)
			}
		}
		require.Equal(t, ring, ranges[len(ranges)-1].Choice)
	})
}

func TestNoiseDoesNotFlipAChoice(t *testing.T) {
	property.Check(t, 30, func(t *rapid.T) {
		timings := 0
		s := &simulation{curves: []curve{{twoShot, line(9, 1e5)}, {oneShot, line(9, 1e5)}, {ring, line(9, 1e5)}}}
		s.noise = func() float64 {
			if timings++; timings%17 == 0 {
				return 3 // The host was busy.
			}
			return rapid.Float64Range(1, 1.02).Draw(t, "noise")
		}
		assert.Equal(t, []tuning.Range{{Choice: twoShot}}, s.ranges(t, oneCase))
	})
}

func TestRoundingMoreThanOnceMustBeClearlyFaster(t *testing.T) {
	for gain, want := range map[float64]tuning.Range{1.03: {Choice: twoShot}, 1.05: {Choice: ring, Fallback: twoShot}} {
		s := &simulation{curves: []curve{{twoShot, line(10*gain, math.Inf(1))}, {ring, line(10, math.Inf(1))}}}
		assert.Equal(t, []tuning.Range{want}, s.ranges(t, oneCase))
	}
}

func TestTheModelPrunes(t *testing.T) {
	s := &simulation{predict: true, curves: []curve{{twoShot, line(10, 1e5)}, {ring, line(50, 2e4)}}}
	s.ranges(t, oneCase)
	assert.Zero(t, s.timings[ring])
	s.ranges(t, tuning.Options{Cases: oneCase.Cases, Prune: math.Inf(1)})
	assert.NotZero(t, s.timings[ring])
}

func TestAWrongCandidateIsReportedAndNeverPicked(t *testing.T) {
	subject := (&simulation{curves: []curve{{oneShot, line(1, 1e6)}, {twoShot, line(9, 1e5)}}}).subject()
	measure := subject.Measure
	subject.Measure = func(ctx context.Context, t tuning.Trial) (float64, error) {
		if t.Choice == oneShot {
			return 0, tuning.ErrWrongResult
		}
		return measure(ctx, t)
	}
	table, err := search.Run(t.Context(), subject, oneCase)
	require.ErrorIs(t, err, tuning.ErrWrongResult)
	assert.ErrorContains(t, err, "1024 bytes, one-shot/packet/16")
	assert.Equal(t, []tuning.Range{{Choice: twoShot}}, table.Entries[0].Ranges)
}

func TestARunEndsEarly(t *testing.T) {
	gather := tuning.Case{Collective: plan.AllGather, Elements: tuning.Copy, Buffers: tuning.Plain}
	run := func(ctx context.Context, budget time.Duration, second func() (float64, error)) (*tuning.Table, error) {
		subject := (&simulation{curves: []curve{{oneShot, line(1, 1e6)}}}).subject()
		subject.Measure = func(_ context.Context, t tuning.Trial) (float64, error) {
			if t.Case == gather {
				return second()
			}
			return 1, nil
		}
		return search.Run(ctx, subject, tuning.Options{Cases: []tuning.Case{allReduce, gather}, Budget: budget})
	}
	const budget = 200 * time.Millisecond
	table, err := run(t.Context(), budget, func() (float64, error) { time.Sleep(budget); return 1, nil })
	require.NoError(t, err)
	assert.Len(t, table.Entries, 1)

	ctx, cancel := context.WithCancel(t.Context())
	_, err = run(ctx, 0, func() (float64, error) { cancel(); return 1, nil })
	assert.ErrorIs(t, err, context.Canceled)
	broken := errors.New("broken")
	_, err = run(t.Context(), 0, func() (float64, error) { return 0, broken })
	assert.ErrorIs(t, err, broken)
	_, err = run(t.Context(), 0, func() (float64, error) { return math.NaN(), nil })
	assert.ErrorContains(t, err, "want a finite time")
}

func TestBadOptionsAreRefusedByName(t *testing.T) {
	subject := (&simulation{curves: []curve{{oneShot, line(1, 1e6)}}}).subject()
	for want, o := range map[string]tuning.Options{
		"Cases[0]: collective": {Cases: []tuning.Case{{}}},
		"listed twice":         {Cases: []tuning.Case{allReduce, allReduce}},
		"Sizes[1] is 8":        {Sizes: []int64{8, 8}},
		"Prune is 0.5":         {Prune: 0.5},
		"Budget is -1ns":       {Budget: -1},
	} {
		_, err := search.Run(t.Context(), subject, o)
		assert.ErrorContains(t, err, want)
	}
}

func TestVerifyShowsAPoorTable(t *testing.T) {
	s := &simulation{curves: []curve{{twoShot, line(6, 1e9)}, {oneShot, line(8, 1e9)}, {ring, line(4, 1e9)}}}
	table := &tuning.Table{Fingerprint: fingerprint, Entries: []tuning.Entry{{Case: allReduce, Ranges: []tuning.Range{{Choice: oneShot}}}}}
	all, err := search.Verify(t.Context(), s.subject(), table, tuning.Options{Sizes: []int64{100, 300}})
	require.NoError(t, err)
	require.Len(t, all, 3)
	middle := all[1]
	assert.True(t, middle.Between && middle.Bytes == 200)
	assert.Equal(t, []tuning.Choice{oneShot, twoShot, ring}, []tuning.Choice{middle.Tuned.Choice, middle.Untuned.Choice, middle.Best.Choice})
	assert.InDelta(t, 2, middle.Tuned.Microseconds/middle.Best.Microseconds, 0.001)

	table.Fingerprint.Layout = "0,1"
	_, err = search.Verify(t.Context(), s.subject(), table, oneCase)
	assert.ErrorContains(t, err, "it is for layout")
}

func TestDividePlacesEachChange(t *testing.T) {
	ranges := search.Divide(64, 1<<30, func(bytes int64) tuning.Range {
		switch {
		case bytes < 70_000:
			return tuning.Range{Choice: oneShot}
		case bytes < 100_000:
			return tuning.Range{Choice: twoShot}
		}
		return tuning.Range{Choice: ring}
	})
	require.Len(t, ranges, 3)
	assert.InEpsilon(t, 70_000, ranges[1].FromBytes, 0.03)
	assert.InEpsilon(t, 100_000, ranges[2].FromBytes, 0.03)
}
