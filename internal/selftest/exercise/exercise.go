// Package exercise holds kernels that use every operation of the device header, and checks them against a
// reference. The tests and "weft doctor" run them.
package exercise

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

// Every launch has this shape.
const (
	launchCTAs        = 2
	launchThreads     = 64
	launchSharedBytes = 16 << 10
)

// Action is what a kernel does.
type Action uint32

// The actions of the transfers and reductions kernels.
const (
	actionPut Action = iota
	actionPutMasked
	actionGet
	actionRed
	actionPullRed
)

// The actions of the handoffs kernels.
const (
	putThenLoad Action = iota
	storeThenGet
	putThenGet
	ownPut
)

// Form is a set of variations on an action.
type Form uint32

// The variations.
const (
	multicast Form = 1 << iota
	counted
)

// Args is every kernel's parameter. The kernels' source says what the fields mean to each.
type Args struct {
	Context                     cftdev.Context
	In, Shared, Out             cftdev.Window
	Action                      Action
	Form                        Form
	Op, LaneBytes, Mask, Rounds uint32
}

// Bytes returns the parameter as a launch takes it.
func (a *Args) Bytes() []byte { return unsafe.Slice((*byte)(unsafe.Pointer(a)), unsafe.Sizeof(*a)) }

// KernelArgsBytes returns the parameter's size as the kernels see it.
func KernelArgsBytes() int { return int(C.weft_exercise_args_bytes) }

//go:embed source
var source embed.FS

// Sources returns the kernels for Device.Load.
func Sources() []device.KernelSource {
	var first *C.struct_weft_exercise
	count := C.weft_exercises(&first)
	sources := make([]device.KernelSource, count)
	for i, kernel := range unsafe.Slice(first, count) {
		name := C.GoString(kernel.name)
		sources[i] = device.KernelSource{
			Name:        name,
			Text:        fmt.Sprintf("#include \"source/exercise.cuh\"\nWEFT_EXERCISE(%s, %s)\n", name, C.GoString(kernel.body)),
			Headers:     []fs.FS{source},
			Threads:     launchThreads,
			SharedBytes: launchSharedBytes,
			Host:        cpurt.NewEntry(kernel.host),
		}
	}
	return sources
}
