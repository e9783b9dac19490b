package multinode

/*
#include "src/multinode/multinode_args.h"
*/
import "C"

import (
	"sync/atomic"
	"unsafe"

	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/collectives/plan"
)

// shown names the algorithm and protocol that a call across domains comes nearest to.
func shown(d engine.Descriptor) engine.Descriptor {
	d.Algorithm, d.Protocol = plan.Hierarchical, engine.Bulk
	return d
}

// Status is where a rank's stream has got to. It stops changing when the rank fails.
type Status struct {
	// Serial tells one call from the next, and Busy says that the latest has not ended well.
	Serial uint64
	Busy   bool
	// Call and Arguments are those of the latest collective to begin.
	Call      uint64
	Arguments engine.Descriptor
	// Sides is empty unless the latest call is a transfer. None has Theirs.
	Sides []engine.SideReport
}

// InCollective reports whether collective Call is under way, or is the one that failed.
func (s *Status) InCollective() bool { return s.Busy && len(s.Sides) == 0 }

func load(word *C.ulonglong) uint64 { return (*atomic.Uint64)(unsafe.Pointer(word)).Load() }

// latest returns the number and the arguments of the latest call to have a part.
func (r *Rank) latest(part int) (uint64, engine.Descriptor) {
	from := &r.status.latest[part]
	var words headerWords
	for i := range words {
		words[i] = C.ulonglong(load(&from.header[i]))
	}
	return load(&from.tag), (*engine.Header)(unsafe.Pointer(&words)).Descriptor()
}

// Status reads pinned memory. It reports false if a call was just beginning.
func (r *Rank) Status() (s Status, ok bool) {
	page := r.status
	s.Serial = load(&page.begun)
	ended := load(&page.ended)
	s.Busy = s.Serial != ended
	s.Call, s.Arguments = r.latest(C.WEFT_COLLECTIVE_PART)
	s.Arguments = shown(s.Arguments)
	for side := range C.WEFT_SIDES {
		if peer := load(&page.peers[side]); peer != 0 {
			number, own := r.latest(side)
			s.Sides = append(s.Sides, engine.SideReport{Sends: side == C.WEFT_SENDING, Peer: int(peer - 1), Number: number, Own: own})
		}
	}
	return s, s.Serial == load(&page.begun) && (s.Serial != 0 || ended == 0 && s.Call == 0)
}

// callCounts is how many calls a rank has begun: collectives, and transfers by peer.
type callCounts struct {
	Collectives     uint64
	Sends, Receives map[int]uint64
}

// readCounts blocks for a small copy.
func (r *Rank) readCounts() (callCounts, error) {
	const first = C.sizeof_struct_weft_counts / 8
	words := make([]uint64, first+2*r.ranks)
	bytes := unsafe.Slice((*byte)(unsafe.Pointer(&words[0])), 8*len(words))
	err := r.Device.Read(bytes, r.memory.Slice(0, len(bytes)))
	t := callCounts{Collectives: words[first-1], Sends: map[int]uint64{}, Receives: map[int]uint64{}}
	for i, count := range words[first:] {
		if count != 0 {
			[...]map[int]uint64{t.Sends, t.Receives}[i%2][i/2] = count
		}
	}
	return t, err
}

// lacks reports whether the call that is under way on a rank needs one that its peer, with these counts, has not begun.
func (t *callCounts) lacks(s *Status, rank, peer int) bool {
	for _, side := range s.Sides {
		theirs := t.Sends
		if side.Sends {
			theirs = t.Receives
		}
		if side.Peer == peer && side.Number > theirs[rank] {
			return true
		}
	}
	return s.InCollective() && s.Call > t.Collectives
}
