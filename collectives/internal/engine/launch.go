package engine

/*
#include "src/args.h"
*/
import "C"

import (
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/device"
)

const (
	// A launch takes another CTA, while its cap allows, for each this many blocks in its widest step.
	packetBlocksPerChannel = 4
	tileBlocksPerChannel   = 16
	// An AllReduce's slices start on cache lines.
	sliceAlignment = 128
)

// prepare fills in r.args and r.launch for a call.
func (r *Rank) prepare(call *Call) {
	ranks := len(r.team.Ranks)
	counts := r.team.Heap.Endpoints().Mode.Counted
	direct := call.choose(ranks, counts)
	request := plan.Request{Collective: call.Collective, Algorithm: call.Algorithm, Ranks: ranks, Direct: direct}
	p := r.programs[variant{request, call.Protocol, call.Op == Avg}]

	interpreters, mail := &r.kernels.tiles, r.team.layout.tiles
	pack := packing{payload: unitBytes, blocksPerChannel: tileBlocksPerChannel}
	if call.Protocol == Packet {
		interpreters, mail = &r.kernels.packets, r.team.layout.packets
		pack = packing{payload: 12, blocksPerChannel: packetBlocksPerChannel}
		if call.Op != 0 && call.DType.Size() == 8 {
			pack.payload = 8
		}
	}
	pack.capacity = mail.bytes
	messageBytes, sliceBytes := call.countBytes()*p.slices, call.countBytes()
	if call.Collective == plan.AllReduce {
		messageBytes, sliceBytes = call.countBytes(), roundUp(ceilDiv(call.countBytes(), p.slices), sliceAlignment)
	}
	channels := int64(call.Channels)
	if call.Protocol == Counted && counts {
		channels = min(channels, max(1, LiveCounters/p.senders))
	}
	g := newGeometry(messageBytes, sliceBytes, p.shape, pack, channels)
	r.setArgs(call, p, &g, mail, direct)

	kernel, warps := r.kernels.exchange(call, ranks, &g), g.blocks
	if kernel == nil || r.interprets {
		// Enough warps for a step's blocks, and for a thread per program word.
		kernel, warps = interpreters.kernel(&call.Descriptor), max(g.blocks*p.moves, ceilDiv(int64(p.words), warpThreads))
	}
	threads := r.team.config.HostThreads
	if r.gpu {
		// One more warp keeps the gate and exchanges hellos.
		threads = int(min((warps+1)*warpThreads, int64(r.kernels.threads)))
	}
	r.launch = device.Launch{
		Kernel:      kernel,
		CTAs:        int(g.channels),
		Threads:     threads,
		SharedBytes: r.kernels.sharedBytes,
		Args:        bytesOf(&r.args),
		Overlap:     true,
		Check:       r.check,
	}
}

func (r *Rank) setArgs(call *Call, p program, g *geometry, mail area, direct bool) {
	a := &r.args
	a.program, a.program_words = C.ulonglong(r.library)+C.ulonglong(p.first*C.sizeof_uint), C.uint(p.words)
	a.input, a.output = C.ulonglong(call.Input), C.ulonglong(call.Output)
	a.input_offset, a.output_offset = C.ulonglong(call.Src.Offset), C.ulonglong(call.Dst.Offset)
	a.message_bytes, a.slice_bytes = C.ulonglong(g.messageBytes), C.ulonglong(g.sliceBytes)
	a.piece_bytes, a.rounds = C.uint(g.pieceBytes), C.uint(g.rounds)
	a.slots, a.slot_bytes = C.uint(p.slots), C.uint(g.slotBytes)
	a.mail, a.mail_half = C.uint(mail.offset), C.uint(mail.half)
	a._type, a.op = kernelType(call.DType), C.ushort(call.Op-1)
	if call.Op == 0 { // A copy moves bytes.
		a._type, a.op = C.WEFT_UINT8, C.WEFT_SUM
	}
	a.hello, a.scale = call.hello(), C.ulonglong(call.Scale)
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
}
