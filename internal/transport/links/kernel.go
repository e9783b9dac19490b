package links

/*
#cgo CXXFLAGS: -std=c++17 -O2 -g0 -Wall -I${SRCDIR}/../../../cftdev/include
#include "source/link_args.h"
void* weft_link_entry(void);
*/
import "C"

import (
	"context"
	"embed"
	"fmt"
	"io/fs"

	_ "github.com/weft-gpu/weft/cftdev/include" // Rebuilds this package when the header changes.
	"github.com/weft-gpu/weft/internal/cpurt"
	"github.com/weft-gpu/weft/internal/device"
)

const (
	threads     = 32
	sharedBytes = C.WEFT_LINK_SHARED_BYTES
)

//go:embed source
var source embed.FS

// Headers holds the kernel's source files.
func Headers() fs.FS {
	headers, _ := fs.Sub(source, "source") // the name is valid
	return headers
}

// Source returns the kernel.
func Source() device.KernelSource {
	return device.KernelSource{
		Name:        "check_link",
		Text:        `#include "link.cuh"` + "\n",
		Headers:     []fs.FS{Headers()},
		Threads:     threads,
		SharedBytes: sharedBytes,
		Host:        cpurt.NewEntry(C.weft_link_entry()),
	}
}

// Load loads the kernel on d, unless it is there. The first call waits for the GPU's running kernels.
func Load(ctx context.Context, d *device.Device, t device.Transport) (*device.Kernel, error) {
	kernels, err := d.Load(ctx, t, "link check", func() []device.KernelSource { return []device.KernelSource{Source()} })
	if err != nil {
		return nil, fmt.Errorf("loading the link check: %w", err)
	}
	return kernels[0], nil
}
