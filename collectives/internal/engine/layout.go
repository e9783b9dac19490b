package engine

/*
#include "src/args.h"
*/
import "C"

// area is a part of the scratch space with two halves, which calls use in turn.
type area struct {
	offset int64 // of the part that even calls use
	half   int64 // the distance to the part that odd calls use
	bytes  int64 // of each part
}

// layout divides a rank's scratch space. Every rank of a communicator has the same one.
//
//	alarm | counters | desks, packets | desks, packets | tiles | tiles
//
// Nothing but packets is ever written among the packets, so data cannot pass for a flag.
type layout struct {
	alarm, counters       int64
	desks, packets, tiles area
	bytes                 int64
}

func newLayout(ranks int, config *Config, gpu bool) layout {
	// The host's caches are far smaller than a GPU's.
	packetBytes, tileBytes := int64(256<<10), int64(2<<20)
	if gpu {
		packetBytes, tileBytes = 6<<20, 16<<20
	}
	if config.MailBytes > 0 {
		packetBytes, tileBytes = config.MailBytes, config.MailBytes
	}
	pairs := int64(ranks * config.Channels)
	l := layout{counters: C.WEFT_COUNTER_BYTES}
	deskBytes := roundUp(pairs*C.WEFT_DESK_BYTES, blockBytes)
	l.desks = area{roundUp(l.counters+pairs*C.WEFT_COUNTER_BYTES, blockBytes), deskBytes + packetBytes, deskBytes}
	l.packets = area{l.desks.offset + deskBytes, l.desks.half, packetBytes}
	l.tiles = area{l.desks.offset + 2*l.desks.half, tileBytes, tileBytes}
	l.bytes = l.tiles.offset + 2*tileBytes
	return l
}

// zeroedBytes is the length of the part that must start as zeros.
func (l *layout) zeroedBytes() int64 { return l.tiles.offset }

func ceilDiv(a, b int64) int64 { return (a + b - 1) / b }

func roundUp(a, multiple int64) int64 { return ceilDiv(a, multiple) * multiple }
