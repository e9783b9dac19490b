package transport

import (
	"context"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/job/peers"
)

// Opener is the type of Open.
type Opener func(context.Context, []*device.Device, device.Transport) (*device.Heap, Choice, error)

// NewOpener returns Open as a new process has it, with no remembered results.
func NewOpener() Opener { return newCheckCache().open }

// NewSharedOpener is NewOpener for OpenShared.
func NewSharedOpener() func(context.Context, *device.Device, device.Transport, peers.Group) (*device.Heap, Choice, error) {
	return newCheckCache().openShared
}

// PretendEmbedded makes this program count as a C library or plugin until undo is called.
func PretendEmbedded() (undo func()) {
	embedded = true
	return func() { embedded = false }
}
