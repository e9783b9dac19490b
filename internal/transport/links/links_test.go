package links_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/compile/kernelcache"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/sys/nvrtc"
	"github.com/weft-gpu/weft/internal/testutil/buildtest"
	"github.com/weft-gpu/weft/internal/testutil/probe"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
	"github.com/weft-gpu/weft/internal/transport/links"
)

func TestEveryModeOfTheDevicePassesBesideAWaitingKernel(t *testing.T) {
	d := (*device.Device)(testdev.Open(t))
	_, err := links.Load(t.Context(), d, d.Plain())
	require.NoError(t, err)
	stream, err := d.NewStream()
	require.NoError(t, err)
	defer probe.Load(t, d).Hold(t, stream)()

	modes := []device.Mode{{Transport: d.Plain()}}
	if !d.Info().GPU {
		modes = append(modes, device.Mode{Transport: device.CPU, Counted: true},
			device.Mode{Transport: device.CPU, Multicast: true}, device.Mode{Transport: device.CPU, Multicast: true, Counted: true})
	}
	for _, mode := range modes {
		require.NoError(t, links.Check(t.Context(), []*device.Device{d, d, d}, mode), "%v", mode)
	}
}

// cpu rounds after each rank, as narrow as CFT allows, and keeps subnormals.
func TestANarrowSumIsNoticed(t *testing.T) {
	d, err := device.Open("cpu")
	require.NoError(t, err)
	defer func() { require.NoError(t, d.Close()) }()
	for _, ranks := range []int{2, 3, 4, 9} {
		sums, err := links.Trace(t.Context(), slices.Repeat([]*device.Device{d}, ranks), device.Mode{Transport: device.CPU, Multicast: true}, func(string) {})
		require.NoError(t, err)
		require.Equal(t, links.Sums{WideSums: ranks == 2}, sums, "%d ranks", ranks)
	}
}

func TestRoundTripsComplete(t *testing.T) {
	d := (*device.Device)(testdev.Open(t))
	elapsed, err := links.RoundTrip(t.Context(), []*device.Device{d, d}, device.Mode{Transport: d.Plain()})
	require.NoError(t, err)
	require.Positive(t, elapsed)
}

func TestBuilds(t *testing.T) {
	build := func(library *nvrtc.Library, b buildtest.Build, instruction string) {
		buildtest.Each(t, library, b, []device.KernelSource{links.Source()}, func(t *testing.T, built buildtest.Output) {
			built.Require(t, instruction)
		})
	}
	const wideSum = "add.acc::f32.v4.bf16x2"
	for _, library := range buildtest.Compilers(t) {
		for target, instruction := range map[string]string{"sm_80": "red.", "sm_90": wideSum, "sm_100": wideSum, "sm_120": "red."} {
			build(library, buildtest.Mapped(target), instruction)
		}
		if v := library.Version(); v.Major*100+v.Minor >= 1304 {
			for _, arch := range []int{103, 107, 110} {
				build(library, buildtest.Fabric(kernelcache.FabricTarget(arch)), "fabric.try_put.async.multimem")
			}
		}
	}
}
