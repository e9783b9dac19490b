package transport_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/testutil/fakecuda"
	"github.com/weft-gpu/weft/internal/testutil/probe"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
	"github.com/weft-gpu/weft/internal/transport"
)

type machine struct {
	settings []string
	ranks    []int // four GPUs if nil
	forced   device.Transport
	want     device.Mode // zero for an error
	why      string      // matches the skipped modes, or the error
}

func set(settings ...string) []string { return settings }

func (m machine) check(t *testing.T) {
	pretend(t, m.settings...)
	if m.ranks == nil {
		m.ranks = []int{0, 1, 2, 3}
	}
	devices := gpus(t, m.ranks...)
	if m.want == (device.Mode{}) {
		err := refusal(t, transport.NewOpener(), devices, m.forced)
		require.ErrorIs(t, err, device.ErrUnavailable)
		require.Regexp(t, m.why, err)
		return
	}
	_, choice := mustOpen(t, transport.NewOpener(), devices, m.forced)
	require.Equal(t, m.want, choice.Mode, "%v", choice.Skipped)
	require.Regexp(t, m.why, fmt.Sprint(choice.Skipped))
}

func TestPretendChoiceFollowsTheHardware(t *testing.T) {
	const none = `^\[\]$`
	for name, m := range map[string]machine{
		"eight GPUs":    {ranks: []int{7, 6, 5, 4, 3, 2, 1, 0}, want: fabricWithBoth, why: none},
		"sm_103":        {settings: set("FAKE_CUDA_MINOR=3"), want: fabricWithBoth, why: none},
		"forced fabric": {forced: device.Fabric, want: fabricWithBoth, why: none},
		"forced mapped": {forced: device.Mapped, want: mappedMulticast, why: none},
		"forced cpu":    {forced: device.CPU, why: "cpu transport needs the cpu device"},
		"sm_90":         {settings: set("FAKE_CUDA_MAJOR=9"), want: mappedMulticast, why: `^\[fabric: cuda:0 .* is sm_90`},
		"sm_120":        {settings: set("FAKE_CUDA_MAJOR=12"), want: mappedMulticast, why: "fabric: .*sm_12x"},
		"sm_121 forced": {settings: set("FAKE_CUDA_MAJOR=12", "FAKE_CUDA_MINOR=1"), forced: device.Fabric, why: "fabric transport: .*sm_12x"},
		"no endpoints":  {settings: set("FAKE_CUDA_ATTRIBUTE_153=0xfb"), want: mappedMulticast, why: "fabric: cuda:2 .*attribute 153"},
		"no multicast":  {settings: set("FAKE_CUDA_ATTRIBUTE_154=0xfd"), want: fabricCounted, why: "with multicast: cuda:1 .*attribute 154"},
		"no counting":   {settings: set("FAKE_CUDA_ATTRIBUTE_155=0"), want: fabricMulticast, why: "counted writes: cuda:0 .*attribute 155"},
		"no own access": {settings: set("FAKE_CUDA_ATTRIBUTE_156=0"), want: fabricWithBoth, why: none},
		"no switch":     {settings: set("FAKE_CUDA_ATTRIBUTE_132=7"), forced: device.Mapped, want: mapped, why: "cuda:3 .*attribute 132"},
		"sm_80's path":  {settings: set("WEFT_MAPPED_PATH=sm80"), forced: device.Mapped, want: mapped, why: "WEFT_MAPPED_PATH"},
		"shared GPU":    {ranks: []int{0, 1, 1}, want: fabricCounted, why: "ranks 1 and 2 share cuda:1"},
		"one rank":      {ranks: []int{0}, want: fabricCounted, why: "at least 2 ranks"},
		"shared GPU without own access": {
			settings: set("FAKE_CUDA_ATTRIBUTE_156=0"), ranks: []int{0, 0}, want: mapped, why: "attribute 156.*ranks 0 and 1 share",
		},
		"two endpoint cliques":  {settings: set("FAKE_CUDA_CLIQUE_2=0xc"), want: mappedMulticast, why: "cuda:0 .*clique 74 and cuda:2 .*clique 75"},
		"two multicast cliques": {settings: set("FAKE_CUDA_CLIQUE_3=8"), want: fabricCounted, why: "multicast endpoint clique"},
		"two pointer cliques":   {settings: set("FAKE_CUDA_CLIQUE_1=8"), forced: device.Mapped, want: mapped, why: "multicast clique"},
		"coarse bindings":       {settings: set("FAKE_CUDA_BIND_MIB=32"), want: fabricWithBoth, why: none},
		"coarse multicast":      {settings: set("FAKE_CUDA_BIND_MIB=32"), forced: device.Mapped, want: mappedMulticast, why: none},
		"small endpoints":       {settings: set("FAKE_CUDA_ENDPOINT_MIB=100"), want: fabricWithBoth, why: none},
		"useless endpoints":     {settings: set("FAKE_CUDA_ENDPOINT_MIB=1"), want: mappedMulticast, why: "less than one binding"},
		"only endpoints":        {settings: set("FAKE_CUDA_ISOLATED=2"), want: fabricWithBoth, why: none},
		"no peer access":        {settings: set("FAKE_CUDA_ISOLATED=2"), forced: device.Mapped, want: inHost, why: "mapped: .*no peer access"},
		"a host with atomics": {
			settings: set("FAKE_CUDA_ISOLATED=2", "FAKE_CUDA_ATTRIBUTE_86=0xff"), forced: device.Mapped, want: device.Mode{Transport: device.Mapped, Host: true},
		},
		"one GPU on PCIe": {settings: set("FAKE_CUDA_PCIE=8", "FAKE_CUDA_ATTRIBUTE_132=0"), forced: device.Mapped, want: mappedPCIe},
		"PCIe out of use": {settings: set("FAKE_CUDA_PCIE=16", "FAKE_CUDA_ATTRIBUTE_132=0"), forced: device.Mapped, want: mapped},
		"forced PCIe":     {settings: set("WEFT_MAPPED_PATH=pcie"), ranks: []int{0, 0}, want: mappedPCIe},
		"forced host":     {settings: set("WEFT_MAPPED_PATH=host"), ranks: []int{0, 0}, want: inHost, why: "WEFT_MAPPED_PATH"},
		"no way at all": {
			settings: set("FAKE_CUDA_ISOLATED=2", "FAKE_CUDA_MAJOR=9", "FAKE_CUDA_NO_PINNING=2"),
			why:      "fabric transport: .*sm_90.*mapped transport: .*no peer access.*host memory transport: cuda:1 .*attribute 91",
		},
	} {
		t.Run(name, m.check)
	}
}

func TestPretendChoiceNamesABrokenLink(t *testing.T) {
	const oneToTwo = `from cuda:1 \(GPU-a1[^ ]* to cuda:2 \(GPU-a2`
	for name, m := range map[string]machine{
		"lost writes":          {settings: set("FAKE_CUDA_LOSE=writes 1 2"), want: inHost, why: "mapped: .*data was lost: a write " + oneToTwo},
		"the other direction":  {settings: set("FAKE_CUDA_LOSE=writes 2 1"), forced: device.Mapped, want: inHost, why: "a write from cuda:2 .* to cuda:1 "},
		"lost reads":           {settings: set("FAKE_CUDA_LOSE=reads 3 0"), forced: device.Mapped, want: inHost, why: "a read by cuda:3 .* from cuda:0 .*wrong data"},
		"a link out of use":    {settings: set("FAKE_CUDA_LOSE=writes 1 4"), want: fabricWithBoth},
		"only on fabric":       {settings: set("FAKE_CUDA_LOSE=fabric 1 2"), want: mappedMulticast, why: " fabric: .*" + oneToTwo},
		"only on forced":       {settings: set("FAKE_CUDA_LOSE=fabric 1 2"), forced: device.Fabric, why: "fabric transport: .*" + oneToTwo},
		"lost counts":          {settings: set("FAKE_CUDA_LOSE=counts 1 2"), want: fabricMulticast, why: "counter is 16, not 32: a counted write " + oneToTwo},
		"lost multicast":       {settings: set("FAKE_CUDA_LOSE=multicast 1 2"), want: fabricCounted, why: "multicast write " + oneToTwo},
		"lost mapped replicas": {settings: set("FAKE_CUDA_LOSE=multicast 1 2"), forced: device.Mapped, want: mapped, why: "multicast write " + oneToTwo},
		"crash": {
			settings: set("FAKE_CUDA_KERNEL=fabric crashes"), want: mappedMulticast, why: `crashed \(signal: killed\) and said "pretend fault"`,
		},
		"forced crash": {settings: set("FAKE_CUDA_KERNEL=fabric crashes"), forced: device.Fabric, why: "probe process crashed"},
		// A check on these would crash.
		"one GPU needs no check": {settings: set("FAKE_CUDA_KERNEL=mapped crashes"), ranks: []int{1, 1}, forced: device.Mapped, want: mapped},
	} {
		t.Run(name, m.check)
	}
}

func TestPretendStallsAreBounded(t *testing.T) {
	const brief = "WEFT_SETUP_TIMEOUT=1s"
	// With nothing else claimed, there is one mode to wait for.
	plain := set("FAKE_CUDA_ATTRIBUTE_154=0", "FAKE_CUDA_ATTRIBUTE_155=0")
	for name, m := range map[string]machine{
		"hung child":     {settings: append(set("WEFT_SETUP_TIMEOUT=200ms", "FAKE_CUDA_KERNEL=fabric hangs"), plain...), why: "process had not ended after 1.2s"},
		"stalled kernel": {settings: append(set(brief, "FAKE_CUDA_KERNEL=fabric stalls"), plain...), why: "a write from cuda:0 .*had not ended after 1s"},
		"never ready":    {settings: append(set(brief, "FAKE_CUDA_NEVER_READY=unicast"), plain...), why: "endpoint on cuda:0 .*not ready after 1s"},
	} {
		m.ranks, m.forced = []int{0, 1}, device.Fabric
		t.Run(name, m.check)
	}
	t.Run("multicast never ready", machine{
		settings: set(brief, "FAKE_CUDA_NEVER_READY=multicast"), want: fabricCounted, why: "multicast endpoint: it was not ready",
	}.check)
}

func TestPretendStallOfAKernelLeavesNoVerdict(t *testing.T) {
	pretend(t, "WEFT_SETUP_TIMEOUT=50ms", "FAKE_CUDA_KERNEL=mapped stalls", "FAKE_CUDA_ATTRIBUTE_132=0")
	devices, open := gpus(t, 0, 1), transport.NewOpener()
	require.ErrorContains(t, refusal(t, open, devices, device.Mapped), "had not ended after 50ms")
	// The late kernel now runs, and aborts the process if its memory has gone.
	t.Setenv("FAKE_CUDA_KERNEL", "")
	t.Setenv("WEFT_SETUP_TIMEOUT", "")
	mustOpen(t, open, devices, device.Mapped)
}

func TestPretendStallEndsWithTheContext(t *testing.T) {
	pretend(t, "FAKE_CUDA_KERNEL=fabric hangs")
	devices, open := gpus(t, 0, 1), transport.NewOpener()
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	_, _, err := open(ctx, devices, auto)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	t.Setenv("FAKE_CUDA_KERNEL", "")
	_, choice := mustOpen(t, open, devices, auto)
	require.Equal(t, fabricWithBoth, choice.Mode)
}

func TestPretendChoiceKeepsOnlyAPassOnDisk(t *testing.T) {
	pretend(t)
	chosen := func(open transport.Opener, childCrashes bool, ordinals ...int) device.Transport {
		t.Setenv("FAKE_CUDA_KERNEL", map[bool]string{true: "fabric crashes"}[childCrashes])
		_, choice := mustOpen(t, open, gpus(t, ordinals...), auto)
		return choice.Mode.Transport
	}
	first, second := transport.NewOpener(), transport.NewOpener()
	require.Equal(t, device.Mapped, chosen(first, true, 0, 1))
	require.Equal(t, device.Mapped, chosen(first, false, 0, 1), "a process keeps a failure")
	require.Equal(t, device.Fabric, chosen(second, false, 0, 1), "the disk does not")
	require.Equal(t, device.Fabric, chosen(transport.NewOpener(), true, 1, 0), "the disk keeps a pass")
	require.Equal(t, device.Mapped, chosen(transport.NewOpener(), true, 0, 2), "for those GPUs")
	t.Setenv("FAKE_CUDA_VERSION", "13050")
	require.Equal(t, device.Mapped, chosen(transport.NewOpener(), true, 0, 1), "and that driver")
	t.Setenv("FAKE_CUDA_VERSION", "13040")

	entries, err := filepath.Glob(filepath.Join(os.Getenv("WEFT_CACHE_DIR"), "*"))
	require.NoError(t, err)
	for _, entry := range entries {
		require.NoError(t, os.Truncate(entry, 47))
	}
	require.Equal(t, device.Mapped, chosen(transport.NewOpener(), true, 0, 1), "a damaged pass is none")
	require.Equal(t, device.Fabric, chosen(second, true, 0, 1), "a process keeps a pass")
}

// The pretend driver aborts if a module is loaded while a kernel waits.
func TestPretendChoiceDoesNotWaitForAnotherGroup(t *testing.T) {
	pretend(t)
	devices, open := gpus(t, 0, 1), transport.NewOpener()
	for _, d := range devices {
		mustOpen(t, open, []*device.Device{d, d}, auto)
	}
	stream, err := devices[0].NewStream()
	require.NoError(t, err)
	defer probe.Load(t, devices[0]).Hold(t, stream)()
	mustOpen(t, open, devices, device.Mapped)
	mustOpen(t, open, devices, device.Fabric)
}

func TestOpenOnTheDeviceUnderTest(t *testing.T) {
	d := (*device.Device)(testdev.Open(t))
	devices := []*device.Device{d, d, d}
	_, choice := mustOpen(t, transport.Open, devices, auto)
	t.Logf("chose %v, past %v", choice.Mode, choice.Skipped)
	require.Equal(t, d.Info().GPU, len(choice.Skipped) > 0)
	_, choice = mustOpen(t, transport.Open, devices, d.Plain())
	require.Equal(t, d.Plain(), choice.Mode.Transport)

	cpu, err := device.Open("cpu")
	require.NoError(t, err)
	require.ErrorContains(t, refusal(t, transport.Open, []*device.Device{cpu}, device.Fabric), "fabric transport needs a GPU")
	require.NoError(t, cpu.Close())
	require.ErrorIs(t, refusal(t, transport.Open, []*device.Device{d, cpu}, auto), device.ErrClosed)
	require.ErrorContains(t, refusal(t, transport.Open, nil, auto), "devices is empty")
	require.ErrorContains(t, refusal(t, transport.Open, []*device.Device{nil}, auto), "rank 0: device is nil")
	require.ErrorContains(t, refusal(t, transport.Open, devices, 9), "transport is Transport(9)")
	t.Setenv("WEFT_SETUP_TIMEOUT", "soon")
	require.ErrorContains(t, refusal(t, transport.Open, devices, auto), `WEFT_SETUP_TIMEOUT is "soon"`)
}

func TestAStrayRequestIsExplained(t *testing.T) {
	if fakecuda.Active() {
		t.Skip("needs no GPU")
	}
	binary, err := os.Executable()
	require.NoError(t, err)
	child := exec.CommandContext(t.Context(), binary, "-test.run=^$")
	child.Env = append(os.Environ(), "WEFT_FABRIC_PROBE=1")
	output, err := child.CombinedOutput()
	require.Error(t, err)
	require.Contains(t, string(output), "WEFT_FABRIC_PROBE is for Weft's own use")
}

func TestPretendAddressesHold64Communicators(t *testing.T) {
	pretend(t)
	devices := gpus(t, slices.Repeat([]int{0, 1, 2, 3, 4, 5, 6, 7}, 9)...)
	for made := range 64 {
		heap, err := device.NewHeap(t.Context(), devices, mapped)
		require.NoError(t, err, "after %d", made)
		t.Cleanup(func() { require.NoError(t, heap.Close()) })
		// The first can use all of a GPU's memory, and the last 16 GiB.
		require.GreaterOrEqual(t, heap.Endpoints().Shift, map[bool]uint32{true: 38, false: 34}[made == 0])
	}
}
