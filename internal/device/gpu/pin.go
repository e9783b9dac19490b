package gpu

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"
)

// pin lets every GPU reach some host memory. It holds a context, whose end would undo that.
func (h *hardware) pin(at unsafe.Pointer, bytes int64) (unpin func() error, err error) {
	context, err := h.Retain()
	if err != nil {
		return nil, err
	}
	if err := context.RegisterHost(at, bytes); err != nil {
		return nil, errors.Join(fmt.Errorf("pinning %d bytes of host memory: %w", bytes, classify(err)), context.Release())
	}
	return func() error { return errors.Join(context.UnregisterHost(at), context.Release()) }, nil
}

// retired holds the steps that free pinned memory which is out of use. Unpinning waits for running kernels, and
// those may be waiting for the caller.
var retired struct {
	sync.Mutex
	steps   []func() error // in the order to take them
	devices int            // that are open
}

// retire leaves a step to Unpin, unless no device is open that could call it.
func retire(step func() error) error {
	retired.Lock()
	retired.steps = append(retired.steps, step)
	last := retired.devices == 0
	retired.Unlock()
	if last {
		return Unpin()
	}
	return nil
}

func countDevices(change int) {
	retired.Lock()
	defer retired.Unlock()
	retired.devices += change
}

// HasRetired reports whether Unpin has anything to free.
func HasRetired() bool {
	retired.Lock()
	defer retired.Unlock()
	return len(retired.steps) > 0
}

// unpinning keeps the steps in order, without making retire wait for them.
var unpinning sync.Mutex

// Unpin frees the host memory of closed heaps. If there is any, it may wait for every running kernel.
func Unpin() (err error) {
	unpinning.Lock()
	defer unpinning.Unlock()
	retired.Lock()
	steps := retired.steps
	retired.steps = nil
	retired.Unlock()
	for _, step := range steps {
		err = errors.Join(err, step())
	}
	return err
}
