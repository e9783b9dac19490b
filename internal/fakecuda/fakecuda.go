// Package fakecuda runs tests against a pretend CUDA driver, so that the GPU backend's logic is exercised on
// machines without a GPU. It shows that Weft follows the driver's rules as modelled here, and no more.
//
// The pretend driver has three GPUs, of which the last has no peer access. Its memory is mmap's, its streams
// make progress only when they are queried, and the one kernel it can run is package probe's. It aborts the
// process on a call without the right context, an access to unmapped or ungranted memory, or anything left
// over when the last context is released. It also stands in for NVRTC.
package fakecuda

import (
	"embed"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/probe"
)

//go:embed testdata
var testdata embed.FS

const activeVariable = "FAKE_CUDA"

// Active reports whether this process was started with Environment.
func Active() bool { return os.Getenv(activeVariable) != "" }

// Environment builds the pretend driver and returns the variables that make a process use it. A test may
// add FAKE_CUDA_INIT, the status that cuInit returns; FAKE_CUDA_MAJOR, the compute capability; and
// FAKE_CUDA_QUEUES, the CUDA_DEVICE_MAX_CONNECTIONS that the driver must see ("" for unset).
func Environment(t testing.TB) []string {
	t.Helper()
	library := build(t, "driver.cc")
	require.NoError(t, os.Symlink(library, filepath.Join(filepath.Dir(library), "libnvrtc-builtins.so.13.0")))
	return []string{
		activeVariable + "=1",
		"WEFT_CUDA_LIB=" + library,
		"WEFT_NVRTC_LIB=" + library,
		"WEFT_CACHE_DIR=" + t.TempDir(),
		"WEFT_TEST_DEVICE=cuda:0",
	}
}

// OldLibrary builds a driver library that has cuInit and nothing else.
func OldLibrary(t testing.TB) string {
	t.Helper()
	return build(t, "old.cc")
}

func build(t testing.TB, file string) string {
	t.Helper()
	if _, err := exec.LookPath("g++"); err != nil {
		t.Skip("needs g++ to build the pretend driver")
	}
	dir := t.TempDir()
	sources, err := fs.Sub(testdata, "testdata")
	require.NoError(t, err)
	require.NoError(t, os.CopyFS(dir, sources))
	require.NoError(t, os.CopyFS(dir, probe.Headers()))
	library := filepath.Join(dir, "libcuda.so.1")
	compile := exec.CommandContext(t.Context(), "g++", "-std=c++17", "-Wall", "-shared", "-fPIC",
		"-o", library, filepath.Join(dir, file))
	output, err := compile.CombinedOutput()
	require.NoError(t, err, "%s", output)
	return library
}

// Rerun runs the tests that match pattern in a new process of this test binary, requires them to pass and
// returns their output. The process inherits none of Weft's or CUDA's settings, only those in environment.
func Rerun(t testing.TB, pattern string, environment ...string) string {
	t.Helper()
	binary, err := os.Executable()
	require.NoError(t, err)
	child := exec.CommandContext(t.Context(), binary, "-test.v", "-test.timeout=2m", "-test.run="+pattern)
	child.Env = append(slices.DeleteFunc(os.Environ(), func(variable string) bool {
		return strings.HasPrefix(variable, "WEFT_") || strings.HasPrefix(variable, "CUDA_")
	}), environment...)
	output, err := child.CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Contains(t, string(output), "--- PASS", "no test ran")
	return string(output)
}
