package device

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/device/spans"
)

// Heap is the symmetric memory of one group of ranks, all in this process or one in each. It is safe for concurrent use.
type Heap struct {
	pool      *pool
	endpoints Endpoints
}

// CheckRanks returns an error unless devices are open, of one kind, and of a kind that can have a transport.
func CheckRanks(devices []*Device, t Transport) error {
	if len(devices) == 0 {
		return errors.New("devices is empty")
	}
	for rank, d := range devices {
		if err := d.Check(); err != nil {
			return fmt.Errorf("rank %d: %w", rank, err)
		}
		if d.info.GPU != devices[0].info.GPU {
			return fmt.Errorf("devices mixes cpu with GPUs: rank 0 is on %s and rank %d on %s",
				devices[0].info.ID, rank, d.info.ID)
		}
	}
	return devices[0].CheckTransport(t)
}

// CheckMode returns an error, which says why, if the devices do not claim to have a mode. It creates nothing.
func CheckMode(devices []*Device, mode Mode) error {
	if err := CheckRanks(devices, mode.Transport); err != nil {
		return err
	}
	return devices[0].backend.CheckMode(backendsOf(devices), mode)
}

func backendsOf(devices []*Device) []backend.Device {
	backends := make([]backend.Device, len(devices))
	for rank, d := range devices {
		backends[rank] = d.backend
	}
	return backends
}

// NewHeap returns a heap of exactly that mode, with one rank per entry of devices, which may repeat.
// It runs no kernel, so it does not show that data arrives.
func NewHeap(ctx context.Context, devices []*Device, mode Mode) (*Heap, error) {
	if ctx == nil {
		return nil, errNoContext
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	leave, err := enterAll(devices)
	if err != nil {
		return nil, err
	}
	defer leave()
	if err := CheckMode(devices, mode); err != nil {
		return nil, err
	}
	if mode.Host {
		devices[0].report(unpinIfIdle())
	}
	p := newPool(slices.Clone(devices))
	if p.timeout, err = SetupTimeout(); err != nil {
		return nil, err
	}
	var infos []Info
	for _, d := range devices {
		infos = append(infos, d.info)
	}
	interrupted, release := followContext(ctx)
	defer release()
	spec := backend.ViewSpec{Mode: mode, Shift: endpointShift(infos), Timeout: p.timeout, Interrupted: interrupted}
	if p.view, err = devices[0].backend.NewView(ctx, backendsOf(devices), spec); err != nil {
		return nil, err
	}
	h := &Heap{pool: p, endpoints: p.view.Endpoints()}
	p.granularity = max(p.granularity, p.view.Granularity())
	p.offsets = spans.New(1 << h.endpoints.Shift)
	p.multicast.Store(mode.Multicast)
	if mode.Transport == Fabric || mode.Transport == Mapped && mode.Multicast {
		if err := p.rehearse(); err != nil {
			return nil, errors.Join(err, p.close())
		}
	}
	return h, nil
}

// followContext returns ctx.Err until release is called, since a view outlives the context of its set-up.
func followContext(ctx context.Context) (interrupted func() error, release func()) {
	var released atomic.Bool
	return func() error {
		if released.Load() {
			return nil
		}
		return ctx.Err()
	}, func() { released.Store(true) }
}

// SetupTimeout returns the longest that setting up a transport waits for any one thing.
func SetupTimeout() (time.Duration, error) { return backend.SetupTimeout() }

// endpointShift sizes an endpoint at twice the memory that every rank can have, to allow for fragmentation,
// and no more, since address space is finite too.
func endpointShift(devices []Info) uint32 {
	sharing := map[string]int64{}
	for _, d := range devices {
		sharing[d.ID]++
	}
	perRank := int64(math.MaxInt64)
	for _, d := range devices {
		perRank = min(perRank, d.MemoryBytes/sharing[d.ID])
	}
	return uint32(bits.Len64(uint64(max(perRank, minArenaBytes)-1))) + 1
}

// Endpoints returns where the ranks' memory is.
func (h *Heap) Endpoints() Endpoints {
	e := h.endpoints
	e.Mode.Multicast = h.pool.multicast.Load()
	return e
}

// EndpointsOf is Endpoints with the multicast of a rank's own group. The rank is in this process.
func (h *Heap) EndpointsOf(rank int) Endpoints {
	e := h.Endpoints()
	if size := e.Mode.GroupSize; size != 0 {
		return e.Next((rank - e.GroupStart) / size)
	}
	return e
}

// Alloc returns one buffer per rank, all at the same endpoint offset, aligned and padded to 512 bytes. Their
// contents are unspecified. The range is used again only after every rank has freed its buffer.
func (h *Heap) Alloc(t DType, n int) ([]Buffer, error) {
	if h.pool.team != nil {
		return nil, errShared
	}
	return h.pool.alloc(t, n)
}

func (h *Heap) size() int {
	if t := h.pool.team; t != nil {
		return len(t.left)
	}
	return len(h.pool.ranks)
}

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
//
// A shared heap's Close needs no peer. On fabric, and with multicast on a GPU, it unbinds memory that the
// peers' kernels reach, so those must have ended too.
func (h *Heap) Close() error { return h.pool.close() }
