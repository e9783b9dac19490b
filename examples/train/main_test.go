package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/examples/internal/lm"
	"github.com/weft-gpu/weft/examples/internal/lm/lmtest"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/job/launch"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

const (
	rankArgument = "as-rank"
	steps        = 24
)

// A rank's arguments are a folder for process ids, the rank to kill, and then train's own.
func TestMain(m *testing.M) {
	if len(os.Args) < 4 || os.Args[1] != rankArgument {
		os.Exit(m.Run())
	}
	own := strconv.Itoa(collectives.FromEnv().Rank())
	var out io.Writer = os.Stdout
	if _, err := os.Stat(filepath.Join(os.Args[2], own)); own == "0" && err != nil { // A replacement kills nobody.
		out = &killer{pidFile: filepath.Join(os.Args[2], os.Args[3])}
	}
	err := os.WriteFile(filepath.Join(os.Args[2], own), []byte(strconv.Itoa(os.Getpid())), 0o600)
	if err == nil {
		err = run(context.Background(), os.Args[4:], out)
	}
	if err != nil {
		log.Fatal(err)
	}
}

// killer is rank 0's output. It kills a rank after step 15, so the moment does not depend on speed.
type killer struct {
	pidFile string
	done    bool
}

func (k *killer) Write(line []byte) (int, error) {
	n, err := os.Stdout.Write(line)
	if !k.done && bytes.HasPrefix(line, []byte("step 15 ")) {
		k.done = true
		_ = os.Setenv("CXX", "no-compiler") // Going on must build nothing.
		text, _ := os.ReadFile(k.pidFile)
		pid, err := strconv.Atoi(string(text))
		if err != nil || syscall.Kill(pid, syscall.SIGKILL) != nil {
			log.Fatalf("cannot kill process %q", text)
		}
	}
	return n, err
}

func arguments(t *testing.T, model string, more ...string) []string {
	return append([]string{
		"-device", testdev.Name(), "-text", lmtest.TextFile(t), "-model", model, "-steps", strconv.Itoa(steps),
		"-width", "8", "-batch", "20", "-rate", "0.02", "-save-every", "10", "-log-every", "1",
	}, more...)
}

func train(t *testing.T, model string, more ...string) string {
	var out strings.Builder
	require.NoError(t, run(t.Context(), arguments(t, model, more...), &out))
	return out.String()
}

func newPath(t *testing.T) string { return filepath.Join(t.TempDir(), "model") }

// losses returns the latest loss that was printed for each step.
func losses(output string) []float64 {
	curve := make([]float64, steps)
	for line := range strings.Lines(output) {
		var step int
		var loss float64
		if _, err := fmt.Sscanf(line, "step %d loss %g", &step, &loss); err == nil {
			curve[step-1] = loss
		}
	}
	return curve
}

func TestTrainingFollowsOneFallingCurve(t *testing.T) {
	want := losses(train(t, newPath(t), "-ranks", "1"))
	require.InDelta(t, 5.545, want[0], 0.1, "an untrained model guesses among 256 bytes")
	require.Less(t, want[steps-1], want[0]/2)
	const rounding = 2e-4

	t.Run("on three ranks, and going on with two", func(t *testing.T) {
		model := newPath(t)
		first, second := train(t, model, "-ranks", "3", "-steps", "13"), train(t, model, "-ranks", "2")
		assert.Contains(t, second, "from step 13")
		assert.InDeltaSlice(t, want, losses(first+second), rounding)
	})

	for i, c := range []struct {
		victim, grow       string
		tolerate, restarts int
		then               string
	}{
		{"0", "1m", 0, 1, "on 4 ranks"},
		{"2", "1m", 0, 1, "on 4 ranks"},
		{"0", "0s", 1, 0, "on 3 ranks"},
		{"2", "0s", 1, 1, "on 3 ranks"}, // The replacement is never let in.
		{"2", "1h", 1, 0, `without replacements: .*has ended.*on 3 ranks`},
	} {
		t.Run(fmt.Sprintf("when rank %s of four processes is killed, with %d restarts", c.victim, c.restarts), func(t *testing.T) {
			if (*device.Device)(testdev.Shared(t)).MPS() {
				t.Skip("killing a client of MPS leaves the others undefined")
			}
			if testing.Short() && i > 0 {
				t.Skip("one kill is enough with -short")
			}
			self, err := os.Executable()
			require.NoError(t, err)
			model := newPath(t)
			var out strings.Builder
			require.NoError(t, launch.Run(launch.Config{
				Ranks: 4, Tolerate: c.tolerate, Restarts: c.restarts, Grace: launch.DefaultGrace, Stdout: &out, Stderr: os.Stderr,
				Command: append([]string{self, rankArgument, t.TempDir(), c.victim}, arguments(t, model, "-grow", c.grow)...),
			}))
			assert.Regexp(t, `(?s)on 4 ranks .* from step 0\n.*`+c.then+` [^\n]* from step 10\n`, out.String())
			assert.InDeltaSlice(t, want, losses(out.String()), rounding)
			saved, err := lm.Load(model)
			require.NoError(t, err)
			assert.Equal(t, steps, saved.Step)
		})
	}
}

func TestBadSettingsAreRefusedAndOverwriteNothing(t *testing.T) {
	other, notes := newPath(t), lmtest.TextFile(t)
	require.NoError(t, lm.Untrained(lm.Shape{Context: 4, Width: 2, Hidden: 8, Blocks: 2}, 1).Save(other))
	for _, c := range [][3]string{
		{"-text", "", "usage"},
		{"-text", newPath(t), "no such file"},
		{"-ranks", "0", "-ranks is 0"},
		{"-batch", "1", "-batch is 1"},
		{"-steps", "0", "-steps is 0"},
		{"-save-every", "0", "-save-every is 0"},
		{"-grow", "-1s", "-grow is -1s"},
		{"-rate", "NaN", "-rate is NaN"},
		{"-width", "100000", "Width:100000"},
		{"-model", other, "match -width and -blocks"},
		{"-model", notes, "not a model"},
		{"-model", filepath.Join(newPath(t), "model"), "saving"},
	} {
		assert.ErrorContains(t, run(t.Context(), arguments(t, newPath(t), c[0], c[1]), io.Discard), c[2])
	}
	text, err := os.ReadFile(notes)
	require.NoError(t, err)
	assert.Contains(t, string(text), lmtest.Sentence)
}
