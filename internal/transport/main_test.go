package transport_test

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/testutil/fakecuda"
	"github.com/weft-gpu/weft/internal/transport"
)

var (
	mapped          = device.Mode{Transport: device.Mapped}
	mappedMulticast = device.Mode{Transport: device.Mapped, Multicast: true}
	mappedPCIe      = device.Mode{Transport: device.Mapped, PCIe: true}
	inHost          = device.Mode{Transport: device.Mapped, Host: true, PCIe: true}
	fabric          = device.Mode{Transport: device.Fabric}
	fabricCounted   = device.Mode{Transport: device.Fabric, Counted: true}
	fabricMulticast = device.Mode{Transport: device.Fabric, Multicast: true}
	fabricWithBoth  = device.Mode{Transport: device.Fabric, Multicast: true, Counted: true}
)

const (
	auto     device.Transport = 0
	mebibyte                  = 1 << 20
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestOnPretendGPUs(t *testing.T) {
	if fakecuda.Active() {
		t.Skip("already running on them")
	}
	blackwell := slices.Concat(fakecuda.Environment(t), fakecuda.Blackwell(), []string{"GORACE=atexit_sleep_ms=0"})
	// Several groups mostly sleep, so all run at once and not just as many as t.Parallel allows.
	var groups sync.WaitGroup
	defer groups.Wait()
	for _, group := range []string{"Choice", "Fault", "Heap", "StallOf", "Stall[^O]", "Shared", "Findings"} {
		groups.Go(func() {
			t.Run(group, func(t *testing.T) { t.Log(fakecuda.Rerun(t, "^TestPretend"+group, blackwell...)) })
		})
	}
	t.Run("Addresses", func(t *testing.T) {
		fakecuda.Rerun(t, "^TestPretendAddresses", append(slices.Clone(blackwell), "FAKE_CUDA_GIB=1674")...) // nine ranks of an NVL72 to a GPU
	})
	// A process reads these once, when it loads its libraries.
	for variable, want := range map[string]string{
		"FAKE_CUDA_VERSION=13000":                   "chose mapped with multicast.*fabric: .*lacks cuLogicalEndpointGetLimits, which came with CUDA 13.3",
		"FAKE_CUDA_VERSION=13030":                   `chose fabric with multicast and counted writes, 32 bits, past \[\]`,
		"FAKE_CUDA_WITHOUT=cuLogicalEndpointUnbind": "chose mapped with multicast.*lacks cuLogicalEndpointUnbind",
		"FAKE_CUDA_VERSION=12000":                   "chose mapped,.*mapped with multicast: .*lacks cuMulticastGetGranularity",
		"FAKE_NVRTC_MINOR=0":                        "chose mapped with multicast.*fabric: NVRTC is version 13.0",
		"FAKE_CUDA_GIB=180":                         "chose fabric with multicast and counted writes, 38 bits",
	} {
		t.Run(variable, func(t *testing.T) {
			require.Regexp(t, want, fakecuda.Rerun(t, "^TestPretendMachine$", append(slices.Clone(blackwell), variable)...))
		})
	}
}

func TestPretendMachine(t *testing.T) {
	pretend(t)
	heap, choice := mustOpen(t, transport.Open, gpus(t, 0, 1), auto)
	t.Logf("chose %v, %d bits, past %v", choice.Mode, heap.Endpoints().Shift, choice.Skipped)
}

// pretend gives a test an empty cache and some settings, each NAME=VALUE, and checks that it leaks nothing.
func pretend(t *testing.T, settings ...string) {
	t.Helper()
	if !fakecuda.Active() {
		t.Skip("TestOnPretendGPUs runs it")
	}
	t.Setenv("WEFT_CACHE_DIR", t.TempDir())
	for _, setting := range settings {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
	t.Cleanup(func() { require.Zero(t, fakecuda.Resources(t), "leaked") })
}

// gpus returns a rank per ordinal.
func gpus(t *testing.T, ordinals ...int) (devices []*device.Device) {
	t.Helper()
	opened := map[int]*device.Device{}
	for _, ordinal := range ordinals {
		if opened[ordinal] == nil {
			d, err := device.Open(fmt.Sprintf("cuda:%d", ordinal))
			require.NoError(t, err)
			t.Cleanup(func() { require.NoError(t, d.Close()) })
			opened[ordinal] = d
		}
		devices = append(devices, opened[ordinal])
	}
	return devices
}

// mustOpen also checks that the heap is fresh and of the chosen mode.
func mustOpen(t *testing.T, open transport.Opener, devices []*device.Device, forced device.Transport) (*device.Heap, transport.Choice) {
	t.Helper()
	heap, choice, err := open(t.Context(), devices, forced)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, heap.Close()) })
	require.Equal(t, choice.Mode, heap.Endpoints().Mode)
	buffers, err := heap.Alloc(device.Uint8, 5*mebibyte)
	require.NoError(t, err)
	number, offset, _ := heap.Locate(buffers[0], 0)
	require.Equal(t, []int64{1, 0}, []int64{int64(number), offset})
	return heap, choice
}

func refusal(t *testing.T, open transport.Opener, devices []*device.Device, forced device.Transport) error {
	t.Helper()
	heap, _, err := open(t.Context(), devices, forced)
	require.Error(t, err)
	require.Nil(t, heap)
	return err
}
