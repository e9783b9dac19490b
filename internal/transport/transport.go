// Package transport chooses how a group of ranks reach each other.
package transport

import (
	"context"
	"errors"

	"github.com/weft-gpu/weft/internal/device"
)

// Choice is the mode that Open chose, and why it is no better.
type Choice struct {
	Mode    device.Mode
	Skipped []Skip // best first
}

// Skip is a mode that the ranks cannot have.
type Skip struct {
	Mode   device.Mode
	Reason string
}

func (s Skip) String() string { return s.Mode.String() + ": " + s.Reason }

// Open returns a fresh heap of the plain mode of the forced transport or, if that is zero, of the devices.
func Open(ctx context.Context, devices []*device.Device, forced device.Transport) (*device.Heap, Choice, error) {
	if len(devices) == 0 {
		return nil, Choice{}, errors.New("devices is empty")
	}
	if err := devices[0].Check(); err != nil {
		return nil, Choice{}, err
	}
	mode := device.Mode{Transport: forced}
	if forced == 0 {
		mode.Transport = devices[0].Plain()
	}
	if mode.Transport == device.CPU {
		best := device.Mode{Transport: device.CPU, Multicast: true, Counted: true}
		if heap, err := device.NewHeap(ctx, devices, best); err == nil {
			return heap, Choice{Mode: best}, nil
		}
	}
	heap, err := device.NewHeap(ctx, devices, mode)
	return heap, Choice{Mode: mode}, err
}
