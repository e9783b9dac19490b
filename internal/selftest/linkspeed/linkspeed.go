// Package linkspeed has the kernels that time a link between two ranks. They use the device header, and build for every transport.
package linkspeed

/*
#cgo CXXFLAGS: -std=c++17 -O2 -g0 -Wall -I${SRCDIR} -I${SRCDIR}/../../../cftdev/include
void* weft_p2p_signals_entry(void);
void* weft_p2p_payloads_entry(void);
unsigned long weft_p2p_args_bytes(void);
*/
import "C"

import (
	"context"
	"embed"
	"fmt"
	"io/fs"
	"unsafe"

	"github.com/weft-gpu/weft/cftdev"
	_ "github.com/weft-gpu/weft/cftdev/include" // Rebuilds this package when the header changes.
	"github.com/weft-gpu/weft/internal/cpurt"
	"github.com/weft-gpu/weft/internal/device"
)

// These are source/common.cuh's.
const (
	MaxLanes    = 15
	Threads     = 256
	SharedBytes = 34 << 10
)

// Action is what a launch does on each of its lanes.
type Action uint32

// The actions.
const (
	// Meet ends when the peer has launched its own.
	Meet Action = iota
	// Ping and Pong pass a flag to and fro.
	Ping
	Pong
	// Fill writes a payload to the rank's own memory, and Put to the peer's.
	Fill
	Put
	// Get checks a payload in the peer's memory, and Verify in the rank's own.
	Get
	Verify
)

// Waits says whether the action is the signals kernel's, and so needs the peer's to be running.
func (a Action) Waits() bool { return a <= Pong }

// Lane is source/common.cuh's.
type Lane struct {
	base, multicast                  uint64
	shift, ranks, rank, capabilities uint32

	Local                  device.Ptr
	Offset                 uint64
	SentSeed, ExpectedSeed uint64
	peer                   uint64
}

// NewLane returns the way from one to another of a heap's ranks.
func NewLane(e device.Endpoints, ranks, rank, peer int) Lane {
	return Lane{
		base: e.Base, multicast: e.Multicast, shift: e.Shift, capabilities: e.Capabilities(),
		ranks: uint32(ranks), rank: uint32(rank), peer: uint64(peer),
	}
}

// Record is what a CTA leaves for the host. The times are nanoseconds on its device's clock.
type Record struct{ Start, Stop, Matches uint64 }

// Args is source/common.cuh's. CTA i serves lane i modulo LaneCount.
type Args struct {
	Watch     device.Watch
	Records   device.Ptr
	Count     uint64
	Action    Action
	LaneCount uint32
	Lanes     [MaxLanes]Lane
}

// Bytes returns the arguments as a launch takes them.
func (a *Args) Bytes() []byte { return unsafe.Slice((*byte)(unsafe.Pointer(a)), unsafe.Sizeof(*a)) }

func kernelArgsBytes() int { return int(C.weft_p2p_args_bytes()) }

//go:embed source
var source embed.FS

// Sources returns both kernels.
func Sources() []device.KernelSource {
	return []device.KernelSource{{
		Name: "weft_p2p_signals", Text: `#include "source/signals.cuh"` + "\n", Headers: []fs.FS{source},
		Threads: 1, SharedBytes: cftdev.QueueBytes, Host: cpurt.NewEntry(C.weft_p2p_signals_entry()),
	}, {
		Name: "weft_p2p_payloads", Text: `#include "source/payloads.cuh"` + "\n", Headers: []fs.FS{source},
		Threads: Threads, SharedBytes: SharedBytes, Host: cpurt.NewEntry(C.weft_p2p_payloads_entry()),
	}}
}

// Kernels are both kernels on one device.
type Kernels struct{ signals, payloads *device.Kernel }

// Load loads the kernels, unless d has them. No kernel may be waiting.
func Load(ctx context.Context, d *device.Device, t device.Transport) (Kernels, error) {
	loaded, err := d.Load(ctx, t, "p2p", Sources)
	if err != nil {
		return Kernels{}, fmt.Errorf("loading the p2p kernels: %w", err)
	}
	return Kernels{loaded[0], loaded[1]}, nil
}

// Launch describes the launch of args. An action that moves payloads shares out about so many CTAs, of so many threads.
func (k Kernels) Launch(args *Args, ctas, threads int) device.Launch {
	lanes := int(args.LaneCount)
	if args.Action.Waits() {
		return device.Launch{Kernel: k.signals, CTAs: lanes, Threads: 1, SharedBytes: cftdev.QueueBytes, Args: args.Bytes()}
	}
	return device.Launch{Kernel: k.payloads, CTAs: max(1, ctas/lanes) * lanes, Threads: threads, SharedBytes: SharedBytes, Args: args.Bytes()}
}

// ResidentCTAs returns how many CTAs that move payloads the device runs at once.
func (k Kernels) ResidentCTAs() int { return k.payloads.ResidentCTAs() }
