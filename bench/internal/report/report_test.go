package report

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/weft-gpu/weft/bench/internal/params"
	"github.com/weft-gpu/weft/bench/internal/rig"
	"github.com/weft-gpu/weft/collectives/plan"
)

// madeUpRow has a series per entry of times. A subject that ends in "/r" is rotating.
func madeUpRow(bytes int, times map[string]float64) Row {
	row := Row{Collective: "allreduce", Bytes: bytes, Count: bytes / 4, DType: "float", Op: "sum", Root: params.NoRoot}
	for name, time := range times {
		series := Series{Subject: name, Mode: string(OutOfPlace), Median: time, Wrong: new(0)}
		if subject, ok := strings.CutSuffix(name, "/r"); ok {
			series.Subject, series.Mode = subject, string(Rotating)
		}
		row.Series = append(row.Series, series)
	}
	return row
}

func sharedGPUResults(rows ...Row) *Results {
	return &Results{
		Config:    params.Config{Ranks: 4, Replays: 1, MaxCTAs: 32, NCCL: &params.NCCLConfig{Library: "/lib\n1 2 3"}},
		Devices:   []rig.Device{{ID: "cuda:0", Name: "Test GPU", Arch: 90}},
		Transport: Transport{Name: "mapped", Skipped: []string{"fabric: too old"}},
		Versions:  map[string]string{"nccl": "2.32.3"},
		Rows:      rows,
	}
}

// printed returns what print writes, with runs of spaces made single.
func printed(write func(*Printer)) string {
	var out strings.Builder
	write(&Printer{Out: &out})
	var lines []string
	for line := range strings.Lines(out.String()) {
		lines = append(lines, strings.Join(strings.Fields(line), " "))
	}
	return strings.Join(lines, "\n") + "\n"
}

func TestHeaderStatesTheConditions(t *testing.T) {
	results := sharedGPUResults()
	results.Devices[0].Multiprocessors, results.Devices[0].ComputeSMs = 132, 68
	output := printed(func(r *Printer) { r.Header(results, "a GPU is present") })
	assert.NotRegexp(t, `(?m)^[^#]`, output, "a line break in a path stays a comment")
	for _, want := range []string{
		"Test GPU, sm_90", "a GPU is present", "Transport mapped; emulated multicast", "fabric: too old", "4 ranks sharing one GPU", "device events",
		"graph replay (-G 1) of 100 calls (10 from 32 MiB)", "32 per rank", "symmetric (-R 2)", "nccl 2.32.3", "Tuning no table",
		"kernel fills 68 of the 132 SMs of cuda:0",
	} {
		assert.Contains(t, output, want)
	}
}

func TestHeaderSaysWhenMultimemIsEmulated(t *testing.T) {
	results := sharedGPUResults()
	header := func() string { return printed(func(r *Printer) { r.Header(results, "") }) }
	assert.NotContains(t, header(), "multicast is emulated")
	results.Config.Algorithm = "multimem"
	assert.Contains(t, header(), "multicast is emulated")

	c := &results.Config
	c.Algorithm, c.Protocol, c.GroupSize, c.Inner, c.Outer, c.Deterministic = "hierarchical", "bulk", 2, "multimem", "ring", true
	assert.Contains(t, header(), "algorithm hierarchical, protocol bulk, groups of 2, inner multimem, outer ring, deterministic\n")
	assert.Contains(t, header(), "multicast is emulated")
	results.Transport.Multicast = true
	assert.Contains(t, header(), "multicast is emulated", "a group has no multicast of its own")
	c.Algorithm, c.Inner, c.Outer = "multimem", "auto", "auto"
	assert.NotContains(t, header(), "multicast is emulated")
}

func TestBandwidthColumns(t *testing.T) {
	row := madeUpRow(1_000_000, map[string]float64{SubjectWeft: 10})
	row.Series = append(row.Series, Series{Subject: SubjectWeft, Mode: string(InPlace), Median: 20, Wrong: new(3)})
	for c, want := range map[plan.Collective]string{
		plan.AllReduce: "10.00 100.00 150.00 0 20.00 50.00 75.00 3\n# Out of bounds values : 3 FAILED\n# Avg bus bandwidth : 112.5\n",
		plan.AllGather: "10.00 100.00 75.00 0 20.00 50.00 37.50 3\n# Out of bounds values : 3 FAILED\n# Avg bus bandwidth : 56.25\n",
		plan.AllToAll:  "10.00 100.00 75.00 0 20.00 50.00 37.50 3\n",
		plan.Broadcast: "10.00 100.00 100.00 0 20.00 50.00 50.00 3\n",
		plan.Reduce:    "10.00 100.00 100.00 0 20.00 50.00 50.00 3\n",
	} {
		assert.Contains(t, printed(func(r *Printer) {
			r.Row(&row, c.BusFactor(4))
			r.Closing(sharedGPUResults(row))
		}), want)
	}
}

func TestComparisonTable(t *testing.T) {
	results := sharedGPUResults(
		madeUpRow(1<<10, map[string]float64{
			"weft": 2, "nccl-plain": 16, "nccl-windows": 8, "nccl-wide": 9, "floor-1x": 1.5, "floor-2x": 1.6,
			"weft/r": 3, "nccl-plain/r": 27, "nccl-wide/r": 30,
		}),
		madeUpRow(128<<20, map[string]float64{
			"weft": 400, "nccl-plain": 800, "nccl-windows": 500, "nccl-wide": 400, "floor-1x": 399, "floor-2x": 390, "copy": 300,
		}),
		madeUpRow(0, map[string]float64{"weft": 1}),
	)
	output := printed(func(r *Printer) { r.Tables(results) })
	assert.NotRegexp(t, `(?m)^[^#]`, output)
	for _, want := range []string{
		"# 1024 float sum -1 2.00 8.00 windows 4.00 16.00 8.00 0 1.50 - 3.00 27.00 9.00\n",
		"# 134217728 float sum -1 400.0 400.0 wide 1.00= 800.0 2.00 0 390.0 300.0 400.0 400.0 1.00=\n",
		"WARNING: at 134217728 bytes of float the floor takes 30% longer",
		"all sizes (2 measured): best 2.00, plain 4.00, rotating 3.00",
		"1 KiB to 4 MiB (1 measured): best 4.00, plain 8.00, rotating 9.00",
	} {
		assert.Contains(t, output, want)
	}

	results.Rows = append(results.Rows, madeUpRow(256<<20, map[string]float64{"weft": 1}))
	assert.Contains(t, printed(func(r *Printer) { r.Tables(results) }), "all sizes (3 measured): best -, plain -")
}

func TestTies(t *testing.T) {
	assert.True(t, tied(1, 1.19))
	assert.False(t, tied(1, 1.21))
	assert.True(t, tied(100, 96))
	assert.False(t, tied(100, 94))
}

func TestMedian(t *testing.T) {
	assert.InDelta(t, 3, Median([]float64{9, 1, 3, 100, 2}), 0)
}

func TestBoundsTable(t *testing.T) {
	results := sharedGPUResults(madeUpRow(64<<20, map[string]float64{"weft": 900, "floor-1x": 500, "copy": 600}))
	results.Config.NCCL, results.Config.Floor = nil, true
	assert.Contains(t, printed(func(r *Printer) { r.Tables(results) }), "# 67108864 float sum -1 900.0 500.0 1.80 600.0 1.50\n")
}

func TestHeaderAndConditionsLabelSharedGPUs(t *testing.T) {
	results := sharedGPUResults()
	alone := results.conditions()
	results.Job = &rig.Job{Launcher: "srun", Processes: 3, Hosts: 2, Ranks: []rig.Place{
		{Host: "a", Device: "cuda:0", SharesGPU: true, MPS: true}, {Host: "a", Device: "cuda:0", SharesGPU: true}, {Host: "b", Device: "cuda:1"},
	}}
	results.Transport.Warnings = []string{"they take turns"}
	header := printed(func(r *Printer) { r.Header(results, "") })
	for _, line := range []string{
		"3 processes on 2 hosts, one rank each, started by srun", `cuda:0 on "a", sharing the GPU under MPS`,
		`cuda:0 on "a", sharing the GPU without MPS`, `cuda:1 on "b"`, "they take turns",
	} {
		assert.Contains(t, header, line+"\n")
	}
	assert.NotContains(t, alone, "process")
	assert.Contains(t, results.conditions(), "a process per rank, on 2 hosts; time-sliced without MPS")
}
