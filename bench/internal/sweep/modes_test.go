package sweep

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/bench/internal/params"
	"github.com/weft-gpu/weft/bench/internal/report"
	"github.com/weft-gpu/weft/bench/internal/rig"
	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/selftest/reference"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

func TestAListOfCollectivesSharesOneSetUp(t *testing.T) {
	config := comparisonConfig("works")
	config.Collective, config.Sizes, config.Ops = "reducescatter,allgather,reducescatter", []int{1024}, []string{"sum", "max"}
	results, output, err := runSweep(t, config)
	require.NoError(t, err)
	var rows []string
	for _, row := range results.Rows {
		rows = append(rows, row.Collective+" "+row.Op)
		assert.Equal(t, new(0), best(row, report.SubjectNCCL, report.OutOfPlace).Wrong)
	}
	assert.Equal(t, []string{"reducescatter sum", "reducescatter max", "allgather none"}, rows)
	assert.Regexp(t, `(?s)^# weft bench reducescatter\n.*Avg bus bandwidth.*# weft bench allgather\n.*Avg bus bandwidth`, output)
	assert.Len(t, tableRows(t, output), 3)
}

func TestHostTimeIsTheTimeInsideACall(t *testing.T) {
	const delay = time.Millisecond
	config := comparisonConfig("works")
	config.Sizes, config.Replays, config.HostTime = []int{1024}, 0, true
	config.hooks.wrapWeft = tamper(func(inner library, r *rig.Rank, w *workload, dst, src cftdev.Buffer) error {
		time.Sleep(delay)
		return inner.enqueue(r, w, dst, src)
	})
	results, output, err := runSweep(t, config)
	require.NoError(t, err)
	row := results.Rows[0]
	assert.GreaterOrEqual(t, best(row, report.SubjectWeft, report.OnHost).Median, report.Microseconds(delay))
	assert.Len(t, best(row, report.SubjectLaunch, report.OnHost).Repeats, params.Repeats)
	assert.Len(t, best(row, report.SubjectNCCL, report.OnHost).Repeats, params.Repeats)
	assert.Contains(t, output, "Weft - bare")
}

func TestAKernelBetweenCallsLeavesEveryResultRight(t *testing.T) {
	for _, between := range []string{params.BetweenEmpty, params.BetweenData} {
		config := comparisonConfig("works")
		config.Collective, config.Sizes, config.Unalign, config.Between = "allreduce,allgather", []int{8, 4100}, 1, between
		results, output, err := runSweep(t, config)
		require.NoError(t, err)
		for _, row := range results.Rows {
			assert.Equal(t, new(0), best(row, report.SubjectWeft, report.InPlace).Wrong)
		}
		assert.Equal(t, new(0), best(results.Rows[1], report.SubjectNCCL, report.OutOfPlace).Wrong)
		assert.Contains(t, output, "before each call")
	}
}

func TestTheKernelBetweenCallsKeepsWithinTheBuffers(t *testing.T) {
	memory, err := testdev.Shared(t).Alloc(cftdev.Uint8, 256)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, memory.Free()) })
	for _, c := range []struct{ from, to, first, units int }{{0, 64, 0, 4}, {1, 64, 16, 3}, {16, 47, 16, 1}, {17, 20, 32, 0}} {
		first, units := wholeUnits(memory.Slice(c.from, c.to))
		assert.EqualValues(t, memory.Ptr()+cftdev.Ptr(c.first), first, c)
		assert.EqualValues(t, c.units, units, c)
	}
}

func TestSingleCallsAreEachTimed(t *testing.T) {
	config := comparisonConfig("works")
	config.Sizes, config.Calls, config.Percentiles = []int{1024}, 3, true
	results, output, err := runSweep(t, config)
	require.NoError(t, err)
	for _, subject := range []string{report.SubjectWeft, report.SubjectNCCL} {
		series := best(results.Rows[0], subject, report.Single)
		assert.Equal(t, 3*params.Repeats, series.Samples)
		assert.Positive(t, series.P50)
		assert.GreaterOrEqual(t, series.P99, series.P50)
	}
	assert.Contains(t, output, "NCCL p99")

	times := make([]float64, 200)
	for i := range times {
		times[i] = float64(200 - i)
	}
	assert.Equal(t, []float64{100, 198, 200}, []float64{percentile(times, 50), percentile(times, 99), percentile(times[:14], 99)})
}

func TestLongOutputsAreCheckedThroughout(t *testing.T) {
	const elements = 1<<20 + 1000
	overwrite := func(first, step int) func(library) library {
		return tamper(func(inner library, r *rig.Rank, w *workload, dst, src cftdev.Buffer) error {
			err := inner.enqueue(r, w, dst, src)
			for at := first; err == nil && at < elements; at += step {
				err = cftdev.Upload(r.Stream, dst.Slice(at, at+1), []float32{0.5})
			}
			return err
		})
	}
	// A fault in every period leaves the output periodic.
	for want, fault := range map[string]func(library) library{"2": overwrite(elements-1, 1), "34": overwrite(5, reference.LongPeriod)} {
		config := smallConfig(allReduce)
		config.Devices, config.Ranks, config.Sizes = []string{testdev.Open(t).Info().ID}, 1, []int{4 * elements}
		config.hooks.wrapWeft = fault
		_, _, err := runSweep(t, config)
		assert.EqualError(t, err, "wrong elements in Weft's results: "+want)
	}
}

func TestLeadInsAreShortAtLargeSizes(t *testing.T) {
	w := testWorkload(t, allReduce, "float", "sum", 2, 0)
	w.Calls, w.Replays = 10, 1
	for bytes, want := range map[int]int{0: 10, 32 << 20: 10, 128 << 20: 4, 1 << 30: 1} {
		w.setSize(bytes)
		assert.Equal(t, want, w.leadInCalls(), bytes)
	}
}

func TestBesideCompute(t *testing.T) {
	testdev.RequireGPU(t)
	config := testConfig{Config: params.Config{Collective: allReduce, Ranks: 4, MaxCTAs: 4, Sizes: []int{1 << 20}, Replays: 1, BesideCompute: true}}
	results, output, err := runSweep(t, config)
	require.NoError(t, err)
	dev := results.Devices[0]
	assert.Equal(t, dev.Multiprocessors-4*dev.Ranks, dev.ComputeSMs)
	assert.Contains(t, output, "a compute-bound kernel fills")

	s := openSweep(t, config.Config)
	err = s.team.besideCompute(t.Context(), 50*time.Millisecond, func() error { return s.team.compute[0].stream.Sync(t.Context()) })
	assert.ErrorContains(t, err, "reached its limit of 50ms")
}

func TestComputeLeavesAnSMForEveryCTA(t *testing.T) {
	left, err := computeSMs(132, 8, 8)
	require.NoError(t, err)
	assert.Equal(t, 68, left)
	_, err = computeSMs(128, 8, 16)
	assert.ErrorContains(t, err, "give a lower --max-ctas")

	assert.Equal(t, "A=1 NCCL_CGA_CLUSTER_SIZE=0", strings.Join(withoutClusters([]string{"NCCL_CGA_CLUSTER_SIZE=4", "A=1"}), " "))
}

func testWorkload(t *testing.T, c string, dtype, op string, ranks, count int) *workload {
	t.Helper()
	w := &workload{Call: reference.Call{Ranks: ranks, Count: count}, Benchmark: c, TypeName: dtype, OpName: op, Calls: 1}
	require.NoError(t, w.resolve())
	return w
}

func TestRotationCoversTheCacheOrNeverRepeats(t *testing.T) {
	w := testWorkload(t, allReduce, "float", "sum", 2, 0)
	w.Calls, w.Unalign, w.RotationBytes = 100, 3, 100<<20
	for size := 4; size < w.RotationBytes; size *= 3 {
		w.setSize(size)
		slots := w.rotatingSlots()
		assert.True(t, slots == w.Calls || slots*w.slotBytes() >= w.RotationBytes, "%d bytes", size)
		assert.GreaterOrEqual(t, w.slotBytes(), size+3*4)
	}
	w.setSize(w.RotationBytes)
	assert.Zero(t, w.rotatingSlots())
}
