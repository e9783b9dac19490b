package collectives_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives"
	cta "github.com/weft-gpu/weft/internal/testutil/ctaexercise"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// leastScratch makes slots of 16 packets, so that short calls take many rounds.
const leastScratch = 1

// ctaWidth returns threads, or a warp where the device has nothing narrower.
func ctaWidth(t *testing.T, threads int) int {
	t.Helper()
	if onGPU(t) {
		return max(threads, 32)
	}
	return threads
}

func TestCTACollectivesMatchTheReference(t *testing.T) {
	testdev.Parallel(t)
	for _, c := range []struct{ ranks, threads, scratch int }{
		{1, 32, leastScratch}, {2, 1, 0}, {2, 256, 16 << 10}, {3, 7, leastScratch}, {4, 96, 0}, {8, 64, 64 << 10}, {9, 3, 8 << 10},
	} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			r := newCTARig(newTeam(t, c.ranks), ctaWidth(t, c.threads), collectives.Needs{Channels: 2, ChannelBytes: c.scratch})
			for launch := range max(2, scaled(t, 20, 2)) {
				r.job(launch%2 == 1, r.randomCalls(cta.MaxCalls-launch%2, 6000)...).run()
			}
			r.chainJob(101).run()
		})
	}
}

func TestCTACountsAroundEveryBoundary(t *testing.T) {
	// With 3 ranks a slot holds 48 floats, and a round of two hops 72.
	r := newCTARig(newTeam(t, 3), ctaWidth(t, 4), collectives.Needs{Channels: 1, ChannelBytes: leastScratch})
	for action := cta.AllReduce; action <= cta.AllGather; action++ {
		for form := cta.SumFloat; form <= cta.SumI64; form++ {
			var calls []cta.Call
			for _, count := range []uint32{0, 1, 2, 0, 7, 16, 17, 47, 48, 49, 72, 73, 96, 97, 144, 145} {
				calls = append(calls, cta.Call{Action: action, Form: form, Count: count})
			}
			r.job(form == cta.SumFloat, calls...).run()
		}
	}
}

func TestCTAZerosInfinitiesAndNaNs(t *testing.T) {
	r := newCTARig(newTeam(t, 3), 32, collectives.Needs{Channels: 1})
	r.elements = oddElements
	for _, count := range []uint32{600, 5000} { // One hop, and two.
		var calls []cta.Call
		for form := range cta.Form(len(ctaForms)) {
			calls = append(calls, cta.Call{Form: form, Count: count})
			if form <= cta.SumI64 {
				calls = append(calls, cta.Call{Action: cta.AllGather, Form: form, Count: count})
			}
		}
		r.job(false, calls...).run()
	}
}

func TestCTAWidthsMayDifferAndARankBeSlow(t *testing.T) {
	r := newCTARig(newTeam(t, 4), 32, collectives.Needs{Channels: 2, ChannelBytes: 32 << 10})
	r.threads = func(rank int) int { return 32 * (1 + rank) }
	for r.slowRank = range max(1, scaled(t, 4, 2)) {
		r.job(true, r.randomCalls(cta.MaxCalls, 3000)...).run()
	}
}

func TestCTAReplaysMixWithLaunchesAndCollectives(t *testing.T) {
	r := newCTARig(newTeam(t, 3), ctaWidth(t, 8), collectives.Needs{Channels: 2, ChannelBytes: leastScratch})
	replayed := r.job(false, cta.Call{Count: 5}, cta.Call{Count: 100}, cta.Call{Action: cta.AllGather, Count: 9})
	eager, plain := r.job(true, cta.Call{Action: cta.ReduceScatter, Count: 3}), newSums(r.team, true, 33)
	graphs := r.capture(replayed.launch)
	for round := range scaled(t, 100, 20) {
		replayed.refill()
		r.replay(graphs)
		if round%3 == 0 { // It moves the next replay to the other half of the scratch space.
			eager.refill()
			eager.run()
			plain.run()
		}
		replayed.check()
	}
}

// wrapAround leaves every slot full of round 1's and 2's packets, and makes short calls until those numbers are
// due again. That takes two calls, or four if the channel spent no rounds on overwriting its slots.
func wrapAround(r *ctaRig, shortCalls int) {
	r.t.Helper()
	full := cta.Call{Action: cta.AllGather, Count: 2 * 48}
	r.job(false, full).run()
	nearlyRound := []cta.Call{{Action: cta.SetRound, Count: math.MaxUint32 - 3}}
	r.job(false, slices.Concat(nearlyRound, slices.Repeat([]cta.Call{{Count: 1}}, shortCalls))...).run()
	r.job(false, full).run()
}

func TestCTAFlagsComeRoundHarmlessly(t *testing.T) {
	tm := newTeam(t, 3)
	for shortCalls := 1; shortCalls <= 4; shortCalls++ {
		r := newCTARig(tm, 64, collectives.Needs{Channels: 2, ChannelBytes: leastScratch})
		wrapAround(r, shortCalls)
		// In the middle of a call, and where a signed number would turn.
		r.job(false, cta.Call{Action: cta.SetRound, Count: math.MaxInt32 - 4}, cta.Call{Count: 500}).run()
	}
}

func modelCTARig(t *testing.T, model collectives.Model, scratch int) *ctaRig {
	t.Helper()
	needsCPU(t)
	tm := newTeam(t, 2+int(model.Seed%3), collectives.WithModel(model))
	r := newCTARig(tm, 64, collectives.Needs{Channels: 1 + int(model.Seed/3%2), ChannelBytes: scratch})
	r.random = rand.New(rand.NewPCG(model.Seed, 1))
	return r
}

func TestCTACollectivesPassTheModel(t *testing.T) {
	testdev.Parallel(t)
	for seed := range uint64(modelSeeds(12)) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r := modelCTARig(t, collectives.Model{Seed: seed}, leastScratch)
			wrapAround(r, 2)
			// Queued together, so that a rank may be a kernel ahead.
			jobs := []*ctaJob{r.job(true, r.randomCalls(5, 200)...), r.chainJob(30), r.job(false, r.randomCalls(4, 200)...)}
			for _, j := range jobs {
				j.start()
			}
			for _, j := range jobs {
				j.check()
			}
		})
	}
	t.Run("both warps have data", func(t *testing.T) {
		r := modelCTARig(t, collectives.Model{Seed: 1}, 32<<10)
		r.job(true, cta.Call{Form: cta.SumI64, Count: 1100}, cta.Call{Action: cta.AllGather, Form: cta.SumI64, Count: 200},
			cta.Call{Action: cta.ReduceScatter, Form: cta.SumI64, Count: 200}).run()
		r.chainJob(400).run()
	})
}

func TestCTAFabricErrorsNeverGiveAWrongResult(t *testing.T) {
	needsCPU(t)
	var retried, failed int
	for seed, rate := range []float64{0.02, 0.6, 0.03, 0.05, 0.3, 0.01} {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r := modelCTARig(t, collectives.Model{Seed: uint64(seed), FaultRate: rate}, leastScratch)
			j := r.job(true, append([]cta.Call{{Action: cta.SetRound, Count: math.MaxUint32 - 4}, {Count: 300}}, r.randomCalls(6, 150)...)...)
			j.start()
			for rank := range r.comms {
				_ = r.outcome(rank) // The last to fail may be any.
			}
			if err := r.outcome(0); err != nil {
				require.ErrorIs(t, err, collectives.ErrFabric)
				failed++
				return
			}
			j.check()
			retried += min(1, r.comms[0].CheckingModel().FailedTransfers())
		})
	}
	require.Positive(t, retried)
	require.Positive(t, failed)
}

func TestCTAMismatchNamesTheRankAndBothCalls(t *testing.T) {
	usual := cta.Call{Count: 3000}
	for want, odd := range map[string]cta.Call{
		"allReduce<kSum, float> with count 2999":     {Count: 2999},
		"allReduce<kSum, float> with count 0":        {},
		"allReduce<kMin, float> with count 3000":     {Form: cta.MinFloat, Count: 3000},
		"allReduce<kSum, BFloat> with count 3000":    {Form: cta.SumBFloat, Count: 3000},
		"reduceScatter<kSum, float> with count 3000": {Action: cta.ReduceScatter, Count: 3000},
		"allGather<i64> with count 1":                {Action: cta.AllGather, Form: cta.SumI64, Count: 1},
	} {
		t.Run(want, func(t *testing.T) {
			var options []collectives.Option
			if odd.Count <= 1 && !onGPU(t) {
				options = append(options, collectives.WithModel(collectives.Model{Seed: 3}))
			}
			r := newCTARig(newTeam(t, 3, options...), 64, collectives.Needs{Channels: 1})
			small := cta.Call{Count: 4}
			most, one := r.job(false, small, usual, small), r.job(false, small, odd, small)
			most.start(0, 2)
			one.start(1)
			require.ErrorContains(t, r.requireFailure(collectives.ErrMismatch, 1).err,
				"ranks 0, 2 in CTA 0 called allReduce<kSum, float> with count 3000, but rank 1 in CTA 0 called "+want)
			require.Equal(t, []int{1, 1, 1}, []int{most.succeeded(0, 0), one.succeeded(1, 0), most.succeeded(2, 0)})
		})
	}
}

func TestCTATimeoutNamesTheRankThatNeverCame(t *testing.T) {
	testdev.Parallel(t)
	for _, count := range []uint32{0, 5000} {
		t.Run(fmt.Sprint(count), func(t *testing.T) {
			r := newCTARig(newTeam(t, 3, collectives.WithTimeout(200*time.Millisecond)), 64, collectives.Needs{Channels: 2})
			j := r.job(false, cta.Call{Count: count}, cta.Call{Count: 1})
			j.start(0, 2)
			require.ErrorContains(t, r.requireFailure(collectives.ErrTimeout, 1).err, "rank 1 never began allReduce<kSum, float>")
			require.Zero(t, j.succeeded(0, 0)+j.succeeded(2, 1))
		})
	}
	requireUsableDevice(t)
}

func TestCTABeyondTheReservationFailsAndAbortsThePeers(t *testing.T) {
	r := newCTARig(newTeam(t, 2, collectives.WithTimeout(time.Hour)), 64, collectives.Needs{Channels: 1})
	// Rank 0 waits for a second call that rank 1 never makes.
	waiting := r.job(false, cta.Call{Count: 10}, cta.Call{Count: 10})
	waiting.start(0)
	r.ctas = 2
	wide := r.job(false, cta.Call{Count: 10})
	wide.start(1)
	require.NoError(t, r.streams[0].Sync(t.Context()))
	require.ErrorContains(t, r.requireFailure(collectives.ErrAborted, 1).err, "in CTA 1, and Needs.Channels reserved 1")
	require.Zero(t, wide.succeeded(1, 1))
	require.Less(t, waiting.succeeded(0, 0), 2)
}
