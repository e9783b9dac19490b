package engine

/*
#include "src/calls/fused_args.h"
#include "src/calls/transfer_args.h"
*/
import "C"

import (
	"errors"
	"sync/atomic"

	"github.com/weft-gpu/weft/internal/cpurt"
	"github.com/weft-gpu/weft/internal/device"
)

// ErrPartlyQueued marks a call that was queued only in part, so that the communicator cannot go on.
var ErrPartlyQueued = errors.New("part of a call could not be queued")

// Rank is one rank's device state. The caller serialises the methods that enqueue.
type Rank struct {
	team       *Team
	index      int
	device     *device.Device
	gpu        bool
	interprets bool
	kernels    *Kernels
	order      *device.Order
	check      *cpurt.Check

	// memory is the ledger, and then the state, which ends with the library.
	memory, ledger, state device.Buffer
	library               device.Ptr
	page                  *device.Pinned
	report                *C.struct_weft_report

	// captures counts the calls that graphs hold.
	captures atomic.Uint64

	// Kept here so that a call allocates nothing.
	args         C.struct_weft_args
	groupArgs    C.struct_weft_group_args
	unevenArgs   C.struct_weft_uneven_args
	transferArgs *C.struct_weft_transfers_args
	call         Call
	fusedArgs    C.struct_weft_fused_args
	rowsArgs     C.struct_weft_rows_args
	pairedArgs   C.struct_weft_paired_args
	launch       device.Launch
}

// Enqueue launches a call that has been checked and routed.
func (r *Rank) Enqueue(s *device.Stream, call Call, dst, src device.Buffer) error {
	before := r.Captures()
	err := r.launchRoutes(s, &call, func(call *Call) *C.struct_weft_args {
		r.prepare(call)
		return &r.args
	})
	r.Expose(&call, dst)
	if r.Captures() != before {
		s.Uses(dst, src)
	}
	return err
}

// Expose follows the launch of a call, whose peers may then write its dst.
func (r *Rank) Expose(call *Call, dst device.Buffer) {
	if call.ZeroCopy && call.Dst.Allocation != 0 {
		r.order.Expose(dst)
	}
}

// begin reports whether a call goes into a graph, and counts it if so.
func (r *Rank) begin(s *device.Stream, continues bool) (captured bool, err error) {
	if captured, err = s.Capturing(); captured && !continues {
		r.captures.Add(1)
	}
	return captured, err
}

// submit queues r.launch, whose arguments begin with args.
func (r *Rank) submit(s *device.Stream, args *C.struct_weft_args, captured, fallback bool) error {
	// Eager launches are ordered among themselves, so they can share an id.
	args.launch_id = flagIf(fallback, C.WEFT_FALLBACK)
	if captured {
		args.launch_id += 2 * C.uint(r.captures.Load())
	}
	settle(&args.entry, captured)
	r.launch.CanHold = true
	return r.order.Launch(s, &r.launch, captured)
}

// Check returns what a launch of any kernel for this rank must carry. It is nil unless the team has a model.
func (r *Rank) Check() *cpurt.Check { return r.check }

// Order returns what orders the rank's launches, and tracks what they follow.
func (r *Rank) Order() *device.Order { return r.order }

// Captures counts the rank's calls that went into graphs, apart from those of a user's kernels.
func (r *Rank) Captures() uint64 { return r.captures.Load() }

// Stop makes every kernel that has not begun return at once. It blocks for a small copy.
func (r *Rank) Stop() error { return r.stop(1) }

// Retire is Stop, and makes any such kernel fail the device's other ranks.
func (r *Rank) Retire() error { return r.stop(1, 1) }

func (r *Rank) stop(bytes ...byte) error {
	return r.device.Write(r.state.Slice(device.StopOffset, device.StopOffset+len(bytes)), bytes)
}

// Running reports whether a collective or a transfer of the rank is under way, a replayed one too. It blocks for a small copy.
func (r *Rank) Running() (bool, error) {
	if r.check != nil && r.check.Model.Violation() != nil {
		return false, nil // The model stops kernels before they can leave the sequencer.
	}
	var state C.struct_weft_state
	err := r.device.Read(bytesOf(&state), r.state.Slice(0, C.sizeof_struct_weft_state))
	return state.sequencer%(1<<C.WEFT_SEQUENCE_SHIFT) != 0, err
}

// Release frees what is the rank's alone. No kernel of its may still be running. If the caller's own graphs hold
// its calls it must have been retired, and the memory in which a replay learns that stays until the device closes.
func (r *Rank) Release() (err error) {
	if r.order != nil {
		err = r.order.Close()
	}
	if r.page != nil {
		r.page.Release()
	}
	if r.memory.Device() != nil && !r.order.Replayed() {
		err = errors.Join(err, FreeIfOpen(r.memory))
	}
	return err
}
