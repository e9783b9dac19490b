package device

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
	"slices"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/device/spans"
)

// Heap is the symmetric memory of one group of ranks in this process. It is safe for concurrent use.
type Heap struct {
	pool      *pool
	endpoints Endpoints
}

// Endpoints tells kernels where the ranks' memory is. On a GPU, rank r's offset o is at the address
// Base + r<<Shift + o. On cpu, Base is rank 0's endpoint id.
type Endpoints struct {
	Base  uint64
	Shift uint32
}

// NewHeap returns a heap with one rank per entry of devices, which may repeat.
func NewHeap(devices []*Device) (*Heap, error) {
	if len(devices) == 0 {
		return nil, errors.New("devices is empty")
	}
	leave, err := enterAll(devices)
	if err != nil {
		return nil, err
	}
	defer leave()
	backends := make([]backend.Device, len(devices))
	for rank, d := range devices {
		if d.info.GPU != devices[0].info.GPU {
			return nil, fmt.Errorf("devices mixes cpu with GPUs: rank 0 is on %s and rank %d on %s",
				devices[0].info.ID, rank, d.info.ID)
		}
		backends[rank] = d.backend
	}
	p := newPool(slices.Clone(devices))
	shift := endpointShift(devices)
	if p.view, err = backends[0].NewView(backends, shift); err != nil {
		return nil, err
	}
	p.offsets = spans.New(1 << shift)
	return &Heap{pool: p, endpoints: Endpoints{Base: p.view.Base(), Shift: shift}}, nil
}

// endpointShift sizes an endpoint at twice the memory that every rank can have, to allow for fragmentation,
// and no more, since address space is finite too.
func endpointShift(devices []*Device) uint32 {
	sharing := map[string]int64{}
	for _, d := range devices {
		sharing[d.info.ID]++
	}
	perRank := int64(math.MaxInt64)
	for _, d := range devices {
		perRank = min(perRank, d.info.MemoryBytes/sharing[d.info.ID])
	}
	return uint32(bits.Len64(uint64(max(perRank, minArenaBytes)-1))) + 1
}

// Endpoints returns where the ranks' memory is.
func (h *Heap) Endpoints() Endpoints { return h.endpoints }

// Alloc returns one buffer per rank, all at the same endpoint offset, aligned and padded to 512 bytes. Their
// contents are unspecified. The range is used again only after every rank has freed its buffer.
func (h *Heap) Alloc(t DType, n int) ([]Buffer, error) { return h.pool.alloc(t, n) }

// Locate returns the number of b's allocation, counting from 1, and b's endpoint offset, if b lies in rank's
// part of a live allocation of this heap.
func (h *Heap) Locate(b Buffer, rank int) (allocation uint32, offset int64, ok bool) {
	a := b.allocation
	if a == nil || a.pool != h.pool || a.rank != rank || !b.Symmetric() {
		return 0, 0, false
	}
	return a.block.number, a.block.arena.offset + a.block.offset + int64(b.ptr-a.ptr), true
}

// Close unmaps the endpoints, so the kernels that use them must have ended. The buffers stay valid as plain
// memory. It may be called more than once, and after the devices are closed.
func (h *Heap) Close() error { return h.pool.close() }
