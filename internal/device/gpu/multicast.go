package gpu

import (
	"errors"
	"fmt"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/sys/cuda"
)

// multicastObject is one group's multicast of a range. Each range has its own, because an object's size is fixed and
// takes room in the switch whether it is bound or not.
type multicastObject struct {
	*mappedRange
	group  multicastGroup
	handle cuda.Memory
}

// objects returns one for each group in this process, not yet created, or none.
func (m *mappedRange) objects(multicast bool) (objects []*multicastObject) {
	if !multicast {
		return nil
	}
	for _, group := range m.groups() {
		objects = append(objects, &multicastObject{mappedRange: m, group: group})
	}
	return objects
}

// open readies the object of a group whose ranks are all in this process.
func (o *multicastObject) open(undo *backend.Undo) error {
	if err := o.create(undo); err != nil {
		return err
	}
	if err := o.join(); err != nil {
		return err
	}
	if err := o.tryBind(); err != nil {
		return fmt.Errorf("on %v: %w", o.group.gpus[0].hardware, err)
	}
	return o.mapAll(undo)
}

// tryBind finds out whether the switch had room for the object, which only a bind tells. The ranks of a window
// bind at different times, and have to know before the first does.
func (o *multicastObject) tryBind() error {
	context := o.group.contexts[0]
	trial, err := context.CreateMemory(o.granularity, o.export)
	if err != nil {
		return err
	}
	var undo backend.Undo
	err = o.bind(context, trial, o.granularity, &undo)
	return errors.Join(err, undo.Close(), context.ReleaseMemory(trial))
}

func (o *multicastObject) create(undo *backend.Undo) error {
	context := o.group.contexts[0]
	err := patiently(o.interrupted, func() (err error) {
		o.handle, err = context.CreateMulticast(o.members, o.bytes, o.export)
		return err
	})
	if err == nil {
		undo.Add(func() error { return context.ReleaseMemory(o.handle) })
	}
	return err
}

// adopt joins the object that the group's first rank has offered.
func (o *multicastObject) adopt(from []backend.Handles, undo *backend.Undo) (err error) {
	if first := o.endpoints.GroupStart; o.rank != first {
		if o.handle, err = o.accept(from[first], 1); err != nil {
			return fmt.Errorf("the multicast object of rank %d: %w", first, err)
		}
		undo.Add(func() error { return o.contexts[0].ReleaseMemory(o.handle) })
	}
	return o.join()
}

func (o *multicastObject) join() error {
	return o.group.join(o.interrupted, func(context *cuda.Context) error { return context.JoinMulticast(o.handle) })
}

// mapAll lets the group's GPUs reach the object, and no others.
func (o *multicastObject) mapAll(undo *backend.Undo) error {
	context, address := o.group.contexts[0], cuda.Address(o.group.endpoints.Multicast)+cuda.Address(o.offset)
	var users []*cuda.Device
	for _, gpu := range o.group.gpus {
		users = append(users, gpu.hardware.Device)
	}
	if err := patiently(o.interrupted, func() error { return context.Map(address, o.bytes, o.handle, users) }); err != nil {
		return err
	}
	undo.Add(func() error { return context.Unmap(address, o.bytes) })
	return nil
}

func (o *multicastObject) bind(context *cuda.Context, memory cuda.Memory, bytes int64, undo *backend.Undo) error {
	if err := patiently(o.interrupted, func() error { return context.BindMulticast(o.handle, memory, bytes) }); err != nil {
		return err
	}
	undo.Add(func() error { return context.UnbindMulticast(o.handle, bytes) })
	return nil
}
