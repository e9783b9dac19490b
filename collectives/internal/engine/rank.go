package engine

/*
#include "src/calls/fused_args.h"
#include "src/calls/sendrecv_args.h"
*/
import "C"

import (
	"errors"
	"sync/atomic"

	"github.com/weft-gpu/weft/internal/cpurt"
	"github.com/weft-gpu/weft/internal/device"
)

// Rank is one rank's device state. The caller serialises Enqueue and EnqueueSendRecv.
type Rank struct {
	team       *Team
	index      int
	device     *device.Device
	gpu        bool
	interprets bool
	kernels    *Kernels
	order      *device.Order
	check      *cpurt.Check

	state   device.Buffer
	library device.Ptr
	page    *device.Pinned
	report  *C.struct_weft_report

	// captures counts the launches that graphs hold.
	captures atomic.Uint64

	// Kept here so that a call allocates nothing.
	args         C.struct_weft_args
	groupArgs    C.struct_weft_group_args
	sendRecvArgs C.struct_weft_sendrecv_args
	fusedArgs    C.struct_weft_fused_args
	launch       device.Launch
}

// Enqueue launches one kernel for a call whose arguments have been checked.
func (r *Rank) Enqueue(s *device.Stream, call Call, dst, src device.Buffer) error {
	r.prepare(&call)
	err := r.submit(s, &r.args, dst, src)
	r.Expose(call.Dst, dst)
	return err
}

// Expose follows a launch whose dst lies in a window, which peers may then write.
func (r *Rank) Expose(window Window, dst device.Buffer) {
	if window.Allocation != 0 {
		r.order.Expose(dst)
	}
}

// submit queues r.launch, whose arguments begin with args.
func (r *Rank) submit(s *device.Stream, args *C.struct_weft_args, dst, src device.Buffer) error {
	captured, err := s.Capturing()
	if err != nil {
		return err
	}
	// Eager launches are ordered among themselves, so they can share an id.
	args.launch_id = 0
	if captured {
		args.launch_id = C.uint(r.captures.Add(1))
		s.Uses(dst, src)
	}
	return r.order.Launch(s, &r.launch, captured)
}

// Check returns what a launch of any kernel for this rank must carry. It is nil unless the team has a model.
func (r *Rank) Check() *cpurt.Check { return r.check }

// Order returns what orders the rank's launches, and tracks what they follow.
func (r *Rank) Order() *device.Order { return r.order }

// Captures counts the rank's launches that went into graphs, apart from those of a user's kernels.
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
	if r.state.Device() != nil && !r.order.Replayed() {
		err = errors.Join(err, FreeIfOpen(r.state))
	}
	return err
}
