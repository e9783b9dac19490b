package collectives

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/tuning"
)

const (
	// Reading a longer output back would take many times as long as timing it, so of that each rank checks
	// the ends and two stretches at random.
	wholeCheckBytes = 128 << 10
	stretchBytes    = wholeCheckBytes / 4
	// period is prime, so that a slice or a tile in the wrong place shows.
	period = 4099
)

// poisonTile reads as NaN in every float type.
func poisonTile() []byte { return bytes.Repeat([]byte{0xff}, wholeCheckBytes) }

// pattern is a period of each rank's input, and of their reduction. The values are whole numbers, and so small
// that every order of summing them is exact.
type pattern struct {
	inputs  [][]byte
	reduced []byte
}

func newPattern(d *engine.Descriptor, ranks int, random *rand.Rand) *pattern {
	limit := 1 << 16
	if d.DType == device.BFloat16 {
		limit = 256/ranks + 1
	}
	p := &pattern{inputs: make([][]byte, ranks)}
	for range period {
		reduced := 0
		for rank := range ranks {
			value := random.IntN(limit)
			p.inputs[rank] = appendValue(p.inputs[rank], d.DType, value)
			if d.Op == engine.Max {
				reduced = max(reduced, value)
			} else {
				reduced += value
			}
		}
		p.reduced = appendValue(p.reduced, d.DType, reduced)
	}
	return p
}

func appendValue(b []byte, t device.DType, value int) []byte {
	switch t {
	case device.BFloat16:
		return binary.NativeEndian.AppendUint16(b, uint16(math.Float32bits(float32(value))>>16))
	case device.Float64:
		return binary.NativeEndian.AppendUint64(b, math.Float64bits(float64(value)))
	default:
		return binary.NativeEndian.AppendUint32(b, math.Float32bits(float32(value)))
	}
}

// counts returns the elements in a call's output and input.
func counts(d *engine.Descriptor, ranks int) (out, in int) {
	part, whole := int(d.Count), int(d.Count)*d.Collective.Parts(ranks)
	switch d.Collective {
	case plan.AllGather:
		return whole, part
	case plan.ReduceScatter:
		return part, whole
	default:
		return whole, whole
	}
}

// expected returns some of the bytes that a rank's output should have from an offset on.
func (p *pattern) expected(d *engine.Descriptor, rank, offset int) []byte {
	partBytes := int(d.Count) * d.DType.Size()
	tile, at := p.reduced, offset%partBytes
	if !d.Collective.Reduces() {
		tile = p.inputs[offset/partBytes]
	}
	left := partBytes - at
	if d.Collective == plan.ReduceScatter || d.Collective == plan.AllToAll {
		at += rank * partBytes
	}
	tile = tile[at%len(tile):]
	return tile[:min(len(tile), left)]
}

// fill repeats a tile over dst, doubling the filled part with each copy.
func fill(s *cftdev.Stream, dst cftdev.Buffer, tile []byte) error {
	filled := min(len(tile), dst.Len())
	err := cftdev.Upload(s, dst.Slice(0, filled), tile[:filled])
	for ; err == nil && filled < dst.Len(); filled *= 2 {
		n := min(filled, dst.Len()-filled)
		err = cftdev.Copy(s, dst.Slice(filled, filled+n), dst.Slice(0, n))
	}
	return err
}

// stretch is some bytes of an output.
type stretch struct{ from, to int }

func (m *meter) stretches(r *meteredRank) []stretch {
	n := r.typed.dst.Len() * m.call.DType.Size()
	switch {
	case m.call.Collective == plan.Reduce && r.rank != m.call.Root:
		return nil
	case n <= wholeCheckBytes:
		return []stretch{{0, n}}
	}
	var all []stretch
	last := n - stretchBytes
	for _, from := range [...]int{0, r.sampler.IntN(last) &^ 15, r.sampler.IntN(last) &^ 15, last} {
		all = append(all, stretch{from, from + stretchBytes})
	}
	return all
}

// check makes one call of the trial, since a second could repair the first one's output.
func (m *meter) check(ctx context.Context) error {
	stretches := make([][]stretch, len(m.ranks))
	output := func(r *meteredRank, s stretch) cftdev.Buffer {
		return r.arenas[m.trial.Buffers].dst.Slice(s.from, s.to)
	}
	err := m.each(ctx, func(r *meteredRank) error {
		stretches[r.slot] = m.stretches(r)
		for _, s := range stretches[r.slot] {
			if err := cftdev.Copy(r.stream, output(r, s), r.poison.Slice(0, s.to-s.from)); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	if err := m.together(ctx, m.enqueue); err != nil {
		return err
	}
	return m.each(ctx, func(r *meteredRank) error {
		for _, s := range stretches[r.slot] {
			got := m.host[:s.to-s.from]
			if err := cftdev.Download(r.stream, got, output(r, s)); err != nil {
				return err
			}
			for len(got) > 0 {
				at := s.to - len(got)
				want := m.pattern.expected(&m.call, r.rank, at)
				n := min(len(want), len(got))
				if !bytes.Equal(got[:n], want[:n]) {
					return fmt.Errorf("%w in bytes %d to %d", tuning.ErrWrongResult, at, at+n)
				}
				got = got[n:]
			}
		}
		return nil
	})
}
