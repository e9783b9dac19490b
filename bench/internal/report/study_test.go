package report

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/bench/internal/params"
)

func summary(t *testing.T, sweeps ...*Results) string {
	t.Helper()
	studies, err := Pool(sweeps...)
	require.NoError(t, err)
	return printed(func(r *Printer) {
		for _, study := range studies {
			require.NoError(t, study.Summarize(r.Out))
		}
	})
}

func TestSummaryPoolsRankCounts(t *testing.T) {
	four := sharedGPUResults(
		madeUpRow(1<<10, map[string]float64{"weft": 2, "nccl-plain": 32, "nccl-wide": 16, "floor-1x": 1}),
		madeUpRow(256<<20, map[string]float64{"weft": 1000, "nccl-plain": 2000, "nccl-wide": 500, "floor-2x": 800}),
	)
	two := sharedGPUResults(madeUpRow(4<<20, map[string]float64{"weft": 10, "nccl-plain": 20}))
	two.Config.Ranks = 2
	two.Rows[0].Series = append(two.Rows[0].Series,
		Series{Subject: SubjectWeft, Mode: string(OnHost), Median: 4.5}, Series{Subject: SubjectLaunch, Mode: string(OnHost), Median: 3.75})
	output := summary(t, four, two)
	for _, want := range []string{
		"Measured on Test GPU; mapped transport; graph replay; back to back; symmetric buffers",
		"2 ranks sharing one GPU (CTA budget 32), 4 ranks sharing one GPU",
		"NCCL best / Weft 1 KiB to 4 MiB 2 4.00 2.00 8.00 0 2.00 float sum, 2 ranks, 4194304 B\n",
		"NCCL best / Weft all 3 2.00 2.00 2.00 1 0.50 float sum, 4 ranks, 268435456 B\n",
		"NCCL plain / Weft all 3 4.00 ",
		"Weft / floor from 256 MiB 1 1.25 - 1.25 1 1.25 ",
		"above a bare launch, over 1 rows: median 0.75 us",
	} {
		assert.Contains(t, output, want)
	}
}

func TestOnlyLikeSweepsArePooled(t *testing.T) {
	sweep := func(change func(*Results)) *Results {
		r := sharedGPUResults(madeUpRow(1<<10, map[string]float64{"weft": 2}))
		change(r)
		return r
	}
	usual := sweep(func(r *Results) { r.path = "a.json" })
	for want, change := range map[string]func(*Results){
		"Other [2J GPU":           func(r *Results) { r.Devices[0].Name = "Other\x1b[2J\nGPU" },
		"no graph":                func(r *Results) { r.Config.Replays = 0 },
		"plain buffers":           func(r *Results) { r.Config.PlainBuffers = true },
		"algorithm ring":          func(r *Results) { r.Config.Algorithm = "ring" },
		"beside a compute kernel": func(r *Results) { r.Config.BesideCompute = true },
		"an empty kernel before":  func(r *Results) { r.Config.Between = params.BetweenEmpty },
		"; tuned;":                func(r *Results) { r.Tuning.Table = "1f" },
		"INCOMPLETE":              func(r *Results) { r.Failures = map[string]string{SubjectNCCLWide: "died"} },
		"results not checked":     func(r *Results) { r.Rows[0].Series[0].Wrong = nil },
	} {
		output := summary(t, usual, sweep(change))
		assert.Equal(t, 2, strings.Count(output, "Measured on"), want)
		assert.Contains(t, output, want)
	}
	_, err := Pool(usual, sweep(func(r *Results) { r.path = "b.json" }))
	assert.EqualError(t, err, "b.json: rows[0]: allreduce float sum at 1024 bytes on 4 ranks sharing one GPU is also in a.json")
	_, err = Pool(sweep(func(r *Results) { r.Rows[0].Series[0].Wrong = new(3) }))
	assert.ErrorContains(t, err, "3 elements were wrong")
}

const savedSweep = `{
  "format": "weft-bench", "version": 1,
  "config": {"collective": "allreduce", "ranks": 2, "max_ctas": 8},
  "devices": [{"name": "Test GPU"}],
  "transport": {"name": "mapped"},
  "rows": [{"bytes": 8, "count": 2, "dtype": "float", "op": "sum", "root": -1,
    "series": [{"subject": "weft", "mode": "out-of-place", "median_us": 2.5}]}]
}`

func loadText(t *testing.T, text string) (*Results, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "r.json")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return Load(path)
}

func TestEditedFilesLoadTheSame(t *testing.T) {
	want, err := loadText(t, savedSweep)
	require.NoError(t, err)
	assert.Equal(t, 2.5, want.Rows[0].best(SubjectWeft, OutOfPlace).Median)
	for name, text := range map[string]string{
		"BOM and CRLF": "\ufeff" + strings.ReplaceAll(savedSweep, "\n", "\r\n"),
		"UTF-16":       "\xff\xfe" + strings.Join(strings.Split(savedSweep, ""), "\x00") + "\x00",
		"upper case":   strings.ToUpper(savedSweep),
	} {
		got, err := loadText(t, text)
		require.NoError(t, err, name)
		assert.Equal(t, want.Rows, got.Rows, name)
	}
}

func TestDamagedFilesAreRefusedWithTheirPlace(t *testing.T) {
	with := func(from, to string) string { return strings.Replace(savedSweep, from, to, 1) }
	for want, text := range map[string]string{
		"line 1, column 1: unexpected end":               "",
		"line 3, column 12: unexpected end":              savedSweep[:54],
		"line 8, column 2: invalid character":            savedSweep + "}",
		`its format is "": want "weft-bench"`:            "{}",
		`its format is "weft-p2p"`:                       with("weft-bench", "weft-p2p"),
		"it has version 2":                               with(`"version": 1`, `"version": 2, "new": 1`),
		"line 6, column 24: rows.bytes: want int":        with(`"bytes": 8`, `"bytes": "8"`),
		`line 7, column 60: unknown key "median"`:        with("median_us", "median"),
		"config.ranks: 0 is not from 1 to 16":            with(`"ranks": 2`, `"ranks": 0`),
		"devices[0].name: it is empty":                   with("Test GPU", ""),
		"started: want a time":                           with(`"version": 1`, `"version": 1, "started": "today"`),
		"devices: their number: 0":                       with(`{"name": "Test GPU"}`, ""),
		`rows[0].dtype: unknown value "../x"`:            with("float", "../x"),
		"rows[0].series[0].median_us: -2.5 is not":       with("2.5", "-2.5"),
		`rows[0].series[0].subject: unknown value "wft"`: with(`"weft"`, `"wft"`),
		"rows[0].series: weft out-of-place is missing":   with("out-of", "in"),
		"it is larger than 16 MiB":                       savedSweep + strings.Repeat(" ", maxFileBytes),
	} {
		_, err := loadText(t, text)
		assert.ErrorContains(t, err, "r.json: "+want)
	}
}
