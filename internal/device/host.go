package device

import (
	"errors"
	"fmt"
	"sync"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/device/gpu"
)

// ErrNoWindows is why a heap in host memory refuses what needs peers to reach device memory.
var ErrNoWindows = fmt.Errorf("%w: the ranks meet in host memory, so no peer can reach a GPU's own memory", ErrUnavailable)

// inHost reports whether the pool's memory is the host's. Such a pool shares all of its arenas and keeps them until it
// closes, since their addresses cannot be given other memory without waiting for running kernels.
func (p *pool) inHost() bool { return p.view != nil && p.view.Endpoints().Mode.Host }

func (p *pool) newMemory(d *Device, bytes int64) (backend.Memory, error) {
	if view, ok := p.view.(backend.SharedView); ok && p.inHost() {
		return view.NewMemory(bytes)
	}
	return d.backend.NewMemory(bytes)
}

// AllocPlain is Alloc, but gives each rank plain memory of its device.
func (h *Heap) AllocPlain(t DType, n int) (buffers []Buffer, err error) {
	for _, d := range h.pool.ranks {
		b, err := d.Alloc(t, n)
		if err != nil {
			for _, made := range buffers {
				err = errors.Join(err, made.Free())
			}
			return nil, err
		}
		buffers = append(buffers, b)
	}
	return buffers, nil
}

// openGPUs has every open Device of a GPU as a key.
var openGPUs sync.Map

// unpinning lets one caller at a time pause several devices.
var unpinning sync.Mutex

// unpinIfIdle frees the host memory of closed heaps, if no GPU has work that this would wait for. Each new heap in host
// memory tries that, and a device's Close frees whatever is left.
func unpinIfIdle() error {
	unpinning.Lock()
	defer unpinning.Unlock()
	if !gpu.HasRetired() {
		return nil
	}
	unpin := gpu.Unpin
	for key := range openGPUs.Range {
		d, inner := key.(*Device), unpin
		if d.enter() != nil {
			return nil // It is closing.
		}
		defer d.leave()
		unpin = func() error {
			_, err := d.tryPause(inner)
			return err
		}
	}
	return unpin()
}
