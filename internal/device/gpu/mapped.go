package gpu

import (
	"fmt"

	"github.com/weft-gpu/weft/internal/cuda"
	"github.com/weft-gpu/weft/internal/device/backend"
)

// mappedView is one address reservation that holds every rank's endpoint and, after them, the multicast one.
type mappedView struct {
	*view
	users []*cuda.Device
}

func newMappedView(common *view) (backend.View, error) {
	v := &mappedView{view: common}
	for _, gpu := range v.gpus {
		v.users = append(v.users, gpu.hardware.Device)
	}
	context, e := v.contexts[0], &v.endpoints
	unicastBytes := int64(len(v.ranks)) << e.Shift
	bytes := unicastBytes
	if e.Mode.Multicast {
		unit, err := context.MulticastGranularity(len(v.gpus), v.granularity)
		if err != nil {
			return nil, err
		}
		if err := v.alignTo(unit); err != nil {
			return nil, err
		}
		bytes += 1 << e.Shift
	}
	base, err := context.Reserve(bytes, v.granularity)
	if err != nil {
		return nil, classify(err)
	}
	v.Add(func() error { return context.Unreserve(base, bytes) })
	e.Base, e.OwnAccess = uint64(base), true
	if e.Mode.Multicast {
		e.Multicast = e.Base + uint64(unicastBytes)
	}
	return v, nil
}

func (v *mappedView) NewRange(offset, bytes int64) (_ *backend.Range, err error) {
	r, e := &backend.Range{}, v.endpoints
	defer r.Setup.CloseIfFailed(&err)
	var object cuda.Memory
	if e.Mode.Multicast {
		if object, err = v.newMulticast(offset, bytes, &r.Setup); err != nil {
			return nil, classify(err)
		}
	}
	r.BindPart = v.binder(func(rank int, handle cuda.Memory, undo *backend.Undo) error {
		context, address := v.context(rank), cuda.Address(e.Base)+cuda.Address(int64(rank)<<e.Shift+offset)
		if err := context.Map(address, bytes, handle, v.users); err != nil {
			return err
		}
		undo.Add(func() error { return context.Unmap(address, bytes) })
		if !e.Mode.Multicast {
			return nil
		}
		if err := patiently(func() error { return context.BindMulticast(object, handle, bytes) }); err != nil {
			return err
		}
		undo.Add(func() error { return context.UnbindMulticast(object, bytes) })
		return nil
	})
	return r, nil
}

// newMulticast maps a new multicast object of all the GPUs. Each range has its own, because an object's
// size is fixed and takes room in the switch whether it is bound or not.
func (v *mappedView) newMulticast(offset, bytes int64, undo *backend.Undo) (object cuda.Memory, err error) {
	first := v.contexts[0]
	err = patiently(func() (err error) {
		object, err = first.CreateMulticast(len(v.gpus), bytes)
		return err
	})
	if err != nil {
		return 0, err
	}
	undo.Add(func() error { return first.ReleaseMemory(object) })
	for i, context := range v.contexts {
		if err := patiently(func() error { return context.JoinMulticast(object) }); err != nil {
			return object, fmt.Errorf("on %v: %w", v.gpus[i].hardware, err)
		}
	}
	address := cuda.Address(v.endpoints.Multicast) + cuda.Address(offset)
	if err := patiently(func() error { return first.Map(address, bytes, object, v.users) }); err != nil {
		return object, err
	}
	undo.Add(func() error { return first.Unmap(address, bytes) })
	return object, nil
}
