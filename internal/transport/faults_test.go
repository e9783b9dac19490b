package transport_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/testutil/fakecuda"
	"github.com/weft-gpu/weft/internal/testutil/peerstest"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
	"github.com/weft-gpu/weft/internal/transport"
	"github.com/weft-gpu/weft/internal/transport/links"
)

const (
	outOfMemory       = 2
	deviceUnavailable = 46
	illegalState      = 401
	systemNotReady    = 802
	unknownError      = 999
)

func TestPretendStallOfTheFabricManagerOnOneRank(t *testing.T) {
	for _, c := range []struct {
		call         string
		status       int
		forced       device.Transport
		best, fallen device.Mode
	}{
		{"cuMulticastBindMem", illegalState, device.Mapped, mappedMulticast, mapped},
		{"cuMulticastAddDevice", systemNotReady, device.Mapped, mappedMulticast, mapped},
		{"cuLogicalEndpointBindMem", systemNotReady, auto, fabricWithBoth, mappedMulticast},
		{"cuLogicalEndpointQuery", illegalState, device.Fabric, fabricWithBoth, device.Mode{}},
	} {
		why := fmt.Sprintf(`cuda:2 .*%s: .*error %d\), also when retried`, c.call, c.status)
		fault := fakecuda.Fault{Call: c.call, Status: c.status, GPUs: 1 << 2}
		t.Run(c.call+" for good", func(t *testing.T) {
			pretend(t, "WEFT_SETUP_TIMEOUT=1s")
			fakecuda.Inject(t, fault)
			machine{forced: c.forced, want: c.fallen, why: why}.check(t)
		})
		t.Run(c.call+" for a moment", func(t *testing.T) {
			pretend(t)
			fault.Times = 2
			stop := fakecuda.Inject(t, fault)
			machine{forced: c.forced, want: c.best, why: `^\[\]$`}.check(t)
			require.Equal(t, c.call, stop())
		})
	}
}

// The pauses before 36 retries add up to over 10 s. The second rank's set-up waits for the first's.
func TestPretendStallsOfTheFabricManagerMayLastTenSeconds(t *testing.T) {
	if testing.Short() {
		t.Skip("sleeps")
	}
	pretend(t)
	j := newJob(t, []int{0, 1})
	fakecuda.Inject(t, fakecuda.Fault{Call: "cuMulticastBindMem", Status: systemNotReady, GPUs: 1, Times: 36})
	choice, _ := j.open(t, device.Mapped)
	require.Equal(t, mappedMulticast, choice.Mode, "%v", choice.Skipped)
}

func TestPretendStallOfTheFabricManagerIsWaitedOutOnce(t *testing.T) {
	pretend(t, "WEFT_SETUP_TIMEOUT=1s")
	fakecuda.Inject(t, fakecuda.Fault{Call: "cuMulticastBindMem", Status: systemNotReady})
	mustOpen(t, transport.NewOpener(), gpus(t, 0, 1), device.Mapped)
	t.Setenv("WEFT_SETUP_TIMEOUT", "1m")
	_, choice := mustOpen(t, transport.NewOpener(), gpus(t, 0, 1), device.Mapped)
	require.Contains(t, choice.Skipped[0].Reason, "also when retried for 600ms")
}

func TestPretendStalledDriverCallIsNotRetriedPastTheContext(t *testing.T) {
	pretend(t, "WEFT_SETUP_TIMEOUT=1h") // The test would time out first.
	j := newJob(t, []int{0, 1})
	brief := func() context.Context {
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		t.Cleanup(cancel)
		return ctx
	}
	ctx := brief()
	heap, err := device.NewHeap(ctx, j.devices, mappedMulticast)
	require.NoError(t, err)
	defer func() { require.NoError(t, heap.Close()) }()

	stop := fakecuda.Inject(t, fakecuda.Fault{Call: "cuMulticastBindMem", Status: systemNotReady})
	_, _, err = transport.NewOpener()(brief(), j.devices, device.Mapped)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	_, errs := peerstest.Each(2, func(rank int) (*device.Heap, error) {
		return device.NewSharedHeap(brief(), j.devices[rank], mappedMulticast, j.groups[rank])
	})
	require.ErrorIs(t, errors.Join(errs...), context.DeadlineExceeded)
	stop()

	require.Error(t, ctx.Err())
	fakecuda.Inject(t, fakecuda.Fault{Call: "cuMulticastBindMem", Status: systemNotReady, Times: 2})
	_, err = heap.Alloc(device.Uint8, mebibyte)
	require.NoError(t, err, "a heap outlives its set-up's context")
}

func TestPretendFaultAfterAPassStillStepsDown(t *testing.T) {
	pretend(t)
	devices, open := gpus(t, 0, 1, 2), transport.NewOpener()
	mustOpen(t, open, devices, device.Mapped)
	fakecuda.Inject(t, fakecuda.Fault{Call: "cuMulticastCreate", Status: outOfMemory})
	_, choice := mustOpen(t, open, devices, device.Mapped)
	require.Equal(t, mapped, choice.Mode)
	require.Contains(t, choice.Skipped[0].Reason, "cuMulticastCreate")
}

// failEachCall runs a scenario once for each driver call that it makes, with that call failing. The scenario
// returns every error that it saw. failEachCall returns the names of the calls.
func failEachCall(t *testing.T, scenario func(*testing.T, []*device.Device, func()) error) []string {
	failed := map[string]bool{}
	for turn, more := 0, true; more && !t.Failed(); turn++ {
		t.Run(fmt.Sprint(turn), func(t *testing.T) {
			t.Cleanup(func() { require.Zero(t, fakecuda.Resources(t), "leaked") })
			devices := gpus(t, 0, 1)
			var stop func() string
			told := scenario(t, devices, func() {
				stop = fakecuda.Inject(t, fakecuda.Fault{Status: unknownError, After: turn, Times: 1})
			})
			told = errors.Join(told, devices[0].Close(), devices[1].Close())
			call := stop()
			if more = call != ""; more {
				failed[call] = true
				require.ErrorContains(t, told, "CUDA error 999", "%s failed unnoticed", call)
			} else {
				require.NoError(t, told)
			}
		})
	}
	return slices.Sorted(maps.Keys(failed))
}

func TestPretendFaultInEachCallOfOpen(t *testing.T) {
	for forced, calls := range map[device.Transport][]string{
		device.Mapped: {
			"cuMulticastGetGranularity", "cuMulticastCreate", "cuMulticastAddDevice", "cuMulticastBindMem", "cuMulticastUnbind",
			"cuMemMap", "cuMemSetAccess", "cuMemUnmap", "cuMemRelease", "cuModuleLoadData", "cuLaunchKernelEx", "cuMemcpyAsync",
		},
		auto: {
			"cuDeviceGetAttribute", "cuDeviceGetCliqueCount", "cuDeviceGetCliqueInfo", "cuLogicalEndpointGetLimits",
			"cuLogicalEndpointIdReserve", "cuLogicalEndpointCreate", "cuLogicalEndpointAddDevice", "cuLogicalEndpointQuery",
			"cuLogicalEndpointBindMem", "cuLogicalEndpointUnbind", "cuLogicalEndpointDestroy", "cuLogicalEndpointIdRelease",
		},
	} {
		t.Run(forced.String(), func(t *testing.T) {
			pretend(t)
			// Cache a pass for every mode first, so that no child process runs and the failing calls are made here.
			for _, lacking := range []string{"", "FAKE_CUDA_ATTRIBUTE_154", "FAKE_CUDA_ATTRIBUTE_155"} {
				t.Run("passing without "+lacking, func(t *testing.T) {
					if lacking != "" {
						t.Setenv(lacking, "0")
					}
					mustOpen(t, transport.NewOpener(), gpus(t, 0, 1), forced)
				})
			}
			t.Run("passing with neither", func(t *testing.T) {
				t.Setenv("FAKE_CUDA_ATTRIBUTE_154", "0")
				t.Setenv("FAKE_CUDA_ATTRIBUTE_155", "0")
				mustOpen(t, transport.NewOpener(), gpus(t, 0, 1), forced)
			})
			require.Subset(t, failEachCall(t, func(t *testing.T, devices []*device.Device, inject func()) error {
				inject()
				heap, choice, err := transport.NewOpener()(t.Context(), devices, forced)
				if err != nil {
					return err
				}
				for _, skip := range choice.Skipped {
					err = errors.Join(err, errors.New(skip.Reason))
				}
				_, allocErr := heap.Alloc(device.Uint8, 1)
				return errors.Join(err, allocErr, heap.Close())
			}), calls)
		})
	}
}

func TestPretendFaultInEachCallOfTheChildsCheck(t *testing.T) {
	pretend(t)
	require.Contains(t, failEachCall(t, func(t *testing.T, devices []*device.Device, inject func()) error {
		inject()
		return links.Check(t.Context(), devices, fabricWithBoth)
	}), "cuLaunchKernelEx")
}

func foreignMemory(t *testing.T, d *device.Device) device.Buffer {
	t.Helper()
	b, err := d.WrapBuffer(device.Ptr(testdev.WindowMemory(t, (*cftdev.Device)(d), 2*mebibyte)), device.Uint8, 2*mebibyte)
	require.NoError(t, err)
	return b
}

func newHeap(t *testing.T, devices []*device.Device, mode device.Mode) *device.Heap {
	t.Helper()
	heap, err := device.NewHeap(t.Context(), devices, mode)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, heap.Close()) })
	return heap
}

func TestPretendHeapWindowSurvivesEachFailingCall(t *testing.T) {
	pretend(t)
	for _, mode := range []device.Mode{mapped, mappedMulticast, fabricWithBoth} {
		require.Contains(t, failEachCall(t, func(t *testing.T, devices []*device.Device, inject func()) error {
			heap, memory := newHeap(t, devices, mode), []device.Buffer{foreignMemory(t, devices[0]), foreignMemory(t, devices[1])}
			inject()
			window, told := heap.ReserveWindow(2 * mebibyte)
			if told != nil {
				return errors.Join(told, heap.Close())
			}
			for rank, foreign := range memory {
				b, err := window.Attach(rank, foreign)
				if told = errors.Join(told, err); err != nil {
					b, err = window.Attach(rank, foreign)
					require.NoError(t, err, "a failed Attach changes nothing")
				}
				told = errors.Join(told, b.Free())
			}
			return errors.Join(told, heap.Close())
		}), "cuMemRetainAllocationHandle")
	}
}

func TestPretendHeapRollsBackAFailedBind(t *testing.T) {
	for call, mode := range map[string]device.Mode{"cuMulticastBindMem": mappedMulticast, "cuLogicalEndpointBindMem": fabricWithBoth} {
		t.Run(call, func(t *testing.T) {
			pretend(t)
			heap := newHeap(t, gpus(t, 0, 1, 2, 3), mode)
			before := fakecuda.Resources(t)
			stop := fakecuda.Inject(t, fakecuda.Fault{Call: call, Status: outOfMemory, GPUs: 1 << 2})
			_, err := heap.Alloc(device.Uint8, 9*mebibyte)
			require.ErrorIs(t, err, device.ErrOutOfMemory)
			require.Regexp(t, "cuda:2 .*"+call, err)
			require.Equal(t, before, fakecuda.Resources(t))
			stop()
			buffers, err := heap.Alloc(device.Uint8, 9*mebibyte)
			require.NoError(t, err)
			number, offset, _ := heap.Locate(buffers[3], 3)
			require.Equal(t, []int64{1, 0}, []int64{int64(number), offset})
		})
	}
}

// The pretend driver aborts if memory goes while it is bound.
func TestPretendHeapOutlivesItsDevices(t *testing.T) {
	for _, mode := range []device.Mode{mappedMulticast, fabricWithBoth} {
		t.Run(mode.String(), func(t *testing.T) {
			pretend(t)
			devices := gpus(t, 0, 1)
			heap := newHeap(t, devices, mode)
			_, err := heap.Alloc(device.Uint8, 3*mebibyte)
			require.NoError(t, err)
			require.NoError(t, devices[1].Close())
			require.NoError(t, heap.Close())
		})
	}
}

func TestPretendHeapEndpoints(t *testing.T) {
	pretend(t, "FAKE_CUDA_ATTRIBUTE_156=3", "FAKE_CUDA_ENDPOINT_MIB=100")
	devices := gpus(t, 0, 1, 2)
	require.Equal(t, device.Endpoints{Shift: 26, Mode: fabric, OwnAccess: true}, newHeap(t, devices[:2], fabric).Endpoints())
	heap := newHeap(t, devices, fabricMulticast)
	require.Equal(t, device.Endpoints{Base: 2, Multicast: 5, Shift: 26, Mode: fabricMulticast}, heap.Endpoints())
	_, err := heap.Alloc(device.Uint8, 65*mebibyte)
	require.ErrorIs(t, err, device.ErrOutOfMemory)
	require.NoError(t, links.Check(t.Context(), devices, fabricWithBoth), "with ids that do not start at 0")
	_, err = device.NewHeap(t.Context(), devices, device.Mode{Transport: device.Mapped, Counted: true})
	require.ErrorIs(t, err, device.ErrUnavailable)
}

func TestPretendHeapWaitsForRoutes(t *testing.T) {
	pretend(t, "WEFT_SETUP_TIMEOUT=300ms")
	devices := gpus(t, 0, 1)
	stop := fakecuda.Inject(t, fakecuda.Fault{Call: "cuLaunchKernelEx", Status: deviceUnavailable, Times: 2})
	require.NoError(t, links.Check(t.Context(), devices, fabric))
	require.NotEmpty(t, stop())

	heap := newHeap(t, devices, fabric)
	stop = fakecuda.Inject(t, fakecuda.Fault{Call: "cuMemcpyAsync", Status: deviceUnavailable, GPUs: 1 << 1})
	_, err := heap.Alloc(device.Uint8, 9*mebibyte)
	require.Regexp(t, "GPU-a1.* takes no work after a bind.*error 46", err)
	stop()
	_, err = heap.Alloc(device.Uint8, 9*mebibyte)
	require.NoError(t, err)
}
