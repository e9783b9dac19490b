package main

import (
	"encoding/xml"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// svgText returns the text of a picture, which must be well formed.
func svgText(t *testing.T, path string) string {
	t.Helper()
	markup, err := os.ReadFile(path)
	require.NoError(t, err)
	var picture struct {
		Text []string `xml:"g>text"`
	}
	require.NoError(t, xml.Unmarshal(markup, &picture))
	return strings.Join(picture.Text, "\n")
}

func TestChartsFromASweepAndFromItsFiles(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, line := range []string{"-g 1 -J 1.json -b 1000 -e 1000", "-g 3 -J 3.json -b 8 -e 8K -f 32"} {
		status, _, stderr := execute(t.Context(), "bench allreduce,allgather --device cpu -n 1 --floor --plot "+line)
		require.Zero(t, status, stderr)
	}
	assert.Contains(t, svgText(t, "1-allgather-float-bandwidth.svg"), "1 rank on the CPU")
	assert.FileExists(t, "3.csv")

	const hostile = "<script>&amp; $x_$"
	for _, path := range []string{"1.json", "3.json"} {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		edited := strings.Replace(string(text), `"name": "`, `"name": "\u0000`+hostile, 1)
		require.NoError(t, os.WriteFile(path, []byte(edited), 0o600))
	}
	status, stdout, stderr := execute(t.Context(), "bench report 3.json 1.json --plot --plot-prefix both")
	require.Zero(t, status, stderr)
	assert.Regexp(t, `Weft / floor +1 KiB to 4 MiB +1 `, stdout)
	text := svgText(t, "both-allreduce-float-sum-latency.svg")
	for _, want := range []string{hostile, "cpu transport", "1 rank on the CPU", "3 ranks on the CPU", "Weft", "Floor", "1 KiB"} {
		assert.Contains(t, text, want)
	}
	assert.NotContains(t, text, "NCCL", "what was not measured is not drawn")
}

func TestBadReports(t *testing.T) {
	t.Chdir(t.TempDir())
	for line, want := range map[string]string{
		"bench report":                                    "between 1 and 64",
		"bench report absent.json":                        "absent.json: no such file",
		"bench report .":                                  "is a directory",
		"bench allreduce --plot-prefix x":                 "without --plot",
		"bench allreduce --plot --plot-prefix absent/x":   "--plot: cannot write in absent",
		"bench allreduce,scan --device cpu":               `collective: unknown value "scan"`,
		"bench allreduce, allgather":                      "commas and no spaces",
		"bench allreduce --device cpu --host-time -G 1":   "--cudagraph 0",
		"bench allreduce,reduce --device cpu --fast -b 8": "unknown flag: --fast",
	} {
		assertRefused(t, line, want)
	}
}
