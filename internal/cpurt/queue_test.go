package cpurt_test

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/cpurt"
)

const laneBytes = 256

var groups = []string{"Thread", "Warp", "Cta"}

// lanes fills a lane of memory for every group of the grid with bytes that are not zero, and returns a copy
// of all of the memory.
func lanes(memory []byte, group string, threads int) (image []byte, used int) {
	random := rand.New(rand.NewPCG(uint64(threads), 1))
	used = ctas * threads / groupSize(group, threads) * laneBytes
	for i := range used {
		memory[i] = byte(1 + random.IntN(255))
	}
	return bytes.Clone(memory), used
}

func (r *rig) requireSame(got, want []byte) {
	r.t.Helper()
	for i := range want {
		if got[i] != want[i] {
			require.Failf(r.t, "wrong memory", "byte %d is %#x: want %#x", i, got[i], want[i])
		}
	}
}

func TestPut(t *testing.T) {
	eachGroup(t, groups, func(r *rig, group string, threads int) {
		want, _ := lanes(r.out, group, threads)
		r.run("put<"+group+">", ctas, threads, 0)
		r.requireSame(r.remote, want)
	})
}

func TestGet(t *testing.T) {
	eachGroup(t, groups, func(r *rig, group string, threads int) {
		want, _ := lanes(r.remote, group, threads)
		r.run("get<"+group+">", ctas, threads, 0)
		r.requireSame(r.out, want)
	})
}

func TestAMaskedPutLeavesOtherBytesAlone(t *testing.T) {
	const mask, old = 0b1000_0110_0000_1101, 0xee
	eachGroup(t, groups, func(r *rig, group string, threads int) {
		want, used := lanes(r.out, group, threads)
		for i := range used {
			r.remote[i] = old
			if mask>>(i%16)&1 == 0 {
				want[i] = old
			}
		}
		r.run("putMasked<"+group+">", ctas, threads, mask)
		r.requireSame(r.remote, want)
	})
}

func TestACountedPutAddsItsBytesOnce(t *testing.T) {
	const counter, start = memoryBytes - 256, 1<<32 - 1
	eachGroup(t, groups, func(r *rig, group string, threads int) {
		want, used := lanes(r.out, group, threads)
		binary.NativeEndian.PutUint64(r.remote[counter:], start)
		binary.NativeEndian.PutUint64(want[counter:], start+uint64(used))
		r.run("putCounted<"+group+">", ctas, threads, counter)
		r.requireSame(r.remote, want)
	})
}

// A barrier phase holds under 1 MiB of gets, and the runtime faults on more.
func TestAQueueFlushesItselfAtTheLimit(t *testing.T) {
	const limit = 1 << 20 / laneBytes
	for _, group := range groups {
		threads := map[string]int{"Thread": 2, "Warp": 64, "Cta": 64}[group]
		for _, gets := range []uint64{limit - 1, limit, 3 * limit} {
			r := newRig(t)
			want, _ := lanes(r.remote, group, threads)
			r.run("flood<"+group+">", ctas, threads, gets)
			r.requireSame(r.out, want)
		}
	}
}

func TestAPutDoesNotLandUntilItIsSubmitted(t *testing.T) {
	r := newRig(t)
	r.run("peek", 1, 1, address(r.remote))
	r.requireReports(1, func(int) int { return 7 })
}

func TestEachBindingHasItsOwnRange(t *testing.T) {
	r := newRig(t)
	want, _ := lanes(r.out, "Cta", 1)
	r.endpoints.Unbind(0, 0)
	for lane := range ctas {
		r.endpoints.Bind(0, int64(lane*laneBytes), r.remote[(ctas-1-lane)*laneBytes:][:laneBytes])
	}
	r.run("put<Cta>", ctas, 1, 0)
	for lane := range ctas {
		r.requireSame(r.remote[(ctas-1-lane)*laneBytes:], want[lane*laneBytes:][:laneBytes])
	}

	r.endpoints.Unbind(0, laneBytes)
	require.Regexp(t, "CTA 1.*at offset 256 .* not bound", r.try("put<Cta>", ctas, 1, 0))
	r.endpoints.Release()
	require.Regexp(t, "CTA 0.*at offset 0 .* not bound", r.try("put<Cta>", ctas, 1, 0))
}

func TestEndpointIDsAreDistinctAndReused(t *testing.T) {
	reserve := func(count int) *cpurt.Endpoints {
		e, err := cpurt.ReserveEndpoints(count)
		require.NoError(t, err)
		t.Cleanup(e.Release)
		return e
	}
	first, second := reserve(4), reserve(2)
	require.Equal(t, first.First()+4, first.Multicast())
	require.Equal(t, first.Multicast()+1, second.First())
	first.Release()
	require.Equal(t, second.Multicast()+1, reserve(5).First())
	require.Equal(t, first.First(), reserve(4).First())

	for _, count := range []int{-1, 0, 1<<16 + 1, 1 << 32} {
		_, err := cpurt.ReserveEndpoints(count)
		require.ErrorContains(t, err, "cannot reserve")
	}
}
