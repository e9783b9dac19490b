package engine

/*
#include "src/calls/sendrecv_args.h"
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
//	peer abort flag | counters | twice: signal slots, packets | sums | sums | sendrecv signals, mail | tiles | tiles
//
// Nothing but packets is ever written among the packets, so data cannot pass for a flag.
type layout struct {
	counters                int64
	signals, packets, tiles area
	// sums are accumulators, which hold zeros between calls.
	sums area
	// Send and Recv have these to themselves, with no second half.
	sendRecvSignals, sendRecvMail area
	bytes                         int64
}

func newLayout(ranks int, config *Config, gpu bool) layout {
	// The host's caches are far smaller than a GPU's.
	packetBytes, sumBytes, transferBytes, tileBytes := int64(256<<10), int64(64<<10), int64(1<<20), int64(2<<20)
	if gpu {
		packetBytes, sumBytes, transferBytes, tileBytes = 6<<20, 256<<10, 12<<20, 16<<20
		// A plan has two slots for each peer, and a large team needs as many CTAs to fill its link.
		tileBytes = max(tileBytes, int64(ranks)<<19)
	}
	if config.MailBytes > 0 {
		packetBytes, sumBytes, transferBytes, tileBytes = config.MailBytes, config.MailBytes, config.MailBytes, config.MailBytes
	}
	links := int64(ranks * config.Channels)
	l := layout{counters: C.WEFT_COUNTER_BYTES}
	slotBytes := roundUp(links*C.WEFT_SIGNAL_SLOT_BYTES, blockBytes)
	l.signals = area{roundUp(l.counters+counterCount(ranks, config)*C.WEFT_COUNTER_BYTES, blockBytes), slotBytes + packetBytes, slotBytes}
	l.packets = area{l.signals.offset + slotBytes, l.signals.half, packetBytes}
	l.sums = area{l.signals.offset + 2*l.signals.half, sumBytes, sumBytes}
	l.sendRecvSignals = area{offset: l.sums.offset + 2*sumBytes, bytes: roundUp(links*C.WEFT_SENDRECV_SLOT_BYTES, blockBytes)}
	l.sendRecvMail = area{offset: l.sendRecvSignals.offset + l.sendRecvSignals.bytes, bytes: transferBytes}
	l.tiles = area{l.sendRecvMail.offset + transferBytes, tileBytes, tileBytes}
	l.bytes = l.tiles.offset + 2*tileBytes
	return l
}

// counterCount is the shared counters of even and odd calls, and then one for each channel and sender.
func counterCount(ranks int, config *Config) int64 {
	return int64(2*LiveCounters + ranks*config.Channels)
}

// zeroedBytes is the length of the part that must start as zeros.
func (l *layout) zeroedBytes() int64 { return l.sendRecvMail.offset }

func ceilDiv(a, b int64) int64 { return (a + b - 1) / b }

func roundUp(a, multiple int64) int64 { return ceilDiv(a, multiple) * multiple }
