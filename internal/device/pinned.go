package device

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/device/spans"
)

const (
	// Slabs double in size from the least to the most, so that a program that moves little pins little.
	minSlabBytes   = 1 << 20
	maxSlabBytes   = 16 << 20
	maxPinnedBytes = 1 << 30
)

// pinnedPool hands out page-locked host memory. It frees none before Close, since freeing waits for running
// kernels.
type pinnedPool struct {
	backend backend.Device

	mu    sync.Mutex
	slabs []*slab
	total int64
}

type slab struct {
	mapping backend.HostMapping
	spans   *spans.Allocator
}

// hostRange is a part of a slab.
type hostRange struct {
	slab          *slab
	offset, bytes int64
}

func (r hostRange) ptr() Ptr { return r.slab.mapping.Ptr() + Ptr(r.offset) }

func (r hostRange) memory() []byte {
	end := r.offset + r.bytes
	return r.slab.mapping.Bytes()[r.offset:end:end]
}

// tryTake finds room without growing the pool.
func (p *pinnedPool) tryTake(bytes int64) (hostRange, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.slabs {
		if offset, ok := s.spans.Take(padded(bytes)); ok {
			return hostRange{s, offset, bytes}, true
		}
	}
	return hostRange{}, false
}

func (p *pinnedPool) take(bytes int64) (hostRange, error) {
	if r, ok := p.tryTake(bytes); ok {
		return r, nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	size := roundUp(max(padded(bytes), min(p.total, maxSlabBytes)), minSlabBytes)
	mapping, err := p.backend.NewHostMemory(int(size))
	if err != nil {
		return hostRange{}, fmt.Errorf("cannot pin %d bytes of host memory: %w", size, err)
	}
	s := &slab{mapping: mapping, spans: spans.New(size)}
	p.slabs, p.total = append(p.slabs, s), p.total+size
	offset, _ := s.spans.Take(padded(bytes))
	return hostRange{s, offset, bytes}, nil
}

func (p *pinnedPool) give(r hostRange) {
	p.mu.Lock()
	defer p.mu.Unlock()
	r.slab.spans.Give(r.offset, padded(r.bytes))
}

func (p *pinnedPool) freeAll() (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.slabs {
		err = errors.Join(err, s.mapping.Unmap())
	}
	p.slabs = nil
	return err
}

// Pinned is host memory that kernels can read and write while they run. Device.Close unmaps it.
type Pinned struct {
	pool     *pinnedPool
	host     hostRange
	released atomic.Bool
}

// AllocPinned returns up to 1 GiB of zeroed memory at an address that is a multiple of 512.
func (d *Device) AllocPinned(bytes int) (*Pinned, error) {
	if bytes < 0 || bytes > maxPinnedBytes {
		return nil, fmt.Errorf("bytes is %d: want 0 to %d", bytes, maxPinnedBytes)
	}
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.leave()
	d.poll()
	host, err := d.pinned.take(int64(bytes))
	if err != nil {
		return nil, err
	}
	clear(host.memory())
	return &Pinned{pool: &d.pinned, host: host}, nil
}

// Bytes returns the memory as Go sees it.
func (p *Pinned) Bytes() []byte { return p.host.memory() }

// Ptr returns the memory's address for kernels.
func (p *Pinned) Ptr() Ptr { return p.host.ptr() }

// Release makes the memory available for reuse at once. Calling it again does nothing.
func (p *Pinned) Release() {
	if !p.released.Swap(true) {
		p.pool.give(p.host)
	}
}
