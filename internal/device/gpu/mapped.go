package gpu

import (
	"context"
	"errors"
	"fmt"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/sys/cuda"
)

// mappedView is one address reservation that holds every rank's endpoint and, after them, the multicast ones.
type mappedView struct {
	*view
	users []*cuda.Device
}

func newMappedView(common *view) (backend.View, error) {
	v := &mappedView{view: common}
	if err := v.fitLimits(); err != nil {
		return nil, err
	}
	return v, v.reserve()
}

func (v *mappedView) fitLimits() error {
	// Every rank counts all groups, whichever are in its process.
	e, endpoints := &v.endpoints, len(v.ranks)
	if e.Mode.Multicast {
		endpoints += e.Mode.Groups(len(v.ranks))
	}
	if e.OwnAccess, e.Shift = true, min(e.Shift, affordableShift(endpoints)); !e.Mode.Multicast {
		return nil
	}
	unit, err := v.contexts[0].MulticastGranularity(v.members, v.granularity, v.export)
	if err != nil {
		return err
	}
	return v.alignTo(unit)
}

func (v *mappedView) reserve() error {
	for _, gpu := range v.gpus {
		v.users = append(v.users, gpu.hardware.Device)
	}
	context, e := v.contexts[0], &v.endpoints
	unicastBytes := int64(len(v.ranks)) << e.Shift
	bytes := unicastBytes + int64(len(v.groups()))<<e.Shift
	base, err := context.Reserve(bytes, v.granularity)
	if err != nil {
		return classify(err)
	}
	reservedBytes.Add(bytes)
	v.Add(func() error {
		reservedBytes.Add(-bytes)
		return context.Unreserve(base, bytes)
	})
	if e.Base = uint64(base); e.Mode.Multicast {
		e.Multicast = e.Base + uint64(unicastBytes)
	}
	return nil
}

// mappedRange is the steps that fill one range.
type mappedRange struct {
	*mappedView
	offset, bytes int64
}

func (v *mappedView) NewRange(offset, bytes int64, multicast bool) (_ *backend.Range, err error) {
	r, m := &backend.Range{}, &mappedRange{v, offset, bytes}
	defer r.Setup.CloseIfFailed(&err)
	objects := m.objects(multicast)
	for _, object := range objects {
		if err := object.open(&r.Setup); err != nil {
			return nil, classifyMulticast(err)
		}
	}
	r.BindPart = v.binder(func(rank int, handle cuda.Memory, undo *backend.Undo) error {
		if err := m.mapPart(rank, handle, undo); err != nil || !multicast {
			return err
		}
		return objects[v.groupIndex(rank)].bind(v.context(rank), handle, bytes, undo)
	})
	return r, nil
}

func (v *mappedView) Connect(context.Context) []backend.Stage { return nil }

// Share binds and maps the multicast object in a stage of their own. Those calls block until its team is
// full, which is for ever if a peer has died, and by then every rank has said that it has joined.
func (v *mappedView) Share(offset, bytes int64, multicast bool, part backend.Bindable, undo *backend.Undo) []backend.Stage {
	m, own := &mappedRange{v, offset, bytes}, part.(*memory)
	objects := m.objects(multicast)
	offer := func([]backend.Handles) (out backend.Handles, err error) {
		if err := v.checkExportable(own); err != nil {
			return out, err
		}
		if err := v.binder(m.mapPart)(v.rank, own, undo); err != nil {
			return out, err
		}
		if err := v.offer(own.handle, &out); err != nil || !multicast || v.rank != v.endpoints.GroupStart {
			return out, err
		}
		if err := objects[0].create(undo); err != nil {
			return out, classifyMulticast(err)
		}
		err = v.offer(objects[0].handle, &out)
		return out, err
	}
	accept := func(from []backend.Handles) (backend.Handles, error) {
		if err := m.acceptAll(from, undo); err != nil || !multicast {
			return backend.Handles{}, classify(err)
		}
		return backend.Handles{}, classifyMulticast(objects[0].adopt(from, undo))
	}
	if !multicast {
		return []backend.Stage{offer, accept}
	}
	return []backend.Stage{offer, accept, func([]backend.Handles) (_ backend.Handles, err error) {
		if err = objects[0].bind(v.contexts[0], own.handle, bytes, undo); err == nil {
			err = objects[0].mapAll(undo)
		}
		return backend.Handles{}, classifyMulticast(err)
	}}
}

// acceptAll maps every peer's memory.
func (m *mappedRange) acceptAll(from []backend.Handles, undo *backend.Undo) error {
	for rank, handles := range from {
		if rank == m.rank {
			continue
		}
		handle, err := m.accept(handles, 0)
		if err == nil {
			err = errors.Join(m.mapPart(rank, handle, undo), m.contexts[0].ReleaseMemory(handle))
		}
		if err != nil {
			return fmt.Errorf("mapping the memory of rank %d, on %s: %w", rank, m.names[rank], err)
		}
	}
	return nil
}

func (m *mappedRange) mapPart(rank int, handle cuda.Memory, undo *backend.Undo) error {
	context, e := m.context(rank), m.endpoints
	address := cuda.Address(e.Base) + cuda.Address(int64(rank)<<e.Shift+m.offset)
	if err := context.Map(address, m.bytes, handle, m.users); err != nil {
		return err
	}
	undo.Add(func() error { return context.Unmap(address, m.bytes) })
	return nil
}
