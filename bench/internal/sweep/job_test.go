package sweep

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/bench/internal/report"
	"github.com/weft-gpu/weft/bench/internal/rig"
	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/testutil/launchtest"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

const (
	rankCommand = "as-rank"
	dawdle      = 20 * time.Millisecond
)

// runRank is one process of a job in which rank 1 has a fault. It prints what Run returned.
func runRank(fault, path string) {
	config := smallConfig(allReduce)
	config.Devices, config.JSONPath = []string{testdev.Name()}, path
	config.hooks.wrapWeft = tamper(func(inner library, r *rig.Rank, w *workload, dst, src cftdev.Buffer) error {
		switch {
		case fault == "wrong":
			return corruptLastElement(inner).enqueue(r, w, dst, src)
		case r.Index != 1:
		case fault == "fails":
			return errors.New("made to fail")
		case fault == "slow": // after its call, which the other ranks do not wait for
			defer time.Sleep(dawdle)
		}
		return inner.enqueue(r, w, dst, src)
	})
	if fault == "differs" && os.Getenv("WEFT_RANK") == "1" {
		config.Sizes = []int{2048}
	}
	_, err := runWith(context.Background(), config.Config, config.hooks, io.Discard)
	fmt.Printf("%q\n", fmt.Sprint(err))
}

// runJob returns every rank's error as text, and the path that rank 0 saves to.
func runJob(t *testing.T, fault string) (problems []string, path string) {
	t.Helper()
	path = filepath.Join(t.TempDir(), "job.json")
	words := append(launchtest.Prefix(t, launchtest.WeftRun, 3), os.Args[0], rankCommand, fault, path)
	command := exec.CommandContext(t.Context(), words[0], words[1:]...)
	command.Stderr = os.Stderr
	output, err := command.Output()
	require.NoError(t, err)
	problems = strings.Split(strings.TrimSpace(string(output)), "\n")
	require.Len(t, problems, 3)
	return problems, path
}

func TestOneProcessFailsThemAll(t *testing.T) {
	for fault, want := range map[string]string{
		"wrong": "wrong elements in Weft's results: 2", "fails": "made to fail", "differs": `rank 1 has \"[2048]\"`,
	} {
		problems, path := runJob(t, fault)
		for _, problem := range problems {
			assert.Contains(t, problem, want)
		}
		if fault != "wrong" {
			assert.NoFileExists(t, path)
			continue
		}
		results, err := report.Load(path)
		require.NoError(t, err)
		assert.EqualError(t, report.Verdict(results), want, "one in each placement")
	}
}

func TestAJobsTimeIsItsSlowestProcess(t *testing.T) {
	problems, path := runJob(t, "slow")
	results, err := report.Load(path)
	require.NoError(t, err, problems)
	for _, series := range results.Rows[0].Series {
		// The sleep after the timed call comes before only rank 1's stop event.
		assert.Greater(t, series.Median, report.Microseconds(dawdle)/2)
	}
}
