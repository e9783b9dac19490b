package collectives_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// countedCall is a collective of bfloat16, or with rows the fused norm.
type countedCall struct {
	collective plan.Collective
	hidden     int
}

var (
	countedAllReduce, countedNorm = countedCall{plan.AllReduce, 0}, countedCall{plan.AllReduce, 8192}
	countedAllGather              = countedCall{plan.AllGather, 0}
	countedReduceScatter          = countedCall{plan.ReduceScatter, 0}
)

// of returns the call with about so many bytes in its longer buffer.
func (c countedCall) of(ranks, bytes int, symmetric bool) collectives.Scenario {
	return collectives.Scenario{
		Collective: c.collective, Ranks: ranks, DType: cftdev.BFloat16, Op: collectives.Sum, Hidden: c.hidden,
		Count: bytes / c.collective.Parts(ranks) / 16 * 8, Symmetric: symmetric,
	}
}

func eachCountedCall(t *testing.T, test func(*testing.T, countedCall)) {
	t.Helper()
	needCounts(t)
	for name, c := range map[string]countedCall{
		"AllReduce": countedAllReduce, "AllGather": countedAllGather, "ReduceScatter": countedReduceScatter, "norm": countedNorm,
	} {
		t.Run(name, func(t *testing.T) { test(t, c) })
	}
}

func needCounts(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("counting compiles kernels")
	}
	testdev.Parallel(t)
}

func countOn(t *testing.T, machine string, s collectives.Scenario, options ...collectives.Option) collectives.Counts {
	t.Helper()
	c := made(collectives.Count(t.Context(), machine, s, options...))(t)
	require.GreaterOrEqual(t, c.DataBytes, c.LeastDataBytes)
	require.GreaterOrEqual(t, c.Crossings, c.LeastCrossings)
	return c
}

const specialisedPackets = `^weft_(large_)?(norm_)?(one_shot|two_shot|gather|scatter)`

func TestCountedSmallCallsOnFabricSubmitOnceAWarp(t *testing.T) {
	eachCountedCall(t, func(t *testing.T, call countedCall) {
		c := countOn(t, "b200", call.of(8, 16<<10, true))
		assert.Equal(t, collectives.Fabric, c.Transport)
		assert.Regexp(t, specialisedPackets, c.Kernel)
		assert.EqualValues(t, 2, c.Crossings, "one submit")
		assert.LessOrEqual(t, c.Submits, c.CTAs*c.Warps/2, "most warps send nothing")
		assert.Zero(t, c.Fences)
	})
}

func TestCountedArrivalsAreNotReadBehindASubmit(t *testing.T) {
	needCounts(t)
	c := countOn(t, "b200", countedAllReduce.of(8, 16<<10, true), collectives.WithAlgorithm(collectives.TwoShot))
	assert.EqualValues(t, 1+2, c.Crossings, "the first shot lands, and the second is submitted")
}

func TestCountedSmallCallsOfLargeTeamsTakeAtMostFourCrossings(t *testing.T) {
	eachCountedCall(t, func(t *testing.T, call countedCall) {
		for _, ranks := range []int{16, 32, 72} {
			c := countOn(t, "nvl72", call.of(ranks, 16<<10, true))
			assert.Regexp(t, specialisedPackets, c.Kernel, ranks)
			assert.LessOrEqual(t, c.Crossings, int64(4), ranks)
			assert.Greater(t, c.CTAs, int64(1), ranks)
			assert.Empty(t, c.ScaledFrom, ranks)
		}
	})
}

func TestCountedControlOfADirectCallDoesNotGrowWithItsCTAs(t *testing.T) {
	eachCountedCall(t, func(t *testing.T, call countedCall) {
		options := []collectives.Option{collectives.WithAlgorithm(collectives.TwoShot), collectives.WithProtocol(collectives.Bulk)}
		// The smaller team is run whole.
		for _, ranks := range []int{16, 72} {
			c := countOn(t, "nvl72", call.of(ranks, ranks<<19, true), options...)
			require.True(t, c.Direct)
			require.EqualValues(t, 64, c.CTAs)
			assert.Equal(t, ranks == 16, c.ScaledFrom == "")
			assert.EqualValues(t, 2*(ranks-1), max(c.ControlSent, c.ControlReceived), "a header and a signal for each peer")
			assert.Less(t, c.ControlBytes/16, int64(500), "packets")
		}
	})
}

func TestCountedPiecesOfALargePlainCallHave8KiB(t *testing.T) {
	eachCountedCall(t, func(t *testing.T, call countedCall) {
		c := countOn(t, "nvl72", call.of(72, 256<<20, false))
		assert.GreaterOrEqual(t, c.PieceBytes, int64(8<<10))
		assert.NotEmpty(t, c.ScaledFrom)
	})
}

func TestCountedWritesAreChosenWhereTheySaveCrossings(t *testing.T) {
	eachCountedCall(t, func(t *testing.T, call countedCall) {
		// A direct plan that fetches has no counted form.
		for _, symmetric := range []bool{false, true} {
			if symmetric && call.collective.Reduces() {
				continue
			}
			s := call.of(8, 8<<20, symmetric)
			c := countOn(t, "b200", s)
			bulk := countOn(t, "b200", s, collectives.WithAlgorithm(c.Algorithm), collectives.WithProtocol(collectives.Bulk))
			assert.Equal(t, collectives.Counted, c.Protocol)
			assert.Less(t, c.Crossings, bulk.Crossings)
			assert.Equal(t, bulk.CTAs, c.CTAs, "sharing counters costs no CTAs")
			assert.Greater(t, 7*c.CTAs, int64(32))
			assert.LessOrEqual(t, c.Counters, int64(32))
		}
	})
}

func TestCountedLargeSumsOnH100GoThroughTheSwitch(t *testing.T) {
	needCounts(t)
	for _, symmetric := range []bool{true, false} {
		c := countOn(t, "h100", countedAllReduce.of(8, 256<<20, symmetric))
		assert.Equal(t, collectives.Multimem, c.Algorithm)
		assert.EqualValues(t, 288<<20, c.DataBytes)
		assert.EqualValues(t, 256<<20, c.LeastDataBytes)
		assert.LessOrEqual(t, c.CTAs, int64(16))
	}
	// CFT's pullRed would round each partial sum.
	c := countOn(t, "b200", countedAllReduce.of(8, 256<<20, true))
	assert.Equal(t, collectives.TwoShot, c.Algorithm)
	assert.EqualValues(t, 448<<20, c.DataBytes)
}

func TestCountedCallsOverPCIeNeitherReadNorCount(t *testing.T) {
	needCounts(t)
	for bytes, protocol := range map[int]collectives.Protocol{1 << 10: collectives.Packet, 16 << 20: collectives.Bulk} {
		c := countOn(t, "pcie", countedAllReduce.of(8, bytes, true))
		assert.Equal(t, protocol, c.Protocol)
		assert.False(t, c.Direct)
	}
}

func TestCountedFencesOfMultimemDoNotGrowWithItsBlocks(t *testing.T) {
	needCounts(t)
	multimem := collectives.WithAlgorithm(collectives.Multimem)
	short := countOn(t, "h100", countedAllReduce.of(8, 4<<20, true), multimem)
	long := countOn(t, "h100", countedAllReduce.of(8, 16<<20, true), multimem)
	require.Empty(t, long.ScaledFrom)
	assert.Equal(t, 4*short.PieceBytes, long.PieceBytes)
	assert.Positive(t, short.Fences)
	assert.Equal(t, short.Fences, long.Fences)
}

func TestCountsThatAreScaledUpMatchThoseOfTheWholeCall(t *testing.T) {
	needCounts(t)
	for _, symmetric := range []bool{true, false} {
		s, options := countedAllReduce.of(8, 24<<20, symmetric), []collectives.Option{collectives.WithAlgorithm(collectives.TwoShot), collectives.WithMaxCTAs(8)}
		if !symmetric {
			options = append(options, collectives.WithTileBytes(32<<10))
		}
		whole := made(collectives.CountWithin(t.Context(), "b200", s, 1<<30, options...))(t)
		scaled := made(collectives.CountWithin(t.Context(), "b200", s, 1, options...))(t)
		require.Equal(t, whole.Cut, whole.Ran)
		require.Less(t, 8*scaled.Ran.SliceBytes(), whole.Ran.SliceBytes())
		assert.Equal(t, whole.Counts, scaled.Counts)
	}
}

func TestTheCostModelChargesForWhatIsCounted(t *testing.T) {
	needCounts(t)
	for _, call := range []countedCall{countedAllReduce, countedAllGather, countedReduceScatter} {
		// The direct calls give each warp whole turns, since scaling up counts a part of one as a part.
		for _, s := range []collectives.Scenario{
			call.of(2, 192<<20, true), call.of(8, 256<<20, true), call.of(8, 256<<20, false), call.of(24, 192<<20, true), call.of(24, 256<<20, false),
		} {
			r, name := made(collectives.CountWithin(t.Context(), "nvl72", s, 16<<20))(t), fmt.Sprintf("%+v", s)
			assert.Equal(t, r.MessagesSent, r.Expected.Messages, name)
			// The rest of the chain is the headers, and in each round the signals and credits.
			assert.LessOrEqual(t, 2*r.Expected.RoundTrips, r.Crossings, name)
			assert.LessOrEqual(t, r.Crossings, 2*r.Expected.RoundTrips+2+4*r.Rounds, name)
		}
	}
}

func TestCountRefusesWhatItCannotCount(t *testing.T) {
	good := countedAllReduce.of(8, 1<<10, true)
	with := func(change func(*collectives.Scenario)) collectives.Scenario {
		s := good
		change(&s)
		return s
	}
	for want, bad := range map[string]struct {
		machine string
		s       collectives.Scenario
		options []collectives.Option
	}{
		"unknown machine":         {"h900", good, nil},
		"has no links":            {"shared", good, nil},
		"has no fabric transport": {"h100", good, []collectives.Option{collectives.WithTransport(collectives.Fabric)}},
		"1 ranks":                 {"h100", with(func(s *collectives.Scenario) { s.Ranks = 1 }), nil},
		"73 ranks":                {"nvl72", with(func(s *collectives.Scenario) { s.Ranks = 73 }), nil},
		"count is -1":             {"h100", with(func(s *collectives.Scenario) { s.Count = -1 }), nil},
		"hidden is 7":             {"h100", with(func(s *collectives.Scenario) { s.Hidden = 7 }), nil},
		"moves data":              {"h100", with(func(s *collectives.Scenario) { s.Collective = plan.Barrier }), nil},
		"root is 8":               {"h100", with(func(s *collectives.Scenario) { s.Collective, s.Root = plan.Reduce, 8 }), nil},
	} {
		_, err := collectives.Count(t.Context(), bad.machine, bad.s, bad.options...)
		assert.ErrorContains(t, err, want)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := collectives.Count(ctx, "h100", good)
	assert.ErrorIs(t, err, context.Canceled)
}
