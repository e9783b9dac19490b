package links

/*
#include "source/link_args.h"
*/
import "C"

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/internal/device"
)

// sumProbe has three 16-bit floats whose sum is right only if no partial result is rounded to their type. In any order of
// additions, two of three ranks meet first. So three lanes, with the odd term on each rank in turn, catch every order.
type sumProbe struct {
	step
	offset int
	// Two ranks hold pair and one holds odd.
	pair, odd, sum, one uint16
}

var sumProbes = []sumProbe{
	// 60000 + 60000 - 60000 overflows.
	{
		step:   step{code: C.WEFT_LINK_PULL_HALVES, name: "multicast sum of float16", multicast: true, reads: true},
		offset: C.WEFT_LINK_HALVES, pair: 0x7b53, odd: 0xfb53, sum: 0x7b53, one: 0x3c00,
	},
	// float32 has no more range than bfloat16, so here it is a term that is lost: 256 + 1 + 1.
	{
		step:   step{code: C.WEFT_LINK_PULL_BFLOATS, name: "multicast sum of bfloat16", multicast: true, reads: true},
		offset: C.WEFT_LINK_BFLOATS, pair: 0x3f80, odd: 0x4380, sum: 0x4381, one: 0x3f80,
	},
}

// lanes is a unit of 16-bit floats. The first exactLanes have a single term each, so they are right at any width.
type lanes [8]uint16

const exactLanes = 2

// triples lists three neighbours and three ranks that are far apart. Two ranks have no partial result.
func triples(ranks int) [][3]int {
	if ranks < 3 {
		return nil
	}
	return [][3]int{{0, 1, 2}, {0, ranks / 2, ranks - 1}}
}

// terms returns what a rank adds, and what all ranks' terms come to.
func (p sumProbe) terms(rank, ranks int) (own, sum lanes) {
	for lane, holder := range [exactLanes]int{0, ranks - 1} {
		if sum[lane] = p.one; rank == holder {
			own[lane] = p.one
		}
	}
	lane := exactLanes
	for _, triple := range triples(ranks) {
		for _, odd := range triple {
			if rank == odd {
				own[lane] = p.odd
			} else if slices.Contains(triple[:], rank) {
				own[lane] = p.pair
			}
			sum[lane] = p.sum
			lane++
		}
	}
	return own, sum
}

func (p sumProbe) writeTerms(memory []byte, rank, ranks int) {
	own, _ := p.terms(rank, ranks)
	for lane, term := range own {
		binary.NativeEndian.PutUint16(memory[p.offset+2*lane:], term)
	}
}

// addsWide reports whether the switch adds 16-bit floats in float32 for each of some ranks. It is false on fabric whatever
// a trial would show, since the compiler drops the width of a pullRed.
func (c *checker) addsWide(ctx context.Context, readers []*rank, begin func(transfer string)) (bool, error) {
	if mode := c.heap.Endpoints().Mode; !mode.Multicast || mode.Transport == device.Fabric {
		return false, nil
	}
	wide := true
	for _, p := range sumProbes {
		for _, reader := range readers {
			what := describe(p.step, reader, c.ranks)
			begin(what)
			c.value++
			memory, err := c.complete(ctx, p.step, reader, c.ranks)
			if err != nil {
				return false, err
			}
			var got lanes
			for lane := range got {
				got[lane] = binary.NativeEndian.Uint16(memory[C.WEFT_LINK_FETCHED+2*lane:])
			}
			_, want := p.terms(reader.index, len(c.ranks))
			if !slices.Equal(got[:exactLanes], want[:exactLanes]) {
				return false, fmt.Errorf("%w: %s returned wrong data", ErrBroken, what)
			}
			wide = wide && got == want
		}
	}
	return wide, nil
}
