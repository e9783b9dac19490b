// Package fakecuda runs tests against a pretend CUDA driver, so that the GPU backend's logic is exercised on
// machines without a GPU. It shows that Weft follows the driver's rules as modelled here, and no more.
//
// The pretend driver's memory is mmap's, its streams make progress only when they are queried, and the kernels
// it can run are package probe's and package links'. It aborts the process on a call without the right context,
// a wrong struct, order, alignment or clique, an access to memory that is not mapped, granted or bound, an
// atomic on a link that has none, or anything left over when the last context is released. It also stands in for NVRTC.
// It runs out of addresses at nine tenths of 128 TiB.
//
// These variables describe the machine. Those with a star are read once; a test may change the others.
//
//	FAKE_CUDA_GPUS*          2 to 8 (3)
//	FAKE_CUDA_ISOLATED       the GPU without peer access (2)
//	FAKE_CUDA_PCIE           a bit mask of the GPUs whose links to their peers have no native atomics (none)
//	FAKE_CUDA_NO_PINNING     a bit mask of the GPUs that cannot reach registered memory at its host address (none)
//	FAKE_CUDA_MAJOR, _MINOR  the compute capability (9.0)
//	FAKE_CUDA_GIB*           each GPU's memory (2)
//	FAKE_CUDA_VERSION*       the driver's, which decides its entry points (13000)
//	FAKE_CUDA_WITHOUT*       an entry point that it lacks all the same
//	FAKE_NVRTC_MINOR*        0 or 4, for NVRTC 13.0 or 13.4 (0)
//	FAKE_NVML_INIT*          the status that nvmlInit returns, in a process started with [NVML]
//	FAKE_CUDA_ATTRIBUTE_n    a bit mask of the GPUs with attribute 86, 128, 132, 133 or 153 to 156 (none)
//	FAKE_CUDA_CLIQUE_n       a bit mask of the GPUs in a second clique of type n (none)
//	FAKE_CUDA_IMEX           a bit mask of the GPUs on which fabric handles really work (none)
//	FAKE_CUDA_DOMAIN         a bit mask of the GPUs in a second NVLink domain (none)
//	FAKE_CUDA_MULTICASTS     how many multicast objects and endpoints the switch has room for (128)
//	FAKE_CUDA_BIND_MIB       the alignment of bindings (2)
//	FAKE_CUDA_ENDPOINT_MIB   the largest endpoint (4 TiB)
//	FAKE_CUDA_TRIP_transport the nanoseconds of a round trip on "fabric" or "mapped" (2000)
//	FAKE_CUDA_INIT*          the status that cuInit returns, or "hangs"
//	FAKE_CUDA_QUEUES         the CUDA_DEVICE_MAX_CONNECTIONS that the driver must see ("" for unset)
//
// These break it, as does [Inject].
//
//	FAKE_CUDA_NEVER_READY    "unicast" or "multicast" endpoints
//	FAKE_CUDA_LOSE           "WHAT FROM TO": writes, reads, counts, multicast, or all of fabric or mapped
//	FAKE_CUDA_SUMS           "float16" or "bfloat16", which the switch then adds at that width, or "zero" for wrong sums
//	FAKE_CUDA_FLUSH          "float16", "bfloat16" or "float32", whose subnormals the switch then takes for zero
//	FAKE_CUDA_CONFINED       1 refuses to import another GPU's memory, as where a cgroup hides that GPU
//	FAKE_CUDA_KERNEL         "fabric" or "mapped", and then what a link check does: "stalls" on the GPU,
//	                         "hangs" the calling thread or "crashes" the process
//	FAKE_CUDA_IDLE           1 makes every other kernel load and end at once, having done nothing
package fakecuda

import (
	"cmp"
	"crypto/sha256"
	"embed"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/renameio/v2"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/testutil/probe"
	"github.com/weft-gpu/weft/internal/testutil/testdev/reexec"
	"github.com/weft-gpu/weft/internal/transport/links"
)

//go:embed testdata
var testdata embed.FS

const activeVariable = "FAKE_CUDA"

// Active reports whether this process was started with Environment.
func Active() bool { return os.Getenv(activeVariable) != "" }

// Environment builds the pretend driver and returns the variables that make a process use it.
func Environment(t testing.TB) []string {
	t.Helper()
	library := build(t, "driver.cc")
	for _, version := range []string{"13.0", "13.4"} {
		require.NoError(t, os.Symlink(library, filepath.Join(filepath.Dir(library), "libnvrtc-builtins.so."+version)))
	}
	return []string{
		activeVariable + "=1",
		"WEFT_CUDA_LIB=" + library,
		"WEFT_NVRTC_LIB=" + library,
		"WEFT_CACHE_DIR=" + t.TempDir(),
		"WEFT_TEST_DEVICE=cuda:0",
	}
}

// Blackwell returns what to add to Environment for eight sm_100 GPUs that have everything.
func Blackwell() []string {
	return []string{
		"FAKE_CUDA_GPUS=8", "FAKE_CUDA_ISOLATED=-1", "FAKE_CUDA_MAJOR=10", "FAKE_CUDA_VERSION=13040", "FAKE_NVRTC_MINOR=4",
		"FAKE_CUDA_ATTRIBUTE_132=0xff", "FAKE_CUDA_ATTRIBUTE_153=0xff", "FAKE_CUDA_ATTRIBUTE_154=0xff",
		"FAKE_CUDA_ATTRIBUTE_155=0xff", "FAKE_CUDA_ATTRIBUTE_156=0xff", "FAKE_CUDA_ATTRIBUTE_128=0xff", "FAKE_CUDA_IMEX=0xff",
	}
}

// NVML returns what to add to Environment for a pretend NVML, which knows only of atomics.
func NVML(t testing.TB) string {
	t.Helper()
	library := build(t, "driver.cc")
	require.NoError(t, os.Rename(library, filepath.Join(filepath.Dir(library), "libnvidia-ml.so.1")))
	return "LD_LIBRARY_PATH=" + filepath.Dir(library) + ":" + os.Getenv("LD_LIBRARY_PATH")
}

// OldLibrary builds a driver library that has cuInit and nothing else.
func OldLibrary(t testing.TB) string {
	t.Helper()
	return build(t, "old.cc")
}

func build(t testing.TB, file string) string {
	t.Helper()
	compiler := strings.Fields(cmp.Or(strings.TrimSpace(os.Getenv("CXX")), "g++"))
	if _, err := exec.LookPath(compiler[0]); err != nil {
		t.Skipf("needs %s to build the pretend driver", compiler[0])
	}
	dir := t.TempDir()
	sources, err := fs.Sub(testdata, "testdata")
	require.NoError(t, err)
	require.NoError(t, os.CopyFS(dir, sources))
	require.NoError(t, os.CopyFS(dir, probe.Headers()))
	require.NoError(t, os.CopyFS(dir, links.Headers()))
	compiler = append(compiler, "-std=c++17", "-Wall", "-shared", "-fPIC", file)
	library, kept := filepath.Join(dir, "libcuda.so.1"), keptPath(t, dir, compiler)
	if object, err := os.ReadFile(kept); err == nil {
		require.NoError(t, os.WriteFile(library, object, 0o700))
		return library
	}
	compile := exec.CommandContext(t.Context(), compiler[0], append(compiler[1:], "-o", library)...)
	compile.Dir = dir
	output, err := compile.CombinedOutput()
	require.NoError(t, err, "%s", output)
	if object, err := os.ReadFile(library); err == nil && kept != "" && os.MkdirAll(filepath.Dir(kept), 0o700) == nil {
		_ = renameio.WriteFile(kept, object, 0o600) // The next test can build it again.
	}
	return library
}

// keptPath returns where the result of a command on the sources in dir is kept, or "" if the user has no cache.
// A build takes seconds, and many packages' tests need the same one.
func keptPath(t testing.TB, dir string, command []string) string {
	t.Helper()
	cache, err := os.UserCacheDir()
	if err != nil {
		return ""
	}
	version, err := exec.CommandContext(t.Context(), command[0], "-v").CombinedOutput()
	require.NoError(t, err, "%s", version)
	key, sources := fmt.Appendf(version, "%q", command), os.DirFS(dir)
	require.NoError(t, fs.WalkDir(sources, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		text, err := fs.ReadFile(sources, name)
		key = fmt.Appendf(key, "%q%q", name, text)
		return err
	}))
	return filepath.Join(cache, "weft-test", fmt.Sprintf("%x.so", sha256.Sum256(key)))
}

// Rerun runs the tests that match pattern in a new process of this test binary, requires them to pass and
// returns their output. The process inherits none of Weft's or CUDA's settings, only those in environment.
func Rerun(t testing.TB, pattern string, environment ...string) string {
	t.Helper()
	child := reexec.Command(t, "-test.v", "-test.timeout=2m", "-test.run="+pattern)
	child.Env = append(slices.DeleteFunc(os.Environ(), func(variable string) bool {
		return strings.HasPrefix(variable, "WEFT_") || strings.HasPrefix(variable, "CUDA_")
	}), environment...)
	output, err := child.CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Contains(t, string(output), "--- PASS", "no test ran")
	return string(output)
}
