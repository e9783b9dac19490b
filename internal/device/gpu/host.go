package gpu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/sys/cuda"
	"github.com/weft-gpu/weft/internal/sys/memfd"
)

// hostShift bounds an endpoint in host memory, which holds only scratch space and reservations.
const hostShift = 33

func (g group) checkHost(backend.Mode) error {
	if err := g.require(cuda.HostRegistration, "pinning host memory"); err != nil {
		return err
	}
	return g.require(cuda.HostPointers, "reaching pinned memory at its host address")
}

// hostView is a range of this process's addresses that holds every rank's endpoint in pinned host memory.
// cuMemCreate can make host memory too, but many containers and NUMA layouts refuse that.
type hostView struct {
	*view
	base unsafe.Pointer
	// unbound is set if some retired memory may lie in the range.
	unbound bool
}

func newHostView(common *view) (*hostView, error) {
	v, e := &hostView{view: common}, &common.endpoints
	e.Shift, e.OwnAccess = min(e.Shift, hostShift), true
	bytes := uintptr(len(v.ranks)) << e.Shift
	base, err := unix.MmapPtr(-1, 0, nil, bytes, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return nil, fmt.Errorf("reserving %d bytes of addresses: %w", bytes, os.NewSyscallError("mmap", err))
	}
	v.base, e.Base = base, uint64(uintptr(base))
	v.Add(func() error { return retire(func() error { return munmap(base, bytes) }) })
	return v, nil
}

func (v *hostView) NewMemory(bytes int64) (backend.Memory, error) {
	descriptor, err := memfd.New(bytes)
	if err != nil {
		return nil, err
	}
	return &hostMemory{gpu: v.gpus[0].hardware, descriptor: descriptor, bytes: bytes}, nil
}

func (v *hostView) NewRange(offset, _ int64, _ bool) (*backend.Range, error) {
	return &backend.Range{BindPart: func(rank int, part backend.Bindable, undo *backend.Undo) error {
		return v.bind(rank, offset, part.(*hostMemory), undo)
	}}, nil
}

func (v *hostView) Connect(context.Context) []backend.Stage { return nil }

func (v *hostView) Share(offset, bytes int64, _ bool, part backend.Bindable, undo *backend.Undo) []backend.Stage {
	own := part.(*hostMemory)
	offer := func([]backend.Handles) (out backend.Handles, err error) {
		if err = v.bind(v.rank, offset, own, undo); err == nil {
			out.Files, err = memfd.Offer(own.descriptor)
		}
		return out, err
	}
	accept := func(from []backend.Handles) (backend.Handles, error) {
		for rank, handles := range from {
			if rank == v.rank {
				continue
			}
			descriptor, err := memfd.Accept(handles.Files, bytes)
			if err == nil {
				err = v.bind(rank, offset, &hostMemory{gpu: own.gpu, descriptor: descriptor, bytes: bytes}, undo)
			}
			if err != nil {
				return backend.Handles{}, fmt.Errorf("mapping the memory of rank %d: %w", rank, err)
			}
		}
		return backend.Handles{}, nil
	}
	return []backend.Stage{offer, accept}
}

func (v *hostView) bind(rank int, offset int64, m *hostMemory, undo *backend.Undo) error {
	// An open heap unbinds only what a failed allocation had bound, so this wait is rare.
	if v.unbound {
		if err := Unpin(); err != nil {
			return err
		}
		v.unbound = false
	}
	at := unsafe.Add(v.base, int64(rank)<<v.endpoints.Shift+offset)
	if _, err := m.mmap(at, unix.MAP_FIXED); err != nil {
		return err
	}
	unpin, err := m.gpu.pin(at, m.bytes)
	if err == nil {
		undo.Add(func() error {
			v.unbound = true
			return retire(unpin)
		})
	}
	return err
}

// hostMemory is a file in memory. Each mapping of it is pinned by itself.
type hostMemory struct {
	gpu        *hardware
	descriptor int
	bytes      int64
}

func (m *hostMemory) Release() error { return os.NewSyscallError("close", unix.Close(m.descriptor)) }

func (m *hostMemory) Replace(backend.Mapping) error {
	return errors.New("pinned host memory cannot be moved")
}

func (m *hostMemory) Map() (backend.Mapping, error) {
	at, err := m.mmap(nil, 0)
	if err != nil {
		return nil, err
	}
	unpin, err := m.gpu.pin(at, m.bytes)
	if err != nil {
		return nil, errors.Join(err, munmap(at, uintptr(m.bytes)))
	}
	return &pinnedMapping{at, func() error { return errors.Join(unpin(), munmap(at, uintptr(m.bytes))) }}, nil
}

func (m *hostMemory) mmap(at unsafe.Pointer, flags int) (unsafe.Pointer, error) {
	at, err := unix.MmapPtr(m.descriptor, 0, at, uintptr(m.bytes), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|flags)
	return at, os.NewSyscallError("mmap", err)
}

func munmap(at unsafe.Pointer, bytes uintptr) error {
	return os.NewSyscallError("munmap", unix.MunmapPtr(at, bytes))
}

type pinnedMapping struct {
	at   unsafe.Pointer
	free func() error
}

func (m *pinnedMapping) Ptr() backend.Ptr { return backend.Ptr(m.at) }
func (m *pinnedMapping) Unmap() error     { return retire(m.free) }
