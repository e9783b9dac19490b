package engine

/*
#include "src/pair_args.h"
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
//	alarm | counters | desks, packets | desks, packets | sums | sums | pair desks | pair mail | tiles | tiles
//
// Nothing but packets is ever written among the packets, so data cannot pass for a flag.
type layout struct {
	alarm, counters       int64
	desks, packets, tiles area
	// sums are accumulators, which hold zeros between calls.
	sums area
	// Send and Recv have these to themselves, with no second half.
	pairDesks, pairMail area
	bytes               int64
}

func newLayout(ranks int, config *Config, gpu bool) layout {
	// The host's caches are far smaller than a GPU's.
	packetBytes, sumBytes, pairBytes, tileBytes := int64(256<<10), int64(64<<10), int64(1<<20), int64(2<<20)
	if gpu {
		packetBytes, sumBytes, pairBytes, tileBytes = 6<<20, 256<<10, 12<<20, 16<<20
	}
	if config.MailBytes > 0 {
		packetBytes, sumBytes, pairBytes, tileBytes = config.MailBytes, config.MailBytes, config.MailBytes, config.MailBytes
	}
	pairs := int64(ranks * config.Channels)
	l := layout{counters: C.WEFT_COUNTER_BYTES}
	deskBytes := roundUp(pairs*C.WEFT_DESK_BYTES, blockBytes)
	l.desks = area{roundUp(l.counters+pairs*C.WEFT_COUNTER_BYTES, blockBytes), deskBytes + packetBytes, deskBytes}
	l.packets = area{l.desks.offset + deskBytes, l.desks.half, packetBytes}
	l.sums = area{l.desks.offset + 2*l.desks.half, sumBytes, sumBytes}
	l.pairDesks = area{offset: l.sums.offset + 2*sumBytes, bytes: roundUp(pairs*C.WEFT_PAIR_DESK_BYTES, blockBytes)}
	l.pairMail = area{offset: l.pairDesks.offset + l.pairDesks.bytes, bytes: pairBytes}
	l.tiles = area{l.pairMail.offset + pairBytes, tileBytes, tileBytes}
	l.bytes = l.tiles.offset + 2*tileBytes
	return l
}

// zeroedBytes is the length of the part that must start as zeros.
func (l *layout) zeroedBytes() int64 { return l.pairMail.offset }

func ceilDiv(a, b int64) int64 { return (a + b - 1) / b }

func roundUp(a, multiple int64) int64 { return ceilDiv(a, multiple) * multiple }
