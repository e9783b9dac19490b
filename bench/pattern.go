package bench

import (
	"bytes"
	"encoding/binary"
	"math"
	"math/bits"
	"math/rand/v2"
	"slices"

	"github.com/weft-gpu/weft/cftdev"
)

// patternPeriod is prime, so data that lands a tile, a slice or a power of two
// away from its place does not match.
const patternPeriod = 65521

// pattern is the data of one checked call. Each buffer repeats a tile, so the
// device can fill it with copies and the host can check it with memcmp.
//
// Inputs are non-zero whole numbers, small enough that every partial sum is
// exact in the element type, in any order.
type pattern struct {
	w       *workload
	inputs  [][]byte // a tile per rank
	reduced []byte
	// tolerance is the relative error allowed. It is zero except for a float mean
	// over a rank count that is not a power of two.
	tolerance float64
}

// segment is a stretch of a rank's output that repeats tile.
type segment struct {
	offset, length int // bytes
	tile           []byte
}

func newPattern(w *workload, seed uint64) *pattern {
	in, _ := w.counts()
	period := min(in, patternPeriod)
	p := &pattern{w: w}
	if w.float && w.Op == "avg" && w.Collective != allGather && bits.OnesCount(uint(w.Ranks)) > 1 {
		// A library may round 1/ranks, each scaled input and each partial sum.
		p.tolerance = math.Ldexp(float64(w.Ranks+2), -w.precision)
	}
	signed := w.dtype != cftdev.Uint8 && p.tolerance == 0 // cancellation would void a relative bound
	limit := (int64(1)<<w.precision - 2) / int64(w.Ranks) // keeps a uint8 sum apart from the poison
	random := rand.New(rand.NewPCG(w.Seed, seed))
	totals := make([]int64, period)
	for rank := range w.Ranks {
		tile := make([]byte, 0, period*w.dtype.Size())
		for i := range totals {
			value := 1 + random.Int64N(limit)
			if signed && random.Uint64()&1 == 1 {
				value = -value
			}
			tile = w.appendQuotient(tile, value, 1)
			switch {
			case rank == 0:
				totals[i] = value
			case w.Op == "min":
				totals[i] = min(totals[i], value)
			case w.Op == "max":
				totals[i] = max(totals[i], value)
			default:
				totals[i] += value
			}
		}
		p.inputs = append(p.inputs, tile)
	}
	divisor := int64(1)
	if w.Op == "avg" {
		divisor = int64(w.Ranks)
	}
	for _, total := range totals {
		p.reduced = w.appendQuotient(p.reduced, total, divisor)
	}
	return p
}

func (p *pattern) expected(rank int) []segment {
	share := p.w.Count * p.w.dtype.Size()
	switch {
	case share == 0:
		return nil
	case p.w.Collective == allGather:
		segments := make([]segment, p.w.Ranks)
		for from, tile := range p.inputs {
			segments[from] = segment{from * share, share, tile}
		}
		return segments
	case p.w.Collective == reduceScatter:
		phase := rank * share % len(p.reduced)
		return []segment{{0, share, slices.Concat(p.reduced[phase:], p.reduced[:phase])}}
	default:
		return []segment{{0, share, p.reduced}}
	}
}

// countWrong counts the elements of got, which starts at a tile's start, that differ.
func (p *pattern) countWrong(got, tile []byte) int {
	wrong, size := 0, p.w.dtype.Size()
	for part := range slices.Chunk(got, len(tile)) {
		if bytes.Equal(part, tile[:len(part)]) {
			continue
		}
		for i := 0; i < len(part); i += size {
			if !p.accepts(part[i:i+size], tile[i:i+size]) {
				wrong++
			}
		}
	}
	return wrong
}

func (p *pattern) accepts(got, want []byte) bool {
	if p.tolerance == 0 {
		return bytes.Equal(got, want)
	}
	target := p.w.decodeFloat(want)
	return math.Abs(p.w.decodeFloat(got)-target) <= p.tolerance*target
}

// A float16 is a float32 with 13 fewer fraction bits and a bias that is 112 smaller.
const (
	halfFractionShift = 13
	halfRebias        = 112 << 10
)

// appendQuotient appends n/d as one element. An integer is truncated toward zero,
// and a float must be zero or in its type's normal range.
func (t *elementType) appendQuotient(tile []byte, n, d int64) []byte {
	if !t.float {
		var word [8]byte
		binary.LittleEndian.PutUint64(word[:], uint64(n/d))
		return append(tile, word[:t.dtype.Size()]...)
	}
	value := float64(n) / float64(d)
	if t.dtype == cftdev.Float64 {
		return binary.LittleEndian.AppendUint64(tile, math.Float64bits(value))
	}
	single := math.Float32bits(float32(value))
	switch {
	case t.dtype == cftdev.Float32:
		return binary.LittleEndian.AppendUint32(tile, single)
	case t.dtype == cftdev.BFloat16 || n == 0:
		return binary.LittleEndian.AppendUint16(tile, uint16((single+1<<15)>>16))
	default:
		magnitude := (single&^(1<<31)+1<<(halfFractionShift-1))>>halfFractionShift - halfRebias
		return binary.LittleEndian.AppendUint16(tile, uint16(single>>31<<15|magnitude))
	}
}

// decodeFloat is exact for normal numbers. It gives float16's zeros and
// subnormals as tiny values, and its infinities and NaNs as huge ones.
func (t *elementType) decodeFloat(element []byte) float64 {
	switch t.dtype {
	case cftdev.Float64:
		return math.Float64frombits(binary.LittleEndian.Uint64(element))
	case cftdev.Float32:
		return float64(math.Float32frombits(binary.LittleEndian.Uint32(element)))
	case cftdev.BFloat16:
		return float64(math.Float32frombits(uint32(binary.LittleEndian.Uint16(element)) << 16))
	default:
		half := uint32(binary.LittleEndian.Uint16(element))
		return float64(math.Float32frombits(half>>15<<31 | (half&^(1<<15)+halfRebias)<<halfFractionShift))
	}
}
