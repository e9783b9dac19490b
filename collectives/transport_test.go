package collectives_test

import (
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/testutil/fakecuda"
)

// pretendGPUs opens some GPUs of the stand-in driver, whose collectives do nothing. In a process without it, it runs the test
// again in one that has it, and returns none.
func pretendGPUs(t *testing.T, count int, settings ...string) (devices []*cftdev.Device) {
	t.Helper()
	if !fakecuda.Active() {
		fakecuda.Rerun(t, "^"+t.Name()+"$", slices.Concat(fakecuda.Environment(t), fakecuda.Blackwell(), []string{"FAKE_CUDA_IDLE=1"}, settings)...)
		return nil
	}
	for ordinal := range count {
		d := made(cftdev.Open(fmt.Sprint("cuda:", ordinal)))(t)
		t.Cleanup(func() { require.NoError(t, d.Close()) })
		devices = append(devices, d)
	}
	return devices
}

func joinOn(t *testing.T, devices []*cftdev.Device, options ...collectives.Option) []*collectives.Comm {
	t.Helper()
	address := "@weft-test-" + rand.Text()
	return allMade(atOnce(len(devices), func(rank int) (*collectives.Comm, error) {
		return collectives.Join(t.Context(), devices[rank], collectives.AtAddress(rank, len(devices), address, ""), options...)
	}))(t)
}

func TestMultimemIsADefaultOnlyIfTheSwitchAddsWideAndKeepsSubnormals(t *testing.T) {
	devices := pretendGPUs(t, 8, "FAKE_CUDA_GIB=8")
	for _, c := range []struct {
		transport       collectives.Transport
		dtype           cftdev.DType
		narrow, flushed string
		wide, multimem  bool
	}{
		{transport: collectives.Mapped, dtype: cftdev.BFloat16, wide: true, multimem: true},
		{transport: collectives.Mapped, dtype: cftdev.BFloat16, narrow: "bfloat16"},
		{transport: collectives.Mapped, dtype: cftdev.BFloat16, flushed: "bfloat16", wide: true},
		{transport: collectives.Mapped, dtype: cftdev.Float32, flushed: "bfloat16", wide: true, multimem: true},
		{transport: collectives.Fabric, dtype: cftdev.BFloat16},
		{transport: collectives.Fabric, dtype: cftdev.Float32, multimem: true},
		{transport: collectives.Fabric, dtype: cftdev.Float32, flushed: "float32"},
	} {
		if devices == nil {
			return
		}
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			t.Setenv("FAKE_CUDA_SUMS", c.narrow)
			t.Setenv("FAKE_CUDA_FLUSH", c.flushed)
			tm := teamOf(t, joinOn(t, devices, collectives.WithTransport(c.transport)))
			_, errs := atOnce(len(devices), func(rank int) (struct{}, error) {
				x, err := tm.comms[rank].Alloc(t.Context(), c.dtype, 256<<20/c.dtype.Size())
				if err == nil {
					err = tm.comms[rank].AllReduce(tm.streams[rank], x, x, collectives.Sum)
				}
				return struct{}{}, err
			})
			for rank, comm := range tm.comms {
				require.NoError(t, errs[rank])
				info, call := comm.TransportInfo(), comm.Recent()[0].Text
				require.Equal(t, c.wide, info.WideSums)
				require.Equal(t, c.narrow+c.flushed != "", len(info.Skipped) > 0, "%v", info.Skipped)
				require.Equal(t, c.multimem, strings.Contains(call, "multimem"), call)
			}
		})
	}
}

func TestTransportInfoHasTheTimesOfBothTransports(t *testing.T) {
	if devices := pretendGPUs(t, 2, "FAKE_CUDA_TRIP_fabric=3000"); devices != nil {
		info := teamOf(t, made(collectives.NewLocal(t.Context(), devices))(t)).comms[1].TransportInfo()
		require.Equal(t, collectives.Mapped, info.Transport)
		require.Equal(t, []time.Duration{3 * time.Microsecond, 2 * time.Microsecond}, []time.Duration{info.FabricTime, info.MappedTime})
	}
}

func TestNoCallOnFabricAddressesARankThatHasClosed(t *testing.T) {
	devices := pretendGPUs(t, 3)
	if devices == nil {
		return
	}
	tm := teamOf(t, joinOn(t, devices))
	c, s := tm.comms[0], tm.streams[0]
	x := made(c.Device().Alloc(cftdev.Int32, 4))(t)
	require.NoError(t, tm.comms[2].Close())
	require.Eventually(t, func() bool { return c.HasSeenGo(2) }, time.Minute, time.Millisecond)
	require.NoError(t, c.Send(s, x, 1))

	err := c.Barrier(s)
	requireBlames(t, err, collectives.ErrAborted, 2)
	require.ErrorContains(t, err, "rank 2 has closed")
	require.Len(t, c.Recent(), 1)
}
