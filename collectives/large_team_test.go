package collectives_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
	cta "github.com/weft-gpu/weft/internal/testutil/ctaexercise"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// specialisedTrials has a call for each specialised kernel, in place and not, with count elements in a slice.
func specialisedTrials(ranks, count int) (trials []trial) {
	for i, tr := range []trial{
		{collective: plan.AllReduce, algorithm: collectives.OneShot, count: count},
		{collective: plan.AllReduce, algorithm: collectives.TwoShot, count: count*ranks - 8},
		{collective: plan.AllGather, algorithm: collectives.OneShot, count: count},
		{collective: plan.ReduceScatter, algorithm: collectives.OneShot, count: count},
	} {
		tr.dtype, tr.op, tr.protocol = dtypes[i%3], collectives.Sum, collectives.Packet
		direct := tr
		direct.protocol, direct.src.symmetric, direct.dst.symmetric = collectives.Bulk, true, true
		for _, tr := range []trial{tr, direct} {
			trials = append(trials, tr)
			tr.inPlace = true
			trials = append(trials, tr)
		}
	}
	return trials
}

// So many ranks are slow to set up, so one team serves every check. A GPU has too few hardware queues for them.
func TestLargestTeam(t *testing.T) {
	testdev.Parallel(t)
	const ranks = 72
	d := made(cftdev.Open("cpu"))(t)
	t.Cleanup(func() { require.NoError(t, d.Close()) })
	b := newBench(newTeamOn(t, slices.Repeat([]*cftdev.Device{d}, ranks), collectives.WithGroupSize(8), collectives.WithMaxCTAs(3), collectives.WithInterpreters(9, 70)), ranks*101*4)
	eachSchedule(func(tr trial) {
		tr.dtype, tr.op, tr.count, tr.root = cftdev.Int32, collectives.Avg, 101, 70
		b.run(tr)
	})
	for _, tr := range specialisedTrials(ranks, 96) {
		b.run(tr)
	}
	checkIntegerMeans(b)
	r := newCTARig(b.team, 1, collectives.Needs{Channels: 1, ChannelBytes: leastScratch})
	r.job(true, cta.Call{Count: 5}, cta.Call{Form: cta.SumBFloat, Count: 4001},
		cta.Call{Action: cta.ReduceScatter, Count: 50}, cta.Call{Action: cta.AllGather, Count: 50}).run()
}

func TestSpecialisedKernelsSpreadALargeTeamOverCTAs(t *testing.T) {
	testdev.Parallel(t)
	const ranks, maxBytes = 18, 128 << 10
	tm := newTeam(t, ranks, collectives.WithMaxCTAs(6), collectives.WithHostThreads(4))
	b, parts := newFusedBench(newBench(tm, maxBytes), maxBytes), map[uint64]bool{}
	for _, count := range []int{8, 1600} {
		for _, tr := range specialisedTrials(ranks, count) {
			for _, tr.maxCTAs = range []int{1, 2, 6} {
				b.run(tr)
				parts[tm.comms[0].LastArgument("parts")] = true
			}
		}
	}
	require.Equal(t, map[uint64]bool{1: true, 2: true, 3: true}, parts)
	for _, r := range fusedRoutes {
		for _, rows := range []int{1, 21} {
			b.checkNorm(normTrial{
				route: r, dtype: cftdev.BFloat16, out: cftdev.BFloat16, rows: rows, hidden: 2880,
				summed: placement{symmetric: r.protocol == collectives.Bulk}, inPlace: rows > 1,
			})
		}
	}
}

// With four warps, one sends a block, another sums it and a third collects it.
func TestModelPassesSpecialisedKernelsWithAWarpForEachRole(t *testing.T) {
	testdev.Parallel(t)
	needsCPU(t)
	for _, ranks := range []int{3, 10} {
		t.Run(fmt.Sprintf("%d ranks", ranks), func(t *testing.T) {
			team := checkedTeam{ranks: ranks, ctas: 2, counts: true, mailBytes: 16 * smallMail, model: collectives.Model{Seed: uint64(ranks)}}
			b := newFusedBench(team.open(t, collectives.WithHostThreads(128)), modelBytes)
			for _, tr := range specialisedTrials(ranks, 40) {
				if tr.inPlace || ranks == 3 {
					require.NoError(t, b.attempt(tr, route{tr.algorithm, collectives.Packet}), tr)
				}
			}
			for _, algorithm := range algorithms[:2] {
				b.checkNorm(normTrial{
					route: route{algorithm, collectives.Packet}, dtype: cftdev.Float16, out: cftdev.Float16, rows: 2, hidden: 96, inPlace: true,
				})
			}
		})
	}
}

func TestTheLastCTASignalsForAll(t *testing.T) {
	testdev.Parallel(t)
	const ranks, count = 3, 3400
	check := func(t *testing.T, b *bench) {
		t.Helper()
		for _, tr := range specialisedTrials(ranks, count) {
			if tr.protocol == collectives.Bulk && (tr.collective != plan.AllReduce || tr.algorithm == collectives.TwoShot) {
				tr.dtype = cftdev.Float32
				require.NoError(t, b.attempt(tr, route{tr.algorithm, tr.protocol}), tr)
				require.Zero(t, b.comms[0].LastArgument("signal_mask"), tr)
			}
		}
	}
	options := []collectives.Option{collectives.WithMostSignals(ranks - 1), collectives.WithInterpreters(1), collectives.WithMaxCTAs(3)}
	t.Run("on the device", func(t *testing.T) { check(t, newBench(newTeam(t, ranks, options...), modelBytes)) })
	t.Run("under the model", func(t *testing.T) {
		needsCPU(t)
		check(t, checkedTeam{ranks: ranks, ctas: 3, mailBytes: 16 * smallMail}.open(t, options...))
	})
}

// The counters start just short of wrapping.
func TestCTAsShareCounters(t *testing.T) {
	testdev.Parallel(t)
	needsCPU(t)
	const ranks, ctas, count = 5, 11, 24 << 10
	for name, options := range map[string][]collectives.Option{
		"one round":       nil,
		"several rounds":  {collectives.WithMailBytes(256 << 10)},
		"under the model": {collectives.WithModel(collectives.Model{Seed: 1}), collectives.WithHostThreads(1), collectives.WithMailBytes(256 << 10)},
	} {
		t.Run(name, func(t *testing.T) {
			options = append(options, collectives.WithMaxCTAs(ctas), collectives.WithHardware(true, true), collectives.WithStart(1, 1<<64-4096))
			b := newBench(newTeam(t, ranks, options...), 4*ranks*count)
			for _, tr := range []trial{
				{collective: plan.AllReduce, algorithm: collectives.TwoShot, count: ranks*count - 3001},
				{collective: plan.ReduceScatter, algorithm: collectives.OneShot, count: count},
				{collective: plan.AllGather, algorithm: collectives.OneShot, count: 2 * count, dst: placement{symmetric: true}},
			} {
				tr.dtype, tr.op, tr.protocol = cftdev.BFloat16, collectives.Sum, collectives.Counted
				require.NoError(t, b.attempt(tr, route{tr.algorithm, tr.protocol}), tr)
				require.EqualValues(t, 2, b.comms[0].LastArgument("sharers"), tr)
			}
		})
	}
}
