package engine

/*
#include "src/args.h"
*/
import "C"

import (
	"errors"
	"sync/atomic"
	"unsafe"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/device"
)

// Rank is one rank's device state. The caller serialises Enqueue.
type Rank struct {
	team     *Team
	index    int
	device   *device.Device
	gpu      bool
	kernels  *Kernels
	programs map[variant]program
	order    *device.Order

	control device.Buffer
	library device.Ptr
	page    *device.Pinned
	report  *C.struct_weft_report

	// captures counts the launches that graphs hold.
	captures atomic.Uint64

	// Kept here so that a call allocates nothing.
	args   C.struct_weft_args
	launch device.Launch
}

var Knobs = struct {
	Overlap, Early, Interpret           bool
	PacketBlocks, TileBlocks, TileLimit int64
}{true, false, false, 4, 16, 1 << 40}

// Enqueue launches one kernel for a call whose arguments have been checked.
func (r *Rank) Enqueue(s *device.Stream, call Call, dst, src device.Buffer) error {
	captured, err := s.Capturing()
	if err != nil {
		return err
	}
	r.prepare(&call)
	// Eager launches are ordered among themselves, so they can share an id.
	r.args.launch_id = 0
	if captured {
		r.args.launch_id = C.uint(r.captures.Add(1))
		s.Uses(dst, src)
	}
	return r.order.Launch(s, &r.launch, captured)
}

func (r *Rank) prepare(call *Call) {
	ranks := len(r.team.Ranks)
	direct := call.choose(ranks)
	request := plan.Request{Collective: call.Collective, Algorithm: call.Algorithm, Ranks: ranks, Direct: direct}
	p := r.programs[variant{request, call.Protocol, call.Op == Avg}]

	kernels, mail := &r.kernels.tiles, r.team.layout.tiles
	pack := packing{payload: unitBytes, capacity: min(mail.bytes, Knobs.TileLimit), blocksPerChannel: Knobs.TileBlocks}
	if call.Protocol == Packet {
		kernels, mail = &r.kernels.packets, r.team.layout.packets
		pack = packing{payload: 12, capacity: mail.bytes, blocksPerChannel: Knobs.PacketBlocks}
		if call.Op != 0 && call.DType.Size() == 8 {
			pack.payload = 8
		}
	}
	messageBytes, sliceBytes := call.countBytes()*p.slices, call.countBytes()
	if call.Collective == plan.AllReduce {
		messageBytes, sliceBytes = call.countBytes(), roundUp(ceilDiv(call.countBytes(), p.slices), 128)
	}
	g := newGeometry(messageBytes, sliceBytes, p.shape, pack, int64(call.Channels))

	a := &r.args
	a.program, a.program_words = C.ulonglong(r.library)+C.ulonglong(4*p.first), C.uint(p.words)
	a.input, a.output = C.ulonglong(call.Input), C.ulonglong(call.Output)
	a.input_offset, a.output_offset = C.ulonglong(call.Src.Offset), C.ulonglong(call.Dst.Offset)
	a.message_bytes, a.slice_bytes = C.ulonglong(g.messageBytes), C.ulonglong(g.sliceBytes)
	a.piece_bytes, a.rounds = C.uint(g.pieceBytes), C.uint(g.rounds)
	a.slots, a.slot_bytes = C.uint(p.slots), C.uint(g.slotBytes)
	a.mail, a.mail_half = C.uint(mail.offset), C.uint(mail.half)
	a._type, a.op = kernelType(call.DType), C.ushort(max(call.Op, Sum)-1)
	a.ports = C.uint(portsOffset(p.words))
	a.hello = call.hello()
	a.flags = 0
	if call.Protocol == Counted {
		a.flags |= C.WEFT_COUNTED
	}
	if direct {
		a.flags |= C.WEFT_DIRECT
	}
	if (a.input|a.output|a.slice_bytes)%unitBytes != 0 {
		a.flags |= C.WEFT_MISALIGNED
	}

	if Knobs.Early {
		a.flags |= C.WEFT_EARLY
	}

	kernel, warps := r.kernels.exchange(call, ranks, &g), g.blocks
	if kernel == nil || Knobs.Interpret {
		kernel, warps = kernels.kernel(&call.Descriptor), max(g.blocks*p.moves, ceilDiv(int64(p.words), warpThreads))
	}
	threads := r.team.config.HostThreads
	if r.gpu {
		// One more warp keeps the gate and exchanges hellos.
		threads = int(min((warps+1)*warpThreads, C.WEFT_MAX_THREADS))
	}
	r.launch = device.Launch{
		Kernel:      kernel,
		CTAs:        int(g.channels),
		Threads:     threads,
		SharedBytes: int(a.ports) + r.kernels.portsBytes(threads),
		Args:        bytesOf(a),
		Overlap:     Knobs.Overlap,
	}
}

// Idle reports whether the rank's eager calls have all ended.
func (r *Rank) Idle() bool { return r.order.Idle() }

// Captured reports whether a graph may hold one of the rank's calls.
func (r *Rank) Captured() bool { return r.captures.Load() != 0 }

// Stop makes every kernel that has not begun return at once. It blocks for a small copy.
func (r *Rank) Stop() error {
	at := int(unsafe.Offsetof(C.struct_weft_control{}.stopped))
	return r.device.Write(r.control.Slice(at, at+1), []byte{1})
}

// Running reports whether a kernel of the rank is under way, a replayed one too. It blocks for a small copy.
func (r *Rank) Running() (bool, error) {
	var control C.struct_weft_control
	err := r.device.Read(bytesOf(&control), r.control.Slice(0, C.sizeof_struct_weft_control))
	return control.gate%(1<<C.WEFT_GATE_SHIFT) != 0, err
}

// Release frees what is the rank's alone. No kernel of its may still be running. If graphs hold its
// calls it must have been stopped, and the few KiB in which a replay learns that stay until the device closes.
func (r *Rank) Release() (err error) {
	if r.order != nil {
		err = r.order.Close()
	}
	if r.page != nil {
		r.page.Release()
	}
	if r.control.Device() != nil && !r.Captured() {
		err = errors.Join(err, FreeIfOpen(r.control))
	}
	return err
}
