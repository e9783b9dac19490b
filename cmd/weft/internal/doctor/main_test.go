package doctor

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/topology"
)

const (
	workerArgument = "doctor-worker"
	// nvmlVariable lists what stands in for each reading of NVML: a file of topology/testdata, "errors", "lost", "fails"
	// or "crashes".
	nvmlVariable = "DOCTOR_TEST_NVML"
)

func TestMain(m *testing.M) {
	if !slices.Contains(os.Args, workerArgument) {
		os.Exit(m.Run())
	}
	if err := serve(pretendNVML(strings.Fields(os.Getenv(nvmlVariable)))); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func pretendNVML(readings []string) func([]string) (*topology.Snapshot, error) {
	return func(visible []string) (*topology.Snapshot, error) {
		if len(readings) == 0 {
			return nil, topology.ErrNoDriver
		}
		reading := readings[0]
		readings = readings[min(1, len(readings)-1):]
		switch reading {
		case "fails":
			return nil, errors.New("GPU\x1b[2J is lost")
		case "lost":
			const lost = "GPU1 cannot be read"
			if len(visible) > 0 {
				return nil, errors.New(lost)
			}
			return &topology.Snapshot{GPUs: []topology.GPU{{}}, Pairs: [][]topology.Pair{{{Path: topology.Self}}}, Warnings: []string{lost}}, nil
		case "crashes":
			fmt.Fprintf(os.Stderr, "bell\a token=%q\n", os.Getenv("WEFT_TOKEN"))
			os.Exit(127)
		}
		s, err := topology.Load(filepath.Join("../../../../topology/testdata", strings.Replace(reading, "errors", "nvswitch", 1)+".json"))
		if err != nil {
			return nil, err
		}
		if reading == "errors" {
			s.GPUs[1].NVLinks[4].Errors["replay"] += 7
		}
		s.Visible = nil
		for ordinal, id := range visible {
			s.Visible = append(s.Visible, topology.Device{ID: id, GPU: ordinal})
		}
		return s, nil
	}
}

func testConfig() Config {
	return Config{Devices: []string{"auto"}, Transport: "auto", Timeout: 10 * time.Minute, Stall: 2 * time.Minute, Worker: []string{workerArgument}}
}

// finishedRun is a run's report and printed text.
type finishedRun struct {
	*Report
	t    *testing.T
	text string
}

func examine(t *testing.T, config Config) finishedRun {
	t.Helper()
	var text strings.Builder
	report, err := Run(t.Context(), config, &text)
	require.NoError(t, err)
	t.Log(text.String())
	return finishedRun{report, t, text.String()}
}

// has requires a check, and that its text matches each pattern.
func (v finishedRun) has(layer Layer, name string, status Status, patterns ...string) Check {
	v.t.Helper()
	i := slices.IndexFunc(v.Checks, func(c Check) bool { return c.Layer == layer && c.Name == name && c.Status == status })
	require.NotEqual(v.t, -1, i, "no check %q of layer %s is %s", name, layer, status)
	c := v.Checks[i]
	for _, pattern := range patterns {
		assert.Regexp(v.t, pattern, strings.Join(slices.Concat([]string{c.Summary}, c.Details, []string{c.Fix}), "\n"))
	}
	return c
}

// all requires that each layer has checks, all of one status.
func (v finishedRun) all(status Status, layers ...Layer) {
	v.t.Helper()
	for _, layer := range layers {
		checks := slices.DeleteFunc(slices.Clone(v.Checks), func(c Check) bool { return c.Layer != layer })
		assert.NotEmpty(v.t, checks, layer)
		for _, c := range checks {
			assert.Equal(v.t, status, c.Status, "%s: %s", layer, c.Name)
		}
	}
}

func setenv(t *testing.T, settings ...string) {
	for _, setting := range settings {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
}
