package engine

/*
#include "src/pair_args.h"
*/
import "C"

import (
	"encoding/binary"
	"fmt"
	"slices"
	"unsafe"

	"github.com/weft-gpu/weft/internal/device"
)

const (
	// fullTileBytes gives each thread of the widest CTA eight units. A shorter tile hides its fences badly,
	// so a large team gets fewer channels rather than shorter slots.
	fullTileBytes = C.WEFT_MAX_THREADS * 8 * unitBytes
	maxSlotBytes  = 4 * fullTileBytes
	// A transfer takes another CTA, while the cap allows, for each this many bytes.
	pairBytesPerChannel = 16 << 10
)

// Leg is one rank's end of a transfer.
type Leg struct {
	Buffer device.Buffer
	Peer   int
}

// Terms is what the ends of a transfer must agree on.
type Terms struct {
	Count int64
	DType device.DType
}

func (t Terms) String() string { return fmt.Sprintf("%d x %v", t.Count, t.DType) }

func (t Terms) pack() C.ulonglong { return C.ulonglong(t.Count)<<8 | C.ulonglong(t.DType) }

func unpackTerms(packed C.ulonglong) Terms { return Terms{int64(packed >> 8), device.DType(packed)} }

// rings is how a rank's pair mail is divided: each other rank has a ring of slots for each channel.
type rings struct{ channels, slots, slotBytes int64 }

func (t *Team) rings() rings {
	mail := t.layout.pairMail.bytes
	perSender := mail / int64(max(1, len(t.Ranks)-1))
	// Where there is little mail in all, as on cpu, shorter tiles have to do.
	tile := min(fullTileBytes, mail/64)
	g := rings{channels: min(int64(t.config.Channels), max(1, perSender/(2*tile))), slots: 2}
	if perSender/g.channels >= 4*tile {
		g.slots = 4
	}
	g.slotBytes = min(maxSlotBytes, perSender/(g.channels*g.slots))
	if g.slotBytes > fullTileBytes {
		g.slotBytes -= g.slotBytes % fullTileBytes
	} else if g.slotBytes > blockBytes {
		g.slotBytes -= g.slotBytes % blockBytes
	}
	g.slotBytes -= g.slotBytes % unitBytes
	return g
}

// deal cuts a message into tiles. Both ends do it alike, as it depends on nothing but the length.
func (g rings) deal(bytes int64) (channels, rounds, tileBytes int64) {
	if bytes == 0 {
		return 1, 0, 0
	}
	channels = min(g.channels, ceilDiv(bytes, min(pairBytesPerChannel, g.slotBytes)))
	rounds = ceilDiv(bytes, channels*g.slotBytes)
	return channels, rounds, min(g.slotBytes, roundUp(ceilDiv(bytes, channels*rounds), blockBytes))
}

// pairDesk is the offset of channel 0's half desk for one side of the transfers with a peer.
func (t *Team) pairDesk(peer, side int) int64 {
	return t.layout.pairDesks.offset + int64(peer*t.config.Channels*C.WEFT_PAIR_DESK_BYTES+side*C.WEFT_PAIR_HALF_BYTES)
}

// EnqueuePair launches one kernel that sends and receives. The arguments have been checked. A leg that is
// left out has the zero Buffer and names this rank; if both have buffers and name it, the kernel copies.
func (r *Rank) EnqueuePair(s *device.Stream, send, receive Leg) error {
	g := r.team.rings()
	a := &r.pairArgs
	a.common, a.slots, a.slot_bytes = r.args, C.uint(g.slots), C.uint(g.slotBytes)
	out, in := &a.legs[C.WEFT_SENDING], &a.legs[C.WEFT_RECEIVING]
	*out, *in = r.leg(g, C.WEFT_SENDING, send), r.leg(g, C.WEFT_RECEIVING, receive)

	// With three warps or more, each leg has one to speak through and another does the waiting.
	warps := max(3, ceilDiv(int64(max(out.tile_bytes, in.tile_bytes)), blockBytes))
	r.setLaunch(r.kernels.pair, int64(max(out.channels, in.channels)), warps)
	r.launch.Args = unsafe.Slice((*byte)(unsafe.Pointer(a)), unsafe.Sizeof(*a))
	return r.submit(s, &a.common, receive.Buffer, send.Buffer)
}

func (r *Rank) leg(g rings, side int, l Leg) C.struct_weft_leg {
	t := r.team
	sender, receiver := r.index, l.Peer
	if side == C.WEFT_RECEIVING {
		sender, receiver = receiver, sender
	}
	if sender > receiver {
		sender-- // A rank keeps no slots for itself.
	}
	channels, rounds, tileBytes := g.deal(l.Buffer.Bytes())
	return C.struct_weft_leg{
		buffer:     C.ulonglong(l.Buffer.Ptr()),
		bytes:      C.ulonglong(l.Buffer.Bytes()),
		rounds:     C.ulonglong(rounds),
		terms:      Terms{int64(l.Buffer.Len()), l.Buffer.DType()}.pack(),
		peer:       C.uint(l.Peer),
		channels:   C.uint(channels),
		tile_bytes: C.uint(tileBytes),
		desk:       C.uint(t.pairDesk(l.Peer, side)),
		peer_desk:  C.uint(t.pairDesk(r.index, 1-side)),
		mail:       C.uint(t.layout.pairMail.offset + int64(sender)*g.channels*g.slots*g.slotBytes),
	}
}

// AgePairs makes it as if every pair had made so many transfers, and every channel moved so many tiles.
// The team must not have sent anything. It blocks for a copy to each rank.
func (t *Team) AgePairs(count uint64) error {
	half := make([]byte, C.WEFT_PAIR_HALF_BYTES)
	binary.NativeEndian.PutUint64(half[C.WEFT_PAIR_PEER_MARK:], count)
	binary.NativeEndian.PutUint64(half[C.WEFT_PAIR_OWN_MARK:], count)
	binary.NativeEndian.PutUint64(half[C.WEFT_PAIR_TICKET:], count*MaxChannels)
	desks := slices.Repeat(half, len(t.Ranks)*t.config.Channels*C.WEFT_SIDES)
	at := int(t.layout.pairDesks.offset)
	for i, r := range t.Ranks {
		if err := r.device.Write(t.scratch[i].Slice(at, at+len(desks)), desks); err != nil {
			return err
		}
	}
	return nil
}

// LegReport is one end of a transfer, as a failed kernel left it.
type LegReport struct {
	Sends bool
	Peer  int
	// Number counts the transfers from this sender to this receiver, from 1.
	Number uint64
	Own    Terms
	// Theirs is nil if the peer had not been heard from.
	Theirs *Terms
}

func (r *Rank) legReports() (reports []LegReport) {
	for side, leg := range (*[C.WEFT_SIDES]C.struct_weft_leg_report)(unsafe.Pointer(&r.report.hellos)) {
		// A launch that overlapped this one may have written a report of its own there.
		if leg.number == 0 || int(leg.peer) >= len(r.team.Ranks) {
			continue
		}
		report := LegReport{Sends: side == C.WEFT_SENDING, Peer: int(leg.peer), Number: uint64(leg.number), Own: unpackTerms(leg.terms)}
		if leg.heard != 0 {
			report.Theirs = new(unpackTerms(leg.peer_terms))
		}
		reports = append(reports, report)
	}
	return reports
}
