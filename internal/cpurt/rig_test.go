package cpurt_test

import (
	"encoding/binary"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-gpu/weft/internal/cpurt"
	"github.com/weft-gpu/weft/internal/testutil/specimens"
)

const (
	// memoryBytes is the size of a rig's endpoint, its results and each CTA's shared memory.
	memoryBytes = 1 << 20
	warpThreads = 32
)

// widths are a lone thread, a narrow warp, a whole one, and several.
var widths = []int{1, 5, 32, 96}

// rig is the memory that a specimen runs on.
type rig struct {
	t                  *testing.T
	endpoints          *cpurt.Endpoints
	watch, out, remote []byte
}

func mapMemory(t *testing.T, bytes int) []byte {
	t.Helper()
	memory, err := unix.Mmap(-1, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(memory)) })
	return memory
}

func address(memory []byte) uint64 { return uint64(uintptr(unsafe.Pointer(&memory[0]))) }

func newRig(t *testing.T) *rig {
	t.Helper()
	r := &rig{t: t, watch: mapMemory(t, 32), out: mapMemory(t, memoryBytes), remote: mapMemory(t, memoryBytes)}
	r.setTimeout(10 * time.Second)
	var err error
	r.endpoints, err = cpurt.ReserveEndpoints(1)
	require.NoError(t, err)
	t.Cleanup(r.endpoints.Release)
	r.endpoints.Bind(0, 0, r.remote)
	return r
}

func (r *rig) setTimeout(timeout time.Duration) {
	binary.NativeEndian.PutUint64(r.watch, uint64(timeout>>16))
}

func (r *rig) errorWord() uint64 { return binary.NativeEndian.Uint64(r.watch[8:]) }

func (r *rig) try(kernel string, ctas, threads int, n uint64) error {
	args := specimens.Args{Watch: address(r.watch), Out: address(r.out), Endpoint: uint64(r.endpoints.First()), N: n}
	return cpurt.Run(specimens.Kernel(kernel), ctas, threads, memoryBytes, args.Bytes())
}

func (r *rig) run(kernel string, ctas, threads int, n uint64) {
	r.t.Helper()
	require.NoError(r.t, r.try(kernel, ctas, threads, n))
	require.Zero(r.t, r.errorWord())
}

// requireReports compares the results of the first threads of the grid.
func (r *rig) requireReports(threads int, want func(thread int) int) {
	r.t.Helper()
	for thread := range threads {
		require.Equal(r.t, want(thread), int(binary.NativeEndian.Uint32(r.out[4*thread:])), "thread %d", thread)
	}
}

func groupSize(group string, threads int) int {
	return map[string]int{"Thread": 1, "Warp": min(threads, warpThreads), "Cta": threads}[group]
}
