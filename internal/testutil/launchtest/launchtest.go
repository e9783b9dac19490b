// Package launchtest gives tests the command lines of real launchers.
//
// A test binary that imports it also serves as "weft run", so that it needs neither Go nor a weft binary.
package launchtest

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/job/launch"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// The launchers, named as in launch.Job.
const (
	WeftRun  = "weft run"
	MPIRun   = "mpirun"
	Torchrun = "torchrun"
)

// Launchers lists every launcher that Prefix knows.
func Launchers() []string { return []string{WeftRun, MPIRun, Torchrun} }

// Prefix returns the words to put before a program and its arguments to start one job of n ranks on this host.
// If the launcher is not installed, it skips the test through testdev.
func Prefix(t testing.TB, launcher string, n int) []string {
	t.Helper()
	testdev.RequireNative(t)
	ranks := strconv.Itoa(n)
	switch launcher {
	case WeftRun:
		self, err := os.Executable()
		require.NoError(t, err)
		return []string{self, runArgument, ranks}
	case MPIRun:
		path := find(t, testdev.MPIRun)
		version, err := exec.CommandContext(t.Context(), path, "--version").CombinedOutput()
		require.NoError(t, err, "%s", version)
		if !strings.Contains(string(version), "Open MPI") {
			return []string{path, "-n", ranks}
		}
		// Left alone, Open MPI confines each rank to one core.
		return []string{path, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", ranks}
	case Torchrun:
		// Unlike --standalone, this works where the host's own name does not resolve.
		return []string{
			find(t, testdev.Torchrun), "--nnodes=1", "--nproc-per-node=" + ranks,
			"--master-addr=127.0.0.1", "--master-port=" + freePort(t), "--no-python",
		}
	}
	t.Fatalf("unknown launcher %q: want one of %q", launcher, Launchers())
	return nil
}

// find returns the path of a launcher, or skips the test. The need has the same name as the program.
func find(t testing.TB, need string) string {
	t.Helper()
	path, err := exec.LookPath(need)
	if err != nil {
		testdev.Skip(t, need, err.Error())
	}
	return path
}

func freePort(t testing.TB) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	_, port, err := net.SplitHostPort(listener.Addr().String())
	require.NoError(t, errors.Join(err, listener.Close()))
	return port
}

const runArgument = "launchtest-weft-run"

func init() {
	if len(os.Args) < 3 || os.Args[1] != runArgument {
		return
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	ranks, _ := strconv.Atoi(os.Args[2]) // Run refuses 0.
	err := launch.Run(launch.Config{
		Ranks: ranks, Command: os.Args[3:], Grace: launch.DefaultGrace,
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, Signals: signals,
	})
	if err == nil {
		os.Exit(0)
	}
	fmt.Fprintln(os.Stderr, err)
	if failed, ok := errors.AsType[*launch.ExitError](err); ok {
		os.Exit(failed.Status)
	}
	os.Exit(1)
}
