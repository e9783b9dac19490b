package collectives_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

func TestEmptyCallsTouchNothing(t *testing.T) {
	for _, ranks := range []int{1, 3} {
		t.Run(fmt.Sprintf("%d ranks", ranks), func(t *testing.T) {
			b := newBench(newTeam(t, ranks), 1024)
			eachSchedule(func(tr trial) {
				tr.dtype, tr.op = cftdev.Float32, collectives.Avg
				for _, symmetric := range []bool{false, true} {
					tr.src.symmetric, tr.dst.symmetric = symmetric, symmetric
					// The call with data shows that the empty one left the ranks in step.
					for _, tr.count = range []int{0, 20} {
						b.run(tr)
					}
				}
			})
			newSums(b.team, true, 0).run()
		})
	}
}

func TestOddCountsAtOddOffsets(t *testing.T) {
	testdev.Parallel(t)
	for _, ranks := range []int{1, 3, 8} {
		t.Run(fmt.Sprintf("%d ranks", ranks), func(t *testing.T) {
			b := newBench(newTeam(t, ranks), 1024)
			eachSchedule(func(tr trial) {
				for _, tr.count = range []int{1, 7} {
					for _, symmetric := range []bool{false, true} {
						tr.dtype, tr.op = pick(b.random, dtypes), collectives.Sum
						tr.src, tr.dst = placement{symmetric, 1}, placement{symmetric, 3}
						b.run(tr)
					}
				}
			})
		})
	}
}

// randomBytes returns an input for each rank, and their sum as uint8s.
func randomBytes(seed byte, ranks, n int) (inputs [][]byte, sum []byte) {
	source := rand.NewChaCha8([32]byte{seed})
	sum = make([]byte, n)
	for range ranks {
		input := make([]byte, n)
		_, _ = source.Read(input) // never fails
		for i, value := range input {
			sum[i] += value
		}
		inputs = append(inputs, input)
	}
	return inputs, sum
}

func TestALargeOddCountAtOddOffsets(t *testing.T) {
	testdev.Parallel(t)
	if testing.Short() {
		t.Skip("moves hundreds of megabytes")
	}
	const count = 10_556_587
	for _, ranks := range []int{3, 8} {
		t.Run(fmt.Sprintf("%d ranks", ranks), func(t *testing.T) {
			b := newBench(newTeam(t, ranks), count)
			inputs, want := randomBytes(0, ranks, count)
			tr := trial{collective: plan.AllReduce, dtype: cftdev.Uint8, op: collectives.Sum, count: count}
			// The second is aligned, so it is zero-copy up to its ragged end.
			for _, offsets := range [][2]int{{1, 3}, {0, 0}} {
				tr.src, tr.dst = placement{true, offsets[0]}, placement{true, offsets[1]}
				for rank, got := range b.outputs(tr, inputs) {
					require.NoError(t, sameBytes(got, want, "the sum's"), "rank %d: %v", rank, tr)
				}
			}
		})
	}
}

// tileBytes is odd, so that an offset that lost a high bit lands on other data.
const tileBytes = 1<<20 + 7

// On cpu a huge buffer has memory of its own only near each multiple of hugeStride, and is checked only there.
const hugeStride, hugeMargin = 32 << 20, 1<<20 + 64<<10

// eachStretch visits the parts of a huge buffer that can be checked, with what copies of tile would put there.
// On a GPU they cover it.
func (tm *team) eachStretch(b cftdev.Buffer, tile []byte, visit func(part cftdev.Buffer, from int, want []byte)) {
	reach := len(tile)
	if onGPU(tm.t) {
		reach = hugeStride / 2
	}
	pattern := bytes.Repeat(tile, 2*reach/len(tile)+2)
	for middle := 0; middle-reach < b.Len(); middle += hugeStride {
		from, to := max(0, middle-reach), min(b.Len(), middle+reach)
		visit(b.Slice(from, to), from, pattern[from%len(tile):][:to-from])
	}
}

func (tm *team) repeatInto(rank int, b cftdev.Buffer, tile []byte) {
	tm.t.Helper()
	tm.eachStretch(b, tile, func(part cftdev.Buffer, _ int, want []byte) {
		require.NoError(tm.t, errors.Join(cftdev.Upload(tm.streams[rank], part, want), tm.streams[rank].Sync(tm.t.Context())))
	})
}

func (tm *team) requireRepeats(rank int, b cftdev.Buffer, tile []byte) {
	tm.t.Helper()
	got := make([]byte, hugeStride)
	tm.eachStretch(b, tile, func(part cftdev.Buffer, from int, want []byte) {
		require.NoError(tm.t, cftdev.Download(tm.streams[rank], got[:len(want)], part))
		require.NoError(tm.t, sameBytes(got[:len(want)], want, "the pattern's"), "rank %d, from byte %d", rank, from)
	})
}

// hostMemory returns memory that is foreign to the cpu device. The stretches that eachStretch leaves out all share
// one file, since first touching gigabytes takes far longer than a call.
func hostMemory(t *testing.T, size int) cftdev.Ptr {
	t.Helper()
	const access, gap = unix.PROT_READ | unix.PROT_WRITE, hugeStride - 2*hugeMargin
	memory := made(unix.Mmap(-1, 0, size, access, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE))(t)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(memory)) })
	file := made(unix.MemfdCreate("gaps", unix.MFD_CLOEXEC))(t)
	defer func() { require.NoError(t, unix.Close(file)) }()
	require.NoError(t, unix.Ftruncate(file, gap))
	for at := hugeMargin; at+gap <= size; at += hugeStride {
		made(unix.MmapPtr(file, 0, unsafe.Pointer(&memory[at]), gap, access, unix.MAP_SHARED|unix.MAP_FIXED|unix.MAP_POPULATE))(t)
	}
	return cftdev.Ptr(unsafe.Pointer(&memory[0]))
}

// eachHugeBuffer gives each of two ranks n bytes, with a guard after them. n is a little over a multiple of hugeStride.
func eachHugeBuffer(t *testing.T, n int, use func(tm *team, buffers []cftdev.Buffer, seed byte)) {
	t.Helper()
	d := testdev.Shared(t)
	if testing.Short() || onGPU(t) && d.Info().MemoryBytes < 3*int64(n) {
		t.Skipf("needs no -short, and on a GPU %d GiB of memory", 3*n>>30)
	}
	kinds := []string{"foreign"}
	if onGPU(t) {
		kinds = []string{"symmetric", "plain"}
	}
	for seed, kind := range kinds {
		t.Run(kind, func(t *testing.T) {
			tm := newTeam(t, 2, collectives.WithTimeout(6*patience))
			var whole []cftdev.Buffer
			if kind != "foreign" {
				whole = tm.alloc(kind == "symmetric", cftdev.Uint8, n+guardBytes)
			}
			for len(whole) < len(tm.comms) {
				whole = append(whole, made(d.WrapBuffer(hostMemory(t, n+guardBytes), cftdev.Uint8, n+guardBytes))(t))
			}
			guard := bytes.Repeat([]byte{poison}, guardBytes)
			tm.each(func(rank int, _ *collectives.Comm, s *cftdev.Stream) error {
				return cftdev.Upload(s, whole[rank].Slice(n, n+guardBytes), guard)
			})
			use(tm, []cftdev.Buffer{whole[0].Slice(0, n), whole[1].Slice(0, n)}, byte(seed))
			for rank, b := range whole {
				require.Equal(t, guard, tm.download(rank, b.Slice(n, n+guardBytes)))
			}
		})
	}
}

func TestAllReducePastTwoGiB(t *testing.T) {
	testdev.Parallel(t)
	eachHugeBuffer(t, 1<<31+5, func(tm *team, buffers []cftdev.Buffer, seed byte) {
		tiles, sum := randomBytes(seed, len(buffers), tileBytes)
		for rank, b := range buffers {
			tm.repeatInto(rank, b, tiles[rank])
		}
		tm.each(func(rank int, c *collectives.Comm, s *cftdev.Stream) error {
			return c.AllReduce(s, buffers[rank], buffers[rank], collectives.Sum)
		})
		tm.wait()
		for rank, b := range buffers {
			tm.requireRepeats(rank, b, sum)
		}
	})
}

func TestAllGatherPastFourGiB(t *testing.T) {
	testdev.Parallel(t)
	const share = 1<<31 + 4096
	eachHugeBuffer(t, 2*share, func(tm *team, buffers []cftdev.Buffer, seed byte) {
		tiles, _ := randomBytes(10+seed, len(buffers), tileBytes)
		part := func(rank, owner int) cftdev.Buffer { return buffers[rank].Slice(owner*share, (owner+1)*share) }
		for rank, tile := range tiles {
			tm.repeatInto(rank, part(rank, rank), tile)
		}
		tm.each(func(rank int, c *collectives.Comm, s *cftdev.Stream) error {
			return c.AllGather(s, buffers[rank], part(rank, rank))
		})
		tm.wait()
		for rank := range buffers {
			for owner, tile := range tiles {
				tm.requireRepeats(rank, part(rank, owner), tile)
			}
		}
	})
}

func TestForeignBuffersAndStreams(t *testing.T) {
	const n = 50_001
	d := testdev.Shared(t)
	owner := testdev.NewStreamOwner(t, d)
	tm := newTeam(t, 3).foreignStreams(owner)
	allocate := func(size int) cftdev.Ptr { return hostMemory(t, size) }
	if caller, ok := owner.(*testdev.Caller); ok {
		allocate = func(size int) cftdev.Ptr { return caller.Memory(int64(size)) }
	}
	var dst, src []cftdev.Buffer
	for rank := range tm.comms {
		// Every rank has an alignment of its own.
		memory := made(d.WrapBuffer(allocate(4*(2*n+rank)), cftdev.Int32, 2*n+rank))(t)
		dst, src = append(dst, memory.Slice(rank, rank+n)), append(src, memory.Slice(rank+n, rank+2*n))
		require.False(t, memory.Symmetric())
	}
	sum := newSumsIn(tm, dst, src)
	for i := range routes {
		sum.run(forced(i)...)
	}
}
