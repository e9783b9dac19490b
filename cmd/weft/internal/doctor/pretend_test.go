package doctor

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cmd/weft/internal/precompile"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/testutil/fakecuda"
	"github.com/weft-gpu/weft/internal/transport"
	"github.com/weft-gpu/weft/topology"
)

const noNVRTC = "WEFT_NVRTC_LIB=/missing/libnvrtc.so"

var (
	hopper    = []string{"FAKE_CUDA_ISOLATED=-1", "FAKE_CUDA_ATTRIBUTE_132=0xff", "FAKE_CUDA_ATTRIBUTE_128=0xff"}
	blackwell = append(fakecuda.Blackwell(), "FAKE_CUDA_GPUS=3")
)

// lowerLayers leaves out those whose kernels the pretend driver cannot run.
func lowerLayers() Config {
	config := testConfig()
	config.Skip = []string{string(P2P), string(Operations), string(Algorithms)}
	return config
}

// on examines a pretend machine with some more settings, which last for the rest of the test.
func on(t *testing.T, machine []string, config Config, settings ...string) finishedRun {
	t.Helper()
	setenv(t, slices.Concat(machine, settings)...)
	return examine(t, config)
}

// Only the workers load the pretend driver, so each test can have a machine of its own.
func TestOnPretendGPUs(t *testing.T) {
	if testing.Short() {
		t.Skip("builds the pretend driver")
	}
	for _, name := range shownVariables {
		if strings.HasPrefix(name, "WEFT_") || strings.HasPrefix(name, "CUDA_") {
			t.Setenv(name, "")
			require.NoError(t, os.Unsetenv(name))
		}
	}
	setenv(t, append(fakecuda.Environment(t), nvmlVariable+"=nvswitch", "GORACE=atexit_sleep_ms=0")...)
	t.Setenv("PATH", t.TempDir()) // An installed weft would be tried as the helper.
	for name, test := range map[string]func(*testing.T){
		"a healthy Blackwell": healthyBlackwell, "one Hopper in a container": singleHopper, "no GPU": noGPU,
		"every reason against fabric": everyReason, "one reason against fabric": oneReason, "no IMEX": noIMEX,
		"broken software": brokenSoftware, "a hung driver": hungDriver, "missing GPUs": missingGPUs,
		"a GPU that does not open": closedGPU, "a link that is down": linkDown, "errors that rise": risingErrors,
		"a GPU that NVML has lost": lostGPU,
		"NVML that crashes":        crashingNVML, "lost writes": lostWrites, "no peer access": noPeerAccess,
		"multicast that does not bind": unboundMulticast, "fabric that crashes": crashingFabric, "fabric that hangs": hangingFabric,
		"a cached pass": cachedPass, "kernels that do nothing": idleKernels, "kernels that crash": crashingKernels,
		"a dead context": deadContext, "no time": noTime, "a bundle": bundleOnly,
		"a switch that adds narrow": narrowSwitch, "fabric that is slower": slowFabric, "a helper": helper,
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("WEFT_CACHE_DIR", t.TempDir())
			test(t)
		})
	}
	driver, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	assert.NotContains(t, string(driver), os.Getenv("WEFT_CUDA_LIB"), "the parent has loaded the driver")
}

func healthyBlackwell(t *testing.T) {
	v := on(t, fakecuda.Blackwell(), lowerLayers())
	v.all(Pass, Identity, Capabilities, Links, Transport, Counters)
	v.has(Transport, "fabric with multicast", Pass, `^\d+ transfers`)
	v.has(Identity, "NVML", Pass, "cuda:7 is nvidia-smi's GPU7, at PCI address 0001:a7:00.0")
	assert.Equal(t, "fabric with multicast and counted writes", v.Transport)
	assert.Subset(t, v.Versions, map[string]string{"cuda": "13.4", "nvrtc": "13.4"})
	for _, file := range [][]byte{v.Topology, v.TopologyAfter} {
		s, err := topology.Read(bytes.NewReader(file))
		require.NoError(t, err)
		assert.Len(t, s.Visible, 8)
	}

	config := lowerLayers()
	config.Transport, config.Devices = "mapped", []string{"cuda:5", "cuda:2", "cuda:5"}
	v = examine(t, config)
	v.has(Identity, "devices", Pass, "^2 ranks")
	v.has(Transport, "choice", Pass, "^mapped with multicast, forced")
	assert.NotContains(t, v.text, "fabric with")
}

func singleHopper(t *testing.T) {
	config := lowerLayers()
	config.Devices = []string{"cuda:0"}
	v := on(t, nil, config, "FAKE_CUDA_ATTRIBUTE_128=0xff", nvmlVariable+"=two-sockets")
	v.all(Pass, Identity, Capabilities, Transport)
	v.has(Identity, "devices", Pass, "^4 ranks share cuda:0")
	v.has(Capabilities, "mapped multicast", Pass, "attribute 132 is off", "there is one GPU")
	v.has(Links, "link health", Pass, "lists no NVLink that is up")
	v.has(Counters, "NVLink errors", Pass, "nothing to count")
	assert.Zero(t, v.Count(Fail))

	v = on(t, nil, config, nvmlVariable+"=", "CUDA_DEVICE_MAX_CONNECTIONS=1")
	v.has(Identity, "NVML", Unknown, "utility")
	v.has(Identity, "devices", Warn, "one hardware queue")
	v.all(Unknown, Links, Counters)
	assert.Equal(t, Warn, v.Status)
}

func noGPU(t *testing.T) {
	config := lowerLayers()
	v := on(t, nil, config, "FAKE_CUDA_INIT=100", "CUDA_VISIBLE_DEVICES=")
	v.has(Software, "driver", Warn, "reports no GPU", "Check CUDA_VISIBLE_DEVICES")
	v.has(Capabilities, "fabric", Warn, "architecture: there is no GPU", "compiler: ")
	v.has(Transport, "choice", Pass, "^cpu")
	v.all(Unknown, Links, Counters)
	assert.Equal(t, Warn, v.Status)

	config.GPUs, config.Transport = 1, "mapped"
	v = examine(t, config)
	v.has(Identity, "GPUs", Fail, "sees 0, and --gpus demands 1")
	v.has(Transport, "choice", Fail, "mapped")
}

func everyReason(t *testing.T) {
	v := on(t, hopper, lowerLayers())
	v.has(Capabilities, "fabric", Pass, "as expected", "architecture: sm_90 on every GPU", "driver: .*lacks cuLogicalEndpoint",
		"compiler: NVRTC is version 13.0", "IMEX: a fabric handle was refused on every GPU.*error 800")
	v.has(Transport, "choice", Pass, "^mapped with multicast\n")

	v = on(t, nil, lowerLayers(), "FAKE_CUDA_MAJOR=8", "FAKE_CUDA_VERSION=12000", "FAKE_CUDA_ATTRIBUTE_132=1")
	v.has(Capabilities, "mapped multicast", Pass, "architecture: sm_80", "driver: .*lacks cuMulticast", "132 is off on cuda:1, cuda:2")
	v.has(Software, "NVRTC", Warn, "later major version than the driver")
}

func oneReason(t *testing.T) {
	for setting, want := range map[string]string{
		"FAKE_CUDA_VERSION=13000":   "driver: .*came with CUDA 13.3",
		"FAKE_NVRTC_MINOR=0":        "compiler: NVRTC is version 13.0",
		"FAKE_CUDA_ATTRIBUTE_153=5": "device: attribute 153 is off on cuda:1:",
		"FAKE_CUDA_CLIQUE_2=4":      "clique: clique 74 has cuda:0, cuda:1; clique 75 has cuda:2",
	} {
		v := on(t, append(slices.Clone(blackwell), "FAKE_CUDA_CLIQUE_2=0"), lowerLayers(), setting)
		assert.Len(t, v.has(Capabilities, "fabric", Warn, want).Details, 1, setting)
		v.has(Transport, "choice", Warn, "fell back to mapped with multicast", "not fabric: ")
	}
}

func noIMEX(t *testing.T) {
	v := on(t, blackwell, lowerLayers(), "FAKE_CUDA_IMEX=3")
	v.has(Capabilities, "IMEX", Warn, "refused on cuda:2", "NVreg_CreateImexChannel0")
	v.has(Capabilities, "fabric", Warn, "unavailable between processes")
	v.has(Transport, "choice", Pass, "^fabric")
}

func brokenSoftware(t *testing.T) {
	v := on(t, blackwell, lowerLayers(), "WEFT_CACHE_DIR=/proc/none", "WEFT_NCCL_LIB=/missing/libnccl.so")
	v.has(Software, "kernel cache", Warn, "WEFT_CACHE_DIR")
	v.has(Software, "NCCL", Warn, "/missing/libnccl.so")
	assert.Equal(t, Warn, v.Status)

	v = on(t, nil, testConfig(), noNVRTC)
	v.has(Software, "NVRTC", Fail, "/missing/libnvrtc.so", "weft precompile")
	v.has(Capabilities, "fabric", Warn, "compiler: there is no NVRTC")
	v.all(Unknown, Transport, P2P, Operations, Algorithms)

	v = on(t, nil, testConfig(), "FAKE_CUDA_INIT=802")
	v.has(Software, "driver", Fail, "cuInit", "nvidia-fabricmanager")
	v.all(Pass, Links)
	v.all(Unknown, Capabilities, Transport, P2P, Operations, Algorithms)
}

func hungDriver(t *testing.T) {
	config := testConfig()
	config.Stall = 500 * time.Millisecond
	v := on(t, nil, config, "FAKE_CUDA_INIT=hangs")
	v.has(Software, "driver", Fail, "hung, and was killed after 1s")
	v.all(Unknown, Transport, Algorithms)
}

func missingGPUs(t *testing.T) {
	config := lowerLayers()
	config.GPUs = 4
	v := on(t, hopper, config)
	v.has(Identity, "GPUs", Fail, "sees 3, and --gpus demands 4")
	v.all(Pass, Transport)

	config.GPUs, config.Devices = 0, []string{"cuda:0", "cuda:3"}
	v = examine(t, config)
	v.has(Identity, "GPUs", Fail, "cuda:3 is not among them")
	v.all(Unknown, Capabilities, Transport)
}

func closedGPU(t *testing.T) {
	v := on(t, hopper, lowerLayers(), "FAKE_CUDA_FAIL=cuDevicePrimaryCtxRetain 46 2 0 0")
	v.has(Identity, "devices", Fail, "opening of cuda:GPU-a1", "exclusive mode")
	v.all(Unknown, Transport)
}

func linkDown(t *testing.T) {
	v := on(t, hopper, lowerLayers(), "FAKE_CUDA_GPUS=8", nvmlVariable+"=link-down")
	v.has(Links, "link health", Fail, `GPU\d: NVLink \d+ down`, "Xid")
}

func risingErrors(t *testing.T) {
	config := lowerLayers()
	v := on(t, hopper, config, nvmlVariable+"=nvswitch errors")
	v.all(Pass, Links)
	v.has(Counters, "NVLink errors", Fail, "GPU1: NVLink 4 has new errors: 7 replay")

	config.Devices = []string{"cuda:0", "cuda:2"}
	examine(t, config).all(Pass, Counters)

	v = on(t, nil, config, nvmlVariable+"=nvswitch fails")
	v.has(Counters, "NVLink errors", Fail, `GPU\\x1b\[2J is lost`)
}

func lostGPU(t *testing.T) {
	v := on(t, hopper, lowerLayers(), nvmlVariable+"=lost")
	v.has(Identity, "NVML", Fail, "GPU1 cannot be read")

	v = on(t, hopper, lowerLayers(), nvmlVariable+"=fails")
	v.has(Identity, "NVML", Warn)
	assert.Equal(t, Unknown, v.Status, "the links were not checked")
}

func crashingNVML(t *testing.T) {
	v := on(t, hopper, lowerLayers(), nvmlVariable+"=crashes", "WEFT_TOKEN=hunter2", "NVIDIA_API_KEY=hunter2", "CUDA_MODULE_LOADING=LAZY\x1b")
	v.has(Identity, "NVML", Fail, `during the reading of NVML.*exit status 127.*bell\\a`)
	v.all(Pass, Transport)
	var file strings.Builder
	require.NoError(t, v.WriteJSON(&file))
	for _, output := range []string{v.text, file.String()} {
		assert.NotRegexp(t, "hunter2|[\a\x1b]", output)
		assert.Regexp(t, `CUDA_MODULE_LOADING\W+LAZY\\+x1b`, output)
	}
	assert.Contains(t, v.text, "A libraries worker (exit status 127) printed:\n  | bell\\a token=\"\"\n")
}

func lostWrites(t *testing.T) {
	config := testConfig()
	config.Skip = []string{string(P2P)}
	on(t, hopper, lowerLayers(), "FAKE_CUDA_LOSE=writes 2 0").has(Transport, "choice", Warn, "fell back to mapped through host memory")

	v := on(t, hopper, config, "FAKE_CUDA_NO_PINNING=7")
	v.has(Transport, "mapped", Fail, "data was lost: a write from cuda:2 .* to cuda:0", "6 transfers passed before that", "ACS")
	v.has(Transport, "choice", Fail, "data was lost")
	v.all(Unknown, Operations, Algorithms)
	v.all(Pass, Counters)

	config = lowerLayers()
	config.Devices = []string{"cuda:1"}
	on(t, nil, config, "FAKE_CUDA_LOSE=writes 1 1").all(Fail, Transport)
}

func noPeerAccess(t *testing.T) {
	v := on(t, nil, testConfig(), "FAKE_CUDA_IDLE=1")
	v.has(Transport, "mapped through host memory", Pass, `^\d+ transfers`)
	v.has(Transport, "choice", Pass, "^mapped through host memory over PCIe", "cuda:0 .* has no peer access to cuda:2")
	v.has(Operations, "communicator", Pass, "through host memory")

	v = on(t, nil, testConfig(), "FAKE_CUDA_NO_PINNING=4")
	v.has(Transport, "choice", Fail, "cuda:0 .* has no peer access to cuda:2", "--device")
	v.has(P2P, "matrix", Fail, "rank 1 to rank 2: no-access")
}

func unboundMulticast(t *testing.T) {
	v := on(t, hopper, lowerLayers(), "FAKE_CUDA_FAIL=cuMulticastBindMem 401 4 0 0", "WEFT_SETUP_TIMEOUT=1s")
	v.has(Transport, "mapped with multicast", Warn, "set-up", "error 401", "fabricmanager")
	v.has(Transport, "choice", Warn, "fell back to mapped, which is less")

	v = on(t, blackwell, lowerLayers(), "FAKE_CUDA_FAIL=", "WEFT_SETUP_TIMEOUT=", "FAKE_CUDA_LOSE=counts 0 1")
	v.has(Transport, "fabric with counted writes", Fail, "counted write from cuda:0")
	v.has(Transport, "choice", Warn, "fell back to fabric with multicast,")
}

func narrowSwitch(t *testing.T) {
	on(t, hopper, lowerLayers()).has(Transport, "switch sums", Pass)
	v := on(t, hopper, lowerLayers(), "FAKE_CUDA_SUMS=float16")
	v.has(Transport, "switch sums", Warn, "no default")
	v.has(Transport, "choice", Pass, "^mapped with multicast", "not multimem for sums of 16-bit floats")
}

func slowFabric(t *testing.T) {
	library := func() string {
		return fakecuda.Rerun(t, "^TestAsAProgram$", slices.Concat(inherited(), []string{"DOCTOR_TEST_TASK=choose"})...)
	}
	v := on(t, blackwell, lowerLayers(), "FAKE_CUDA_TRIP_fabric=3000")
	v.has(Transport, "fabric", Pass, "3µs on fabric and 2µs on mapped")
	v.has(Transport, "choice", Pass, "^mapped with multicast, which is faster than fabric")
	require.Contains(t, library(), "chose mapped")

	on(t, nil, lowerLayers(), "FAKE_CUDA_TRIP_fabric=").has(Transport, "choice", Pass, "^fabric")
	assert.Contains(t, library(), "chose fabric", "the cached times are withdrawn")
}

func helper(t *testing.T) {
	binary, err := os.Executable()
	require.NoError(t, err)
	folder := t.TempDir()
	on(t, blackwell, lowerLayers(), "PATH="+folder).has(Transport, "helper", Pass, "not on PATH")
	require.NoError(t, os.Symlink(binary, filepath.Join(folder, "weft")))
	on(t, nil, lowerLayers()).has(Transport, "helper", Pass, "/weft probes fabric")
	on(t, nil, lowerLayers(), "WEFT_HELPER=/missing/weft").has(Transport, "helper", Warn, "/missing/weft")
}

func crashingFabric(t *testing.T) {
	config := lowerLayers()
	v := on(t, blackwell, config, "FAKE_CUDA_KERNEL=fabric crashes")
	c := v.has(Transport, "fabric", Fail, `crashed \(signal: killed\) and said: pretend fault`)
	assert.Regexp(t, "^a write from cuda:0 .* to cuda:0", c.During)
	v.has(Transport, "mapped", Pass)
	v.has(Transport, "choice", Warn, "fell back to mapped with multicast")
	assert.Equal(t, []string{"pretend fault"}, v.Workers[0].Output)

	config.Transport = "fabric"
	examine(t, config).has(Transport, "choice", Fail, "cannot use the fabric transport")
}

func hangingFabric(t *testing.T) {
	config := lowerLayers()
	config.Stall = 2 * time.Second
	v := on(t, blackwell, config, "FAKE_CUDA_KERNEL=fabric hangs")
	v.has(Transport, "fabric", Fail, "during a write from cuda:0.*hung")
	v.has(Transport, "choice", Warn, "fell back to mapped")
}

func cachedPass(t *testing.T) {
	library := func() string {
		return fakecuda.Rerun(t, "^TestAsAProgram$", slices.Concat(inherited(), []string{"DOCTOR_TEST_TASK=choose"})...)
	}
	setenv(t, blackwell...)
	require.Contains(t, library(), "chose fabric")
	setenv(t, "FAKE_CUDA_LOSE=fabric 1 2")
	require.Contains(t, library(), "chose fabric", "the pass is cached")

	v := examine(t, lowerLayers())
	v.has(Transport, "fabric", Fail, "data was lost")
	v.has(Transport, "choice", Warn, "fell back to mapped")
	assert.Contains(t, library(), "chose mapped", "the pass is withdrawn")
}

func idleKernels(t *testing.T) {
	v := on(t, hopper, testConfig(), "FAKE_CUDA_IDLE=1")
	v.all(Fail, P2P, Algorithms)
	v.has(Operations, "puts and gets", Fail, "^21 of 21 operations gave wrong results", "counted put by a thread: wrong result on rank 0")
	for _, suite := range []string{"reductions", "handoffs", "barriers", "full queues"} {
		v.has(Operations, suite, Fail, "gave wrong results")
	}
	v.has(Algorithms, "ring", Fail, "^45 of 45 calls", "ring AllReduce by protocol packet")
	v.has(Algorithms, "large team", Fail, "^36 of 36 calls")

	config := lowerLayers()
	config.Skip = []string{string(P2P), string(Operations)}
	on(t, blackwell, config, "FAKE_CUDA_GPUS=4").has(Algorithms, "multicast groups", Fail, "^18 of 18 calls")
	on(t, nil, config, "CUDA_DEVICE_MAX_CONNECTIONS=2").has(Algorithms, "large team", Unknown, "hardware queue each, and there are 8")
}

// The pretend driver aborts on a collective's kernel.
func crashingKernels(t *testing.T) {
	config := testConfig()
	config.Skip, config.Devices = []string{string(P2P), string(Operations)}, []string{"cuda:0", "cuda:1"}
	v := on(t, hopper, config)
	v.has(Algorithms, "communicator", Pass)
	v.has(Algorithms, "one-shot", Fail, "during one-shot AllReduce by protocol packet.*crashed.*pretend driver")
	v.has(Algorithms, "hierarchical", Fail, "during hierarchical AllReduce")
	v.all(Pass, Counters)
}

func deadContext(t *testing.T) {
	v := on(t, hopper, lowerLayers(), "FAKE_CUDA_FAIL=cuLaunchKernelEx 700 0 77 0")
	v.has(Transport, "mapped", Pass)
	v.has(Transport, "mapped with multicast", Fail, "a write from cuda:1 .* to cuda:2.*error 700", "5 transfers passed")
	v.has(Transport, "choice", Warn, "fell back to mapped")
}

func noTime(t *testing.T) {
	config := testConfig()
	config.Timeout = 2 * time.Second
	v := on(t, blackwell, config, "FAKE_CUDA_KERNEL=mapped hangs")
	assert.Equal(t, Unknown, v.Status)
	assert.Contains(t, v.text, "--timeout of 2s ran out")
	v.all(Unknown, Transport, P2P, Operations, Algorithms)
}

func bundleOnly(t *testing.T) {
	setenv(t, blackwell...)
	bundle := filepath.Join(t.TempDir(), "weft.bundle")
	fakecuda.Rerun(t, "^TestAsAProgram$", slices.Concat(inherited(), []string{"DOCTOR_TEST_TASK=" + bundle})...)
	config := testConfig()
	config.Skip, config.Devices = []string{string(Algorithms)}, []string{"cuda:0", "cuda:1"}
	v := on(t, nil, config, noNVRTC, "FAKE_CUDA_IDLE=1", "WEFT_KERNEL_BUNDLE="+bundle)
	v.has(Software, "NVRTC", Pass, `13.4 \(bundle\), from `+bundle)
	v.all(Pass, Capabilities, Transport)
	v.has(Operations, "communicator", Pass, "on fabric")
	v.has(Operations, "operations", Unknown, "bundle holds only")
	v.has(P2P, "matrix", Fail, "wrong data") // This shows that its kernels were found and ran.

	v = on(t, nil, config, "FAKE_CUDA_MAJOR=9")
	v.has(Transport, "mapped", Fail, "not sm_90", "weft precompile")
}

// inherited returns the variables that Rerun would drop.
func inherited() []string {
	return slices.DeleteFunc(os.Environ(), func(variable string) bool { return !strings.HasPrefix(variable, "WEFT_") })
}

// TestAsAProgram uses the pretend machine through the library, as a user's program would.
func TestAsAProgram(t *testing.T) {
	switch task := os.Getenv("DOCTOR_TEST_TASK"); task {
	case "":
		t.Skip("runs only as a child")
	case "choose":
		var devices []*device.Device
		for _, name := range []string{"cuda:0", "cuda:1", "cuda:2"} {
			d, err := device.Open(name)
			require.NoError(t, err)
			devices = append(devices, d)
		}
		_, choice, err := transport.Open(t.Context(), devices, 0)
		require.NoError(t, err)
		t.Log("chose", choice.Mode)
	default:
		bundle, err := precompile.Build(t.Context(), precompile.Request{Archs: []int{100}, Say: func(string) {}})
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(task, bundle, 0o600))
	}
}
