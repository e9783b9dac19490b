package collectives_test

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/testutil/fakecuda"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// splitScrubbingCall is scrubbingCall for 16-bit flags.
const splitScrubbingCall = scrubbingCall >> 16

func overPCIe(host bool) []collectives.Option {
	return []collectives.Option{collectives.WithPCIe(host), collectives.WithTearing(), collectives.WithTraces(), collectives.WithProfile("pcie")}
}

func TestModelPassesCallsOverPCIe(t *testing.T) {
	testdev.Parallel(t)
	needsCPU(t)
	for seed := range max(4, modelSeeds(14)) {
		team, random := seededTeam(seed)
		team.firstCall = []uint64{1, splitScrubbingCall - 1, 2*splitScrubbingCall - 2}[seed%3]
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			b := team.open(t, append(overPCIe(seed%2 == 1), collectives.WithInterpreters(random.IntN(2*team.ranks)))...)
			for range 4 - team.ranks/3 {
				tr := seededTrial(random, team.ranks)
				earlier := []route{{}, {collectives.TwoShot, collectives.Packet}, seededRoute(random, tr.collective)}
				if !plan.Serves(collectives.TwoShot, tr.collective) {
					earlier[1].algorithm = collectives.OneShot
				}
				require.NoError(t, b.attempt(tr, earlier...), "%+v: %v after %v", team, tr, earlier)
			}
			require.NoError(t, b.comms[0].AgeTransfers(math.MaxUint16-2))
			transfers := newTraffic(b.team, seededCalls(random, team.ranks, 3, modelBytes)...)
			for rank := range b.comms {
				require.NoError(t, transfers.callsOf(rank))
			}
			require.NoError(t, transfers.finish())
			for _, transfer := range b.comms[0].CheckingModel().Transfers(0) {
				require.False(t, transfer.Reduces || transfer.Counted, "%+v", transfer)
			}
		})
	}
}

func TestModelPassesKernelsCollectivesAndFusedCallsOverPCIe(t *testing.T) {
	testdev.Parallel(t)
	needsCPU(t)
	b := newFusedBench(checkedTeam{ranks: 3, ctas: 2, mailBytes: 8 * smallMail}.open(t, overPCIe(false)...), modelBytes)
	b.random = rand.New(rand.NewPCG(1, 2))
	for _, r := range []route{{}, {collectives.TwoShot, collectives.Packet}, {collectives.TwoShot, collectives.Bulk}} {
		b.checkNorm(b.sampleNorm(r, modelBytes/4))
	}
	r := newCTARig(b.team, 64, collectives.Needs{Channels: 1, ChannelBytes: leastScratch})
	wrapAround(r, 2)
	r.job(true, r.randomCalls(5, 200)...).run()
}

func TestWholePacketsDoNotSurviveTearing(t *testing.T) {
	needsCPU(t)
	tm := newTeam(t, 2, collectives.WithModel(collectives.Model{Seed: 1}), collectives.WithTearing())
	buffers, ones := tm.alloc(false, cftdev.Int32, 3000), slices.Repeat([]int32{1}, 3000)
	tm.each(func(rank int, _ *collectives.Comm, s *cftdev.Stream) error {
		return cftdev.Upload(s, buffers[rank], ones)
	})
	const calls = 8
	for range calls {
		tm.each(func(rank int, c *collectives.Comm, s *cftdev.Stream) error {
			return c.AllReduce(s, buffers[rank], buffers[rank], collectives.Sum, collectives.WithProtocol(collectives.Packet))
		})
	}
	failure := errors.Join(tm.comms[0].Wait(t.Context(), tm.streams[0]), tm.comms[1].Wait(t.Context(), tm.streams[1]))
	require.NoError(t, cftdev.Download(tm.streams[0], ones, buffers[0]))
	require.True(t, failure != nil || slices.ContainsFunc(ones, func(sum int32) bool { return sum != 1<<calls }))
}

func TestDefaultsOverPCIeOnlyWrite(t *testing.T) {
	for _, collective := range plan.DataCollectives() {
		for count := 4; count <= 1<<26; count *= 16 {
			scenario := collectives.Scenario{Collective: collective, Ranks: 4, DType: cftdev.Int32, Op: collectives.Sum, Count: count, Symmetric: true}
			for _, scenario.InPlace = range []bool{false, collective == plan.AllReduce} {
				route := made(collectives.Preview(scenario, collectives.WithProfile("pcie")))(t)
				require.NotEqual(t, collectives.Counted, route.Protocol, scenario)
				require.Equal(t, plan.InRegisters, route.Plan.Reduction, scenario)
				for rank, schedule := range route.Plan.Schedules {
					for _, step := range schedule.Steps {
						for _, move := range step.Moves {
							require.False(t, slices.ContainsFunc(move.Sources, func(p plan.Place) bool { return p.Rank != rank }), scenario)
						}
					}
				}
			}
		}
	}
}

func TestTheCostModelReadsTheLinks(t *testing.T) {
	// Two sockets with four GPUs each: two-shot crosses between them 16 times as often as a ring.
	sockets := plan.Machine{GroupSize: 4}
	for a := range 8 {
		row := make([]float64, 8)
		for b := range row {
			if row[b] = 0.2; a/4 == b/4 {
				row[b] = 0.5
			}
		}
		sockets.Links = append(sockets.Links, row)
	}
	scenario := collectives.Scenario{Collective: plan.AllReduce, Ranks: 8, DType: cftdev.Float32, Op: collectives.Sum, Count: 1 << 18}
	chosen := func(m plan.Machine) plan.Algorithm {
		return made(collectives.Preview(scenario, collectives.WithProfile("pcie"), collectives.WithMachine(m)))(t).Plan.Algorithm
	}
	require.Equal(t, plan.TwoShot, chosen(plan.Machine{}))
	require.Contains(t, []plan.Algorithm{plan.Ring, plan.Tree, plan.Hierarchical}, chosen(sockets))
}

func TestGPUsWithoutPeerAccessMeetInHostMemoryOnPretendGPUs(t *testing.T) {
	if !fakecuda.Active() {
		fakecuda.Rerun(t, "^"+t.Name()+"$", fakecuda.Environment(t)...)
		return
	}
	t.Cleanup(func() { require.Zero(t, fakecuda.Resources(t), "leaked") })
	var devices []*cftdev.Device
	for ordinal := range 3 {
		devices = append(devices, made(cftdev.Open(fmt.Sprint("cuda:", ordinal)))(t))
		t.Cleanup(func() { require.NoError(t, devices[ordinal].Close()) })
	}
	jobs := jobsOfWeftRun(t, 3, "")
	joined := allMade(atOnce(3, func(rank int) (*collectives.Comm, error) {
		return collectives.Join(t.Context(), devices[rank], jobs[rank])
	}))(t)
	for _, comms := range [][]*collectives.Comm{made(collectives.NewLocal(t.Context(), devices))(t), joined} {
		info := comms[0].TransportInfo()
		require.True(t, info.HostMemory && info.PCIe, "%+v", info)
		require.Contains(t, fmt.Sprint(info.Skipped), "no peer access")
		require.Equal(t, "pcie", comms[0].TuningInfo().Profile)

		buffers := allMade(atOnce(3, func(rank int) (cftdev.Buffer, error) { return comms[rank].Alloc(t.Context(), cftdev.Uint8, 4<<20) }))(t)
		_, err := comms[0].Window(buffers[0])
		require.ErrorIs(t, err, cftdev.ErrUnavailable)
		_, err = comms[0].Reserve(t.Context(), collectives.Needs{Counters: 1})
		require.ErrorContains(t, err, "PCIe")
		allMade(atOnce(3, func(rank int) (*collectives.Reservation, error) {
			return comms[rank].Reserve(t.Context(), collectives.Needs{Barriers: 1, Channels: 1})
		}))(t)
		closeAll(t, comms)
	}
	pair := made(collectives.NewLocal(t.Context(), devices[:2]))(t)
	require.False(t, pair[0].TransportInfo().HostMemory || pair[0].TransportInfo().PCIe)
	closeAll(t, pair)
}
