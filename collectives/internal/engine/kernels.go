package engine

/*
#include "src/args.h"
*/
import "C"

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/kernels"
)

// family is the kernels of one protocol.
type family struct {
	general *device.Kernel
	sums    [device.BFloat16 + 1]*device.Kernel // by dtype
}

func (f *family) kernel(d *Descriptor) *device.Kernel {
	switch {
	case d.Op == 0: // A copy has no type.
		return f.sums[device.Float32]
	case d.Op == Sum && d.DType <= device.BFloat16:
		return f.sums[d.DType]
	}
	return f.general
}

// Kernels is the collective kernels, loaded on one device.
type Kernels struct {
	packets, tiles family
	portBytes      int
	// ResidentCTAs is how many CTAs of any of them the device can run at once.
	ResidentCTAs int
}

// Load compiles and loads the kernels, unless the device has them already.
func Load(ctx context.Context, d *device.Device) (*Kernels, error) {
	k := &Kernels{ResidentCTAs: math.MaxInt}
	switch {
	case !d.Info().GPU:
		k.portBytes = C.WEFT_CPU_PORT_BYTES
	case d.Staged():
		k.portBytes = C.WEFT_GPU_PORT_BYTES
	}
	sources := kernels.Sources(portsOffset(C.WEFT_MAX_PROGRAM_WORDS) + k.portsBytes(C.WEFT_MAX_THREADS))
	loaded, err := d.Load(ctx, "collectives", func() []device.KernelSource { return sources })
	if err != nil {
		return nil, err
	}
	for _, kernel := range loaded {
		k.ResidentCTAs = min(k.ResidentCTAs, kernel.ResidentCTAs())
	}
	named := func(name string) *device.Kernel {
		return loaded[slices.IndexFunc(sources, func(s device.KernelSource) bool { return s.Name == name })]
	}
	for protocol, f := range map[string]*family{"packets": &k.packets, "tiles": &k.tiles} {
		f.general = named("weft_" + protocol + "_general")
		for t := device.Float32; t <= device.BFloat16; t++ {
			f.sums[t] = named(fmt.Sprintf("weft_%s_sum_%v", protocol, t))
		}
	}
	return k, nil
}

// portsOffset is where in shared memory the ports follow a program.
func portsOffset(programWords int) int {
	return int(roundUp(C.WEFT_FRAME_BYTES+int64(programWords)*C.WEFT_BYTES_PER_WORD, 128))
}

func (k *Kernels) portsBytes(threads int) int {
	return int(ceilDiv(int64(threads), warpThreads)) * k.portBytes
}

func kernelType(t device.DType) C.ushort {
	return [...]C.ushort{
		device.Float32: C.WEFT_FLOAT32, device.Float16: C.WEFT_FLOAT16, device.BFloat16: C.WEFT_BFLOAT16,
		device.Float64: C.WEFT_FLOAT64, device.Int32: C.WEFT_INT32, device.Int64: C.WEFT_INT64, device.Uint8: C.WEFT_UINT8,
	}[t]
}
