// Package ctaexercise holds kernels that call the device header's collectives, for tests.
package ctaexercise

/*
#cgo CXXFLAGS: -std=c++17 -O1 -g0 -Wall -I${SRCDIR}/../../../cftdev/include
#include "host.h"
*/
import "C"

import (
	"embed"
	"fmt"
	"io/fs"
	"unsafe"

	"github.com/weft-gpu/weft/cftdev"
	_ "github.com/weft-gpu/weft/cftdev/include" // Rebuilds the host build when the header changes.
	"github.com/weft-gpu/weft/internal/cpurt"
	"github.com/weft-gpu/weft/internal/device"
)

// The limits of a launch.
const (
	MaxThreads = 256
	MaxCalls   = 16
)

// Action is what a call does.
type Action uint32

// The actions. SetRound makes Count the number of the channel's last round.
const (
	AllReduce Action = iota
	ReduceScatter
	AllGather
	SetRound
)

// Form is an op and an element type.
type Form uint32

// The forms. Only the sums serve ReduceScatter and AllGather.
const (
	SumFloat Form = iota
	SumBFloat
	SumI64
	MinFloat
	MaxHalf
	MaxDouble
	MinI32
	MaxU32
	MinU64
)

// Call is one collective. It clears its input, and XORs the result into its output.
type Call struct {
	Action Action
	Form   Form
	Count  uint32
	// In and Out are offsets in the CTA's lane.
	In, Out uint32
}

// Args is both kernels' parameter. Their source says what the fields mean.
type Args struct {
	Context                               cftdev.Context
	Data, Successes                       device.Ptr
	LaneBytes, SharedBytes, Dawdle, Count uint32
	Calls                                 [MaxCalls]Call
}

// Bytes returns the parameter as a launch takes it.
func (a *Args) Bytes() []byte { return unsafe.Slice((*byte)(unsafe.Pointer(a)), unsafe.Sizeof(*a)) }

// KernelArgsBytes returns the parameter's size as the kernels see it.
func KernelArgsBytes() int { return int(C.weft_cta_args_bytes) }

//go:embed source
var source embed.FS

// Sources returns the script kernel and then the chain kernel, for Device.Load.
func Sources(sharedBytes int) []device.KernelSource {
	kernel := func(name string, host unsafe.Pointer) device.KernelSource {
		return device.KernelSource{
			Name:        "cta_" + name,
			Text:        fmt.Sprintf("#include \"source/calls.cuh\"\nWEFT_CTA_EXERCISE(%s)\n", name),
			Headers:     []fs.FS{source},
			Threads:     MaxThreads,
			SharedBytes: sharedBytes,
			Host:        cpurt.NewEntry(host),
		}
	}
	return []device.KernelSource{kernel("script", C.weft_cta_script), kernel("chain", C.weft_cta_chain)}
}
