package engine

/*
#include "src/calls/sendrecv_args.h"
*/
import "C"

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/weft-gpu/weft/internal/device"
)

const (
	// fullTileBytes gives each thread of the widest CTA eight units. A shorter tile hides its fences badly,
	// so a large team gets fewer channels rather than shorter slots.
	fullTileBytes = C.WEFT_MAX_THREADS * 8 * unitBytes
	maxSlotBytes  = 4 * fullTileBytes
	// A transfer takes another CTA, while the cap allows, for each this many bytes.
	transferBytesPerChannel = 16 << 10
)

// Side is one rank's end of a transfer.
type Side struct {
	Buffer device.Buffer
	Peer   int
}

// Descriptor returns what the ends of the transfer must agree on.
func (s Side) Descriptor() Descriptor {
	return Descriptor{DType: s.Buffer.DType(), Count: int64(s.Buffer.Len())}
}

// rings is how a rank's mail for transfers is divided: each other rank has a ring of slots for each channel.
type rings struct{ channels, slots, slotBytes int64 }

func (t *Team) rings() rings {
	mail := t.layout.sendRecvMail.bytes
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
	channels = min(g.channels, ceilDiv(bytes, min(transferBytesPerChannel, g.slotBytes)))
	rounds = ceilDiv(bytes, channels*g.slotBytes)
	return channels, rounds, min(g.slotBytes, roundUp(ceilDiv(bytes, channels*rounds), blockBytes))
}

// sendRecvSlot is the offset of channel 0's half of the signal slot for one side of the transfers with a peer.
func (t *Team) sendRecvSlot(peer, side int) int64 {
	return t.layout.sendRecvSignals.offset + int64(peer*t.config.Channels*C.WEFT_SENDRECV_SLOT_BYTES+side*C.WEFT_SENDRECV_HALF_BYTES)
}

// sendRecvCounts is the offset in a rank's state of its ticket for one side of the transfers with a peer. Each channel's
// progress follows.
func (t *Team) sendRecvCounts(peer, side int) int {
	totals := int(counterCount(len(t.Ranks), &t.config))
	return C.sizeof_struct_weft_state + C.sizeof_ulonglong*(totals+(peer*C.WEFT_SIDES+side)*(1+t.config.Channels))
}

// EnqueueSendRecv launches one kernel that sends and receives. The arguments have been checked. A side that is
// left out has the zero Buffer and names this rank; if both have buffers and name it, the kernel copies.
func (r *Rank) EnqueueSendRecv(s *device.Stream, send, receive Side) error {
	g := r.team.rings()
	a := &r.sendRecvArgs
	a.common, a.slots, a.slot_bytes = r.args, C.uint(g.slots), C.uint(g.slotBytes)
	out, in := &a.sides[C.WEFT_SENDING], &a.sides[C.WEFT_RECEIVING]
	*out, *in = r.side(g, C.WEFT_SENDING, send), r.side(g, C.WEFT_RECEIVING, receive)

	// With three warps or more, each side has one to signal through and another does the waiting.
	warps := max(3, ceilDiv(int64(max(out.tile_bytes, in.tile_bytes)), blockBytes))
	r.setLaunch(r.kernels.sendRecv(), int64(max(out.channels, in.channels)), warps)
	r.launch.Args = bytesOf(a)
	return r.submit(s, &a.common, receive.Buffer, send.Buffer)
}

func (r *Rank) side(g rings, side int, l Side) C.struct_weft_side {
	t := r.team
	sender, receiver := r.index, l.Peer
	if side == C.WEFT_RECEIVING {
		sender, receiver = receiver, sender
	}
	if sender > receiver {
		sender-- // A rank keeps no slots for itself.
	}
	channels, rounds, tileBytes := g.deal(l.Buffer.Bytes())
	call := l.Descriptor()
	header := call.Header()
	return C.struct_weft_side{
		buffer:       C.ulonglong(l.Buffer.Ptr()),
		bytes:        C.ulonglong(l.Buffer.Bytes()),
		rounds:       C.ulonglong(rounds),
		header:       header.packets()[0],
		peer:         C.uint(l.Peer),
		channels:     C.uint(channels),
		tile_bytes:   C.uint(tileBytes),
		signals:      C.uint(t.sendRecvSlot(l.Peer, side)),
		peer_signals: C.uint(t.sendRecvSlot(r.index, 1-side)),
		counts:       C.uint(t.sendRecvCounts(l.Peer, side)),
		mail:         C.uint(t.layout.sendRecvMail.offset + int64(sender)*g.channels*g.slots*g.slotBytes),
	}
}

// AgeTransfers makes it as if every pair had made so many transfers, and every channel moved so many tiles.
// The team must not have sent anything. It blocks for a copy to each rank.
func (t *Team) AgeTransfers(count uint64) error {
	half := make([]byte, C.WEFT_SENDRECV_HALF_BYTES)
	binary.NativeEndian.PutUint64(half[C.WEFT_SENDRECV_PEER_PROGRESS:], count)
	progress := slices.Repeat(binary.NativeEndian.AppendUint64(nil, count), t.config.Channels)
	counts := slices.Repeat(append(binary.NativeEndian.AppendUint64(nil, count*MaxChannels), progress...), len(t.Ranks)*C.WEFT_SIDES)
	slots := slices.Repeat(half, len(t.Ranks)*t.config.Channels*C.WEFT_SIDES)
	at, own := int(t.layout.sendRecvSignals.offset), t.sendRecvCounts(0, 0)
	for i, r := range t.Ranks {
		if err := errors.Join(
			r.device.Write(t.scratch[i].Slice(at, at+len(slots)), slots),
			r.device.Write(r.state.Slice(own, own+len(counts)), counts),
		); err != nil {
			return err
		}
	}
	return nil
}
