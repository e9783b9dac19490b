package gpu

import (
	"errors"
	"fmt"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/sys/cuda"
)

// beaconBytes is the same on every host, since only whole allocations can be mapped.
const beaconBytes = 2 << 20

type beacon struct {
	backend.Undo
	gpu     *cuda.Device
	context *cuda.Context
	handle  cuda.FabricHandle
	address cuda.Address // where other beacons are mapped

	interrupted func() error
}

// asRefusal marks the errors that only mean that fabric handles do not work here. A lack of memory says nothing of that.
func asRefusal(err error) error {
	if cuda.HasStatus(err, cuda.OutOfMemory) {
		return classify(err)
	}
	return fmt.Errorf("%w: %w", backend.ErrRefused, err)
}

func (d *device) NewBeacon(interrupted func() error) (backend.Beacon, error) {
	if has, err := d.hardware.Has(cuda.FabricHandles); !has {
		return nil, err
	}
	context, err := d.hardware.Retain()
	if err != nil {
		return nil, err
	}
	b := &beacon{Undo: backend.Undo{context.Release}, gpu: d.hardware.Device, context: context, interrupted: interrupted}
	if err := b.light(); err != nil {
		return nil, errors.Join(asRefusal(err), b.Close())
	}
	return b, nil
}

func (b *beacon) light() error {
	var memory cuda.Memory
	err := patiently(b.interrupted, func() (err error) {
		memory, err = b.context.CreateMemory(beaconBytes, cuda.FabricExport)
		return err
	})
	if err != nil {
		return err
	}
	b.Add(func() error { return b.context.ReleaseMemory(memory) })
	if b.address, err = b.context.Reserve(beaconBytes, beaconBytes); err != nil {
		return err
	}
	b.Add(func() error { return b.context.Unreserve(b.address, beaconBytes) })
	return patiently(b.interrupted, func() (err error) {
		b.handle, err = b.context.ExportFabric(memory)
		return err
	})
}

func (b *beacon) Handle() backend.FabricHandle { return backend.FabricHandle(b.handle) }

func (b *beacon) Reach(other backend.FabricHandle) error {
	var memory cuda.Memory
	err := patiently(b.interrupted, func() (err error) {
		memory, err = b.context.ImportFabric(cuda.FabricHandle(other))
		return err
	})
	if err != nil {
		return asRefusal(err)
	}
	if err := b.context.Map(b.address, beaconBytes, memory, []*cuda.Device{b.gpu}); err != nil {
		return errors.Join(asRefusal(err), b.context.ReleaseMemory(memory))
	}
	return errors.Join(b.context.Unmap(b.address, beaconBytes), b.context.ReleaseMemory(memory))
}
