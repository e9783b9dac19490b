package cpurt

/*
#include "cpurt.h"
*/
import "C"

import (
	"errors"
	"unsafe"
)

// Grid is one rank's launch of a kernel that was built with WEFT_COUNTING, so that a thread stands for a warp.
type Grid struct {
	Entry                    Entry
	CTAs, Warps, SharedBytes int
	Args                     []byte
}

// Range is some bytes of every rank's endpoint.
type Range struct{ Offset, Bytes int64 }

// Links joins ranks whose endpoints have consecutive ids. Each has one link, to a switch.
type Links struct {
	FirstEndpoint uint32
	// Posted says that a release fence waits for writes, as on mapped. Otherwise their submit does.
	Posted bool
	// SplitsPackets is as in ModelOptions.
	SplitsPackets bool
	// Control is where transfers are not data.
	Control []Range
}

// Counts is what some grids did. Each is the most of any rank, and bytes are those of a link's busier direction.
type Counts struct {
	DataBytes, ControlBytes int64
	// MessagesSent and MessagesReceived are control transfers, and Submits are those that block.
	MessagesSent, MessagesReceived, Submits, Fences int64
	// Crossings and ChainFences are those of the longest chain.
	Crossings, ChainFences int64
}

// Count runs a grid for each rank on the calling thread, and returns when all have ended.
func (l Links) Count(grids []Grid) (counts Counts, err error) {
	launches, args := make([]C.struct_weft_cpu_grid, len(grids)), []byte{}
	for rank, g := range grids {
		launch, err := newLaunch(g.Entry, g.CTAs, g.Warps, g.SharedBytes)
		if err != nil {
			return counts, err
		}
		launches[rank] = C.struct_weft_cpu_grid{launch: launch, argsAt: C.size_t(len(args)), argBytes: C.size_t(len(g.Args))}
		args = append(args, g.Args...)
	}
	var control []C.struct_weft_cpu_range
	for _, r := range l.Control {
		control = append(control, C.struct_weft_cpu_range{offset: C.uint64_t(r.Offset), bytes: C.uint64_t(r.Bytes)})
	}
	links := C.struct_weft_cpu_links{
		ranks: C.uint32_t(len(grids)), firstEndpoint: C.uint32_t(l.FirstEndpoint), posted: C.bool(l.Posted),
		splitsPackets: C.bool(l.SplitsPackets), controlRanges: C.size_t(len(control)),
	}
	var chain C.struct_weft_cpu_chain
	var fault [faultBytes]byte
	ranks := make([]C.struct_weft_cpu_rank_counts, len(grids))
	length := C.weft_cpu_count(links, unsafe.SliceData(control), unsafe.SliceData(launches), (*C.uint8_t)(unsafe.SliceData(args)),
		unsafe.SliceData(ranks), &chain, (*C.uint8_t)(&fault[0]), faultBytes)
	if length > 0 {
		return counts, errors.New("kernel fault: " + string(fault[:length]))
	}
	counts.Crossings, counts.ChainFences = int64(chain.crossings), int64(chain.fences)
	raise := func(most *int64, value C.uint64_t) { *most = max(*most, int64(value)) }
	for _, r := range ranks {
		raise(&counts.DataBytes, max(r.data[0], r.data[1]))
		raise(&counts.ControlBytes, max(r.control[0], r.control[1]))
		raise(&counts.MessagesSent, r.messages[0])
		raise(&counts.MessagesReceived, r.messages[1])
		raise(&counts.Submits, r.submits)
		raise(&counts.Fences, r.fences)
	}
	return counts, nil
}
