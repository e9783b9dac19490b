package doctor

import (
	"context"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/bench"
	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// On a GPU, only NVML is faked.
func TestTheDeviceUnderTestPassesEveryProbe(t *testing.T) {
	config := testConfig()
	config.Devices = []string{testdev.Shared(t).Info().ID}
	v := examine(t, config)
	assert.Zero(t, v.Count(Fail))
	v.all(Pass, P2P, Operations, Algorithms)
	v.has(Operations, "reductions", Pass, "^179 operations")
	v.has(Algorithms, "one-shot", Pass, "^72 calls")
	v.has(Algorithms, "hierarchical", Pass, "^27 calls")
	v.has(Algorithms, "large team", Pass, "^36 calls")
	if config.Devices[0] == "cpu" {
		v.has(Algorithms, "multicast groups", Pass, "^18 calls")
	}
	assert.Len(t, v.P2P.Cells, 2)
	assert.Equal(t, "cuda", v.Workers[0].Role)
	assert.Contains(t, v.Workers[0].Probes, string(probeAlgorithm), "one worker serves a healthy machine")
}

func TestEveryRouteThatTheLibraryAcceptsIsTried(t *testing.T) {
	for algorithm := collectives.OneShot; algorithm <= collectives.Hierarchical; algorithm++ {
		for _, collective := range plan.DataCollectives() {
			for protocol := collectives.Packet; protocol <= collectives.Bulk; protocol++ {
				_, err := collectives.Preview(
					collectives.Scenario{Collective: collective, Ranks: sharedRanks, DType: cftdev.Float32, Op: collectives.Sum, Count: 4},
					collectives.WithAlgorithm(algorithm), collectives.WithProtocol(protocol), collectives.WithGroupSize(2))
				if c := (call{collective, algorithm, protocol, shapes[0]}); err == nil {
					assert.Contains(t, callsOf(algorithm), c)
				} else {
					assert.NotContains(t, callsOf(algorithm), c)
				}
			}
		}
	}
}

func TestAnInterruptedRunPassesNothing(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	report, err := Run(ctx, testConfig(), io.Discard)
	require.NoError(t, err)
	assert.Equal(t, Unknown, report.Status)
	finishedRun{Report: report, t: t}.all(Unknown, Software, Identity, Capabilities, Links, Transport, P2P, Operations, Algorithms, Counters)
	assert.Empty(t, report.Workers)
}

func TestTheStatusOfARun(t *testing.T) {
	for _, c := range []struct {
		check           Check
		lenient, strict Status
	}{
		{Check{Status: Pass}, Pass, Pass},
		{Check{Status: Warn}, Warn, Fail},
		{Check{Status: Fail}, Fail, Fail},
		{Check{Status: Unknown}, Pass, Fail},
		{Check{Status: Unknown, Skipped: true}, Pass, Pass},
		{Check{Status: Unknown, Unfinished: true}, Unknown, Fail},
	} {
		for strict, want := range map[bool]Status{false: c.lenient, true: c.strict} {
			r := Report{Config: Config{Strict: strict}, Checks: []Check{{Status: Pass}, c.check}}
			r.conclude(0)
			assert.Equal(t, want, r.Status, "%+v, strict %v", c.check, strict)
		}
	}
}

func TestTheMatrixIsJudgedByItsWorstPair(t *testing.T) {
	slowPair := []bench.P2POutlier{{Measure: "put", To: 1, Class: "NV4", Figure: 20, Median: 90}}
	for want, results := range map[string]bench.P2PResults{
		"warn.*rank 0 to rank 1 is slow":       {Outliers: slowPair},
		"fail.*wrong data from rank 1 to rank": {Outliers: slowPair, Wrong: []bench.P2PWrong{{Measure: "get", From: 1, Payloads: 1, Units: 3}}},
		"fail.*rank 0 to rank 1: failed: lost": {Cells: []bench.P2PCell{{To: 1, Status: bench.P2PFailed, Reason: "lost"}}},
		"unknown.*rank 0 to rank 1":            {Cells: []bench.P2PCell{{To: 1, Status: bench.P2PUnfinished}}},
	} {
		c := judgeP2P("matrix", answer{outcome: outcome{P2P: &results}}, "mapped", false)
		assert.Regexp(t, want, string(c.Status)+strings.Join(c.Details, " "))
	}
}

func TestWrongResultsOutliveTheTimeout(t *testing.T) {
	a := answer{stopped: errTimeout}
	for _, m := range []message{{Doing: "put", Case: true}, {Doing: "get", Case: true}, {Wrong: "byte 3"}, {Doing: "red", Case: true}} {
		a.note(m)
	}
	c := a.judgeCases("suite", "operation")
	assert.Equal(t, Fail, c.Status)
	assert.Equal(t, "red", c.During)
	assert.Equal(t, []string{"1 operation passed before that", "get: byte 3"}, c.Details)
}

func TestForeignTextStaysText(t *testing.T) {
	assert.Equal(t, `é "a"\x1b[0m\r\n\u009b\u202e\xff`, escape("é \"a\"\x1b[0m\r\n\u009b\u202e\xff"))
	assert.Len(t, escape(strings.Repeat("a", 2*maxLineBytes)), maxLineBytes+len("..."))

	var encoded strings.Builder
	require.NoError(t, (&Report{GPUs: []gpuFacts{{Name: "a\u009b\U000e0001"}}}).WriteJSON(&encoded))
	assert.Contains(t, encoded.String(), `"a\u009b\udb40\udc01"`)
}
