package cpu

import (
	"context"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/weft-gpu/weft/internal/cpurt"
	"github.com/weft-gpu/weft/internal/device/backend"
)

const (
	// unitBytes is the alignment of every transfer.
	unitBytes = 16
	// multicastObjects is an NVSwitch's limit, so that memory goes without multicast where it would on GPUs.
	multicastObjects = 128
)

type view struct {
	device    *device
	groups    int32
	endpoints *cpurt.Endpoints
	public    backend.Endpoints
}

// CheckMode has nothing to refuse: the runtime carries out every instruction.
func (d *device) CheckMode([]backend.Device, backend.Mode) error { return nil }

func (d *device) NewView(_ context.Context, ranks []backend.Device, spec backend.ViewSpec) (backend.View, error) {
	return d.newView(len(ranks), spec)
}

func (d *device) newView(ranks int, spec backend.ViewSpec) (*view, error) {
	groups := spec.Mode.Groups(ranks)
	endpoints, err := cpurt.ReserveGroups(ranks, groups)
	if err != nil {
		return nil, err
	}
	public := backend.Endpoints{Base: uint64(endpoints.First()), Shift: spec.Shift, Mode: spec.Mode, OwnAccess: true}
	if spec.Mode.Multicast {
		public.Multicast = uint64(endpoints.Multicast())
	}
	return &view{device: d, groups: int32(groups), endpoints: endpoints, public: public}, nil
}

func (v *view) Endpoints() backend.Endpoints { return v.public }
func (v *view) Granularity() int64           { return granularity }

func (v *view) Close() error {
	v.endpoints.Release()
	return nil
}

func (v *view) NewRange(offset, bytes int64, multicast bool) (*backend.Range, error) {
	r := &backend.Range{BindPart: func(rank int, part backend.Bindable, undo *backend.Undo) error {
		return v.bind(rank, offset, part, undo)
	}}
	if err := v.open(offset, bytes, multicast, &r.Setup); err != nil {
		return nil, err
	}
	return r, nil
}

// open takes a multicast object for each group, or makes a multicast to the range a fault.
func (v *view) open(offset, bytes int64, multicast bool, undo *backend.Undo) error {
	release := func() { v.device.multicasts.Add(-v.groups) }
	if !multicast {
		release = v.endpoints.Exclude(offset, bytes)
	} else if v.device.multicasts.Add(v.groups) > multicastObjects {
		release()
		return backend.ErrNoMulticast
	}
	undo.Add(func() error {
		release()
		return nil
	})
	return nil
}

func (v *view) bind(rank int, offset int64, part backend.Bindable, undo *backend.Undo) (err error) {
	bytes, _ := part.(borrowed)
	if m, own := part.(*memory); own {
		// A mapping of its own keeps the memory there for peers after its device has closed.
		if bytes, err = mmap(m.descriptor, int(m.bytes), unix.MAP_SHARED); err != nil {
			return err
		}
		undo.Add((&mapping{bytes: bytes}).Unmap)
		v.endpoints.BindAlias(rank, offset, bytes, uint64(m.home))
	} else {
		v.endpoints.Bind(rank, offset, bytes)
	}
	undo.Add(func() error {
		v.endpoints.Unbind(rank, offset)
		return nil
	})
	return nil
}

// borrowed is memory that its owner keeps mapped.
type borrowed []byte

func (borrowed) Release() error { return nil }

func (d *device) Borrow(p backend.Ptr, bytes, _ int64) (backend.Bindable, error) {
	if p%unitBytes != 0 {
		return nil, fmt.Errorf("pointer %#x is not aligned to %d bytes, as a window must be", p, unitBytes)
	}
	return borrowed(bytesAt(p, bytes)), d.CheckForeign(p, bytes)
}
