package links

/*
#include "source/link_args.h"
*/
import "C"

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/internal/device"
)

// Sums is how a switch was seen to add floats.
type Sums struct {
	// WideSums says that it added 16-bit floats in float32.
	WideSums bool
	// Flushed has the types whose subnormals it did not keep.
	Flushed device.DTypeSet
}

// And returns what holds for two sets of trials together.
func (s Sums) And(other Sums) Sums {
	return Sums{s.WideSums && other.WideSums, s.Flushed | other.Flushed}
}

// sumProbe is a unit of floats for the switch to add. For a 16-bit type it has three terms whose sum is right only if no partial
// result is rounded to that type. In any order of additions, two of three ranks meet first. So three lanes, with the odd term
// on each rank in turn, catch every order.
type sumProbe struct {
	step
	dtype  device.DType
	offset int
	// Two ranks hold pair and one holds odd.
	pair, odd, sum, one uint32
}

var sumProbes = []sumProbe{
	// 60000 + 60000 - 60000 overflows.
	{
		step:  step{code: C.WEFT_LINK_PULL_HALVES, name: "multicast sum of float16", multicast: true, reads: true},
		dtype: device.Float16, offset: C.WEFT_LINK_HALVES, pair: 0x7b53, odd: 0xfb53, sum: 0x7b53, one: 0x3c00,
	},
	// float32 has no more range than bfloat16, so here it is a term that is lost: 256 + 1 + 1.
	{
		step:  step{code: C.WEFT_LINK_PULL_BFLOATS, name: "multicast sum of bfloat16", multicast: true, reads: true},
		dtype: device.BFloat16, offset: C.WEFT_LINK_BFLOATS, pair: 0x3f80, odd: 0x4380, sum: 0x4381, one: 0x3f80,
	},
	{
		step:  step{code: C.WEFT_LINK_PULL_FLOATS, name: "multicast sum of float32", multicast: true, reads: true},
		dtype: device.Float32, offset: C.WEFT_LINK_FLOATS, one: 0x3f800000,
	},
}

// The lanes of a probe's unit.
const (
	// It has a single term, so any switch gets it right.
	exactLane = iota
	// Every rank adds the least subnormal, which rounds at no width.
	subnormalLane
	firstTripleLane
)

// lane returns a unit from the start of a lane on.
func (p sumProbe) lane(unit []byte, lane int) []byte { return unit[lane*p.dtype.Size() : unitBytes] }

// triples lists three neighbours and three ranks that are far apart. Two ranks have no partial result.
func (p sumProbe) triples(ranks int) [][3]int {
	if ranks < 3 || p.dtype == device.Float32 {
		return nil
	}
	return [][3]int{{0, 1, 2}, {0, ranks / 2, ranks - 1}}
}

// terms returns what a rank adds, and what all ranks' terms come to.
func (p sumProbe) terms(rank, ranks int) (own, sum []byte) {
	own, sum = make([]byte, unitBytes), make([]byte, unitBytes)
	set := func(unit []byte, lane int, bits uint32) {
		copy(p.lane(unit, lane)[:p.dtype.Size()], binary.LittleEndian.AppendUint32(nil, bits))
	}
	if set(sum, exactLane, p.one); rank == ranks-1 {
		set(own, exactLane, p.one)
	}
	set(own, subnormalLane, 1)
	set(sum, subnormalLane, uint32(ranks))
	lane := firstTripleLane
	for _, triple := range p.triples(ranks) {
		for _, odd := range triple {
			if rank == odd {
				set(own, lane, p.odd)
			} else if slices.Contains(triple[:], rank) {
				set(own, lane, p.pair)
			}
			set(sum, lane, p.sum)
			lane++
		}
	}
	return own, sum
}

// trySums has the switch add floats for each of some ranks. On fabric WideSums is false whatever a trial shows, since the
// compiler drops the width of a pullRed.
func (c *checker) trySums(ctx context.Context, readers []*rank, begin func(transfer string)) (Sums, error) {
	mode := c.heap.Endpoints().Mode
	if !mode.Multicast {
		return Sums{}, nil
	}
	found := Sums{WideSums: mode.Transport != device.Fabric}
	for _, p := range sumProbes {
		for _, reader := range readers {
			what := describe(p.step, reader, c.ranks)
			begin(what)
			c.value++
			memory, err := c.complete(ctx, p.step, reader, c.ranks)
			if err != nil {
				return Sums{}, err
			}
			got, size := memory[C.WEFT_LINK_FETCHED:], p.dtype.Size()
			_, want := p.terms(reader.index, len(c.ranks))
			if !bytes.HasPrefix(got, p.lane(want, exactLane)[:size]) {
				return Sums{}, fmt.Errorf("%w: %s returned wrong data", ErrBroken, what)
			}
			if !bytes.HasPrefix(p.lane(got, subnormalLane), p.lane(want, subnormalLane)[:size]) {
				found.Flushed = found.Flushed.With(p.dtype)
			}
			found.WideSums = found.WideSums && bytes.Equal(p.lane(got, firstTripleLane), p.lane(want, firstTripleLane))
		}
	}
	return found, nil
}
