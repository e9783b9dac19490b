package transport

import (
	"context"

	"github.com/weft-gpu/weft/internal/device"
)

// Opener is the type of Open.
type Opener func(context.Context, []*device.Device, device.Transport) (*device.Heap, Choice, error)

// NewOpener returns Open as a new process has it, with no verdicts.
func NewOpener() Opener { return newVerdicts().open }
