package main

import (
	"encoding/json"
	"flag"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cmd/weft/internal/planview"
	"github.com/weft-gpu/weft/collectives/plan"
)

var redraw = flag.Bool("redraw", false, "rewrite the manual's pictures of plans")

func planOutput(t *testing.T, line string) string {
	t.Helper()
	status, stdout, stderr := execute(t.Context(), "plan "+line)
	require.Zero(t, status, "%s: %s", line, stderr)
	return stdout
}

func readManual(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("..", "..", name))
	require.NoError(t, err)
	return string(text)
}

func TestPlanPrintsStepsBytesAndVerdict(t *testing.T) {
	text := planOutput(t, "allreduce -g 72 -b 1M --algo tree --steps 3")
	assert.Regexp(t, `(?m)^Exchanges +12,`, text)
	assert.Regexp(t, `(?m)^  a rank sends +1.5 MiB +2 MiB +1.972 MiB +1.01$`, text)
	assert.Regexp(t, `(?m)^Planning +[\d.]+ ms\nVerdict +proved`, text)
	excerpt := regexp.MustCompile("(?s)```\n(  step 1.*?)```").FindStringSubmatch(readManual(t, "docs/plan.md"))
	require.NotNil(t, excerpt)
	assert.Contains(t, text, excerpt[1])
}

func TestPlanFlagsReachThePlanner(t *testing.T) {
	const layered = "allreduce -g 12 --algo hierarchical --group-size 4 "
	for line, want := range map[string]string{
		"AllGather -g 3 -b 100 -d half":                        "AllGather, 3 ranks, 96 B of float16\n",
		"reducescatter -o max --algo multimem -d int32":        "int32, max\n",
		"broadcast -r 5 --algo ring":                           "Rank 5 sends 1 MiB and receives 0 B",
		"reduce -r 2 --algo tree":                              "Rank 2 sends 0 B and receives 1 MiB",
		"alltoall -b 8M":                                       "Rank 0 sends 7 MiB",
		"barrier":                                              "Exchanges  0",
		"allreduce -g 1 -b 0":                                  "1 rank, 0 B",
		"allreduce --algo two-shot --protocol bulk":            "bulk protocol, direct",
		"allreduce --algo two-shot --protocol bulk -R 0":       "bulk protocol, through scratch space",
		"allreduce --algo ring --protocol counted --in-place":  "reduced by red",
		"allreduce --algo multimem":                            "The switch reduces",
		"allreduce --algo multimem --deterministic":            "reduced in registers",
		"allreduce -b 32K --max-ctas 64":                       "one-shot AllReduce",
		"allreduce -b 32K --max-ctas 1":                        "two-shot AllReduce",
		"allreduce -g 3 --steps all":                           "Rank 2 sends",
		layered + "--inner ring --outer tree":                  "ring inside groups and tree across",
		layered + "--multicast group":                          "multimem inside groups",
		"allreduce -g 12 -b 3M --algo two-shot --group-size 4": "a group sends           16 MiB      16 MiB         4 MiB            4.00",
	} {
		assert.Contains(t, planOutput(t, line), want, line)
	}
	assert.NotContains(t, planOutput(t, "allreduce --steps none"), "step 0")
}

func TestPlanWritesAFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "plan.json")
	require.Empty(t, planOutput(t, "allgather -g 5 --steps all --format json -O "+path))
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	var report struct {
		Version   int
		Proved    bool
		Schedules []struct{ Rank int }
	}
	require.NoError(t, json.Unmarshal(text, &report))
	assert.Equal(t, 1, report.Version)
	assert.True(t, report.Proved)
	assert.Len(t, report.Schedules, 5)
}

func TestARejectedPlanIsShownAndFails(t *testing.T) {
	p, err := plan.New(plan.Request{Collective: plan.AllReduce, Algorithm: plan.TwoShot, Ranks: 3})
	require.NoError(t, err)
	p.Sets = 1
	report, err := planview.New(p, planview.Call{}, 0)
	require.NoError(t, err)
	f := &planFlags{format: formatFlag{name: "text"}, given: func(string) bool { return false }}
	write, err := f.writer()
	require.NoError(t, err)
	var out strings.Builder
	require.ErrorAs(t, f.deliver(report, write, &out), new(*plan.Error))
	assert.Contains(t, out.String(), "REJECTED: plan: rank 0, step 0:")
}

func TestBadPlanCommandLines(t *testing.T) {
	for line, want := range map[string]string{
		"":                                   "name one collective",
		"allreduce reduce":                   "name one collective",
		"scan":                               `unknown collective "scan"`,
		"allreduce -g 0":                     "--ngpus",
		"allreduce -g 1025":                  "--ngpus",
		"allreduce -b 2000G":                 "--minbytes",
		"allreduce -d quad":                  "--datatype",
		"allreduce -o mean":                  "--op",
		"reduce -r 8":                        "--root",
		"allreduce -R 3":                     "--local_register",
		"allreduce --algo star":              "--algo",
		"allreduce --protocol pigeon":        "--protocol",
		"allreduce --inner ring":             "--inner: has no effect",
		"allreduce --group-size 3":           "--group-size",
		"allreduce --group-size 0":           "--group-size",
		"allreduce --multicast rack":         "--multicast",
		"allreduce --multicast group":        "needs --group-size",
		"allreduce --max-ctas 0":             "--max-ctas",
		"allreduce --max-ctas 257":           "want 1 to 256",
		"allreduce --steps 8":                "--steps",
		"allreduce -g 257 --steps all":       "at most 256",
		"allreduce --steps 1 --format svg":   "--steps: has no effect",
		"allreduce --format png":             "--format",
		"allreduce --output=":                "--output",
		"allreduce -O " + t.TempDir():        "--output",
		"allreduce --algo hierarchical":      "needs groups",
		"alltoall --algo ring":               "there is no ring AllToAll",
		"reduce --algo ring --deterministic": "not deterministic",
	} {
		assertRefused(t, "plan "+line, want)
	}
}

func TestTheManualsPicturesAreCurrent(t *testing.T) {
	manual := readManual(t, "docs/algorithms.md")
	commands := regexp.MustCompile(`(?m)^weft plan (.*) -O docs/(img/\S+)$`).FindAllStringSubmatch(manual, -1)
	require.NotEmpty(t, commands)
	require.Len(t, commands, strings.Count(manual, "](img/"))
	for _, command := range commands {
		picture, name := planOutput(t, command[1]), command[2]
		if *redraw {
			require.NoError(t, os.WriteFile(filepath.Join("..", "..", "docs", name), []byte(picture), 0o666))
		}
		assert.Contains(t, manual, "]("+name+")")
		assert.Equal(t, readManual(t, "docs/"+name), picture, "run: go test ./cmd/weft -run Pictures -redraw")
	}
}
