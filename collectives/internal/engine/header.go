package engine

/*
#include "src/frame/args.h"
*/
import "C"

import (
	"unsafe"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/device"
)

// Header is a Descriptor as it travels, in every kind of call. Kernels compare its bytes, so it has no padding.
type Header struct {
	// The first packet is all that a transfer or an in-kernel call sends. The device header's CtaCall builds one.
	count      int64
	collective plan.Collective
	dtype      device.DType
	op         Op
	flags      uint8

	algorithm plan.Algorithm
	protocol  Protocol
	tile      uint8
	fusion    Fusion
	src, dst  uint64

	epsilon            float32
	ctas, root, hidden uint16
	converted          device.DType
	spare              [5]uint8
}

// headerPackets is a Header as the kernels take it.
type headerPackets = [C.WEFT_HEADER_PACKETS][3]C.uint

// This does not compile unless a Header fills its packets.
var _ [unsafe.Sizeof(headerPackets{})]byte = [unsafe.Sizeof(Header{})]byte{}

func (h *Header) packets() *headerPackets { return (*headerPackets)(unsafe.Pointer(h)) }

func (d *Descriptor) flags() [8]*bool {
	return [...]*bool{&d.InKernel, &d.InPlace, &d.Grouped, &d.Deterministic, &d.OffWords, &d.Scaled, &d.Src.NoMulticast, &d.Dst.NoMulticast}
}

// offsetBits hold any offset in an endpoint. The low bits of the allocation's number take the rest of a word.
const offsetBits = 42

// pack keeps all of a group's digest, whose lowest bit is free to say whether it is symmetric.
func (w Window) pack(grouped bool) uint64 {
	if grouped {
		return uint64(w.Offset) | uint64(w.Allocation)
	}
	return uint64(w.Offset) | uint64(w.Allocation)<<offsetBits
}

func unpackWindow(word uint64, grouped bool) (allocation uint32, offset int64) {
	if grouped {
		return uint32(word & 1), int64(word &^ 1)
	}
	return uint32(word >> offsetBits), int64(word % (1 << offsetBits))
}

// Header encodes the call.
func (d *Descriptor) Header() Header {
	h := Header{
		count: d.Count, collective: d.Collective, dtype: d.DType, op: d.Op,
		algorithm: d.Algorithm, protocol: d.Protocol, tile: d.Tile, fusion: d.Fusion, src: d.Src.pack(d.Grouped), dst: d.Dst.pack(d.Grouped),
		epsilon: d.Epsilon, ctas: uint16(d.Channels), root: uint16(d.Root), hidden: uint16(d.Hidden), converted: d.Converted,
	}
	for i, set := range d.flags() {
		if *set {
			h.flags |= 1 << i
		}
	}
	return h
}

// Descriptor decodes the call.
func (h *Header) Descriptor() Descriptor {
	d := Descriptor{
		Count: h.count, Collective: h.collective, DType: h.dtype, Op: h.op, Root: int(h.root),
		Fusion: h.fusion, Converted: h.converted, Hidden: int(h.hidden), Epsilon: h.epsilon,
		Choice: Choice{Algorithm: h.algorithm, Protocol: h.protocol, Channels: int(h.ctas), Tile: h.tile},
	}
	for i, set := range d.flags() {
		*set = h.flags>>i&1 != 0
	}
	d.Src.Allocation, d.Src.Offset = unpackWindow(h.src, d.Grouped)
	d.Dst.Allocation, d.Dst.Offset = unpackWindow(h.dst, d.Grouped)
	return d
}
