package reference

import (
	"bytes"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/device"
)

var (
	floats = []device.DType{device.Float16, device.BFloat16, device.Float32, device.Float64, device.Float8E4M3, device.Float8E5M2}
	dtypes = append([]device.DType{device.Int8, device.Uint8, device.Int32, device.Uint32, device.Int64, device.Uint64}, floats...)
)

func allReduce(t device.DType, op Op, ranks, count int) Call {
	return Call{Collective: plan.AllReduce, DType: t, Op: op, Ranks: ranks, Count: count}
}

func opsOf(t device.DType) []Op {
	if t.IsFloat() {
		return []Op{Sum, Prod, Max, Min, Avg, ScaledSum}
	}
	return append(opsOf(device.Float32), And, Or, Xor)
}

func seeded() *rand.Rand { return rand.New(rand.NewPCG(1, 1)) }

func TestNarrowEncodings(t *testing.T) {
	const half, brain, e4m3, e5m2 = device.Float16, device.BFloat16, device.Float8E4M3, device.Float8E5M2
	for _, c := range []struct {
		dtype device.DType
		n, d  int64
		bits  uint16
	}{
		{half, 0, 1, 0}, {half, 1, 1, 0x3c00}, {half, -2, 1, 0xc000}, {half, 2047, 1, 0x67ff}, {half, 1, 16, 0x2c00}, {half, 5, 3, 0x3eab},
		{brain, 1, 1, 0x3f80}, {brain, -255, 1, 0xc37f}, {brain, 1, 3, 0x3eab},
		{e4m3, 1, 1, 0x38}, {e4m3, -14, 1, 0xd6}, {e4m3, 17, 16, 0x38}, {e4m3, 19, 16, 0x3a},
		{e5m2, 1, 1, 0x3c}, {e5m2, -6, 1, 0xc6}, {e5m2, 1, 3, 0x35},
	} {
		element, want := AppendQuotient(nil, c.dtype, c.n, c.d), float64(c.n)/float64(c.d)
		assert.Equal(t, c.bits, binary.LittleEndian.Uint16(append(element, 0)), "%+v", c)
		assert.InDelta(t, want, DecodeFloat(c.dtype, element), math.Ldexp(math.Abs(want), -Precision(c.dtype)), "%+v", c)
	}
}

// No part of a sum or a product of whole numbers is larger than the same of their magnitudes.
func TestFloatResultsAreExactInAnyOrder(t *testing.T) {
	for _, dtype := range floats {
		for _, op := range []Op{Sum, ScaledSum, Prod} {
			for _, ranks := range []int{1, 3, 16, 72} {
				p := Draw(allReduce(dtype, op, ranks, 200), LongPeriod, seeded())
				for at := 0; at < len(p.reduced); at += dtype.Size() {
					var total, magnitude, fractions float64
					for rank, tile := range p.Inputs {
						value := DecodeFloat(dtype, tile[at:]) * float64(op.Scale(rank))
						fractions += math.Abs(value - math.Trunc(value))
						if op == Prod && rank > 0 {
							total, magnitude = total*value, magnitude*math.Abs(value)
						} else {
							total, magnitude = total+value, magnitude+math.Abs(value)
						}
					}
					require.Zero(t, fractions)
					require.Less(t, magnitude, math.Ldexp(1, Precision(dtype)))
					require.Zero(t, total-DecodeFloat(dtype, p.reduced[at:]))
				}
			}
		}
	}
}

func TestEveryRankShowsInEveryReduction(t *testing.T) {
	const ranks = 16
	for _, dtype := range dtypes {
		for _, op := range opsOf(dtype) {
			reduced := func(values []int64) []byte {
				total := values[0]
				for _, value := range values[1:] {
					total = ops[op].combine(total, value)
				}
				return AppendQuotient(nil, dtype, total, 1)
			}
			d, values, missed := &drawer{allReduce(dtype, op, ranks, 1), seeded(), dtype.IsSigned()}, make([]int64, ranks), map[int]bool{}
			for round := 0; round < 1000 && len(missed) < ranks; round++ {
				ops[op].draw(d, values)
				for rank := range values {
					if !bytes.Equal(reduced(values), reduced(slices.Concat(values[:rank], values[rank+1:]))) {
						missed[rank] = true
					}
				}
			}
			assert.Len(t, missed, ranks, "%v, op %d", dtype, op)
		}
	}
}

func TestNoResultOfTheLargestJobLooksLikePoison(t *testing.T) {
	for _, dtype := range dtypes {
		for _, op := range opsOf(dtype) {
			for _, ranks := range []int{64, 72} {
				p := Draw(allReduce(dtype, op, ranks, 100), LongPeriod, seeded())
				assert.Equal(t, 100, p.CountWrong(Poison()[:len(p.reduced)], p.reduced), p.Call)
			}
		}
	}
}

func TestDataDiffersByRankSeedAndRound(t *testing.T) {
	c, cache, distinct := allReduce(device.Uint8, Sum, 16, 64), Cache{}, map[string]bool{}
	for _, tile := range slices.Concat(cache.Get(c, 0, 1).Inputs, cache.Get(c, 0, 2).Inputs, cache.Get(c, 1, 1).Inputs) {
		assert.NotContains(t, tile, byte(0))
		distinct[string(tile)] = true
	}
	assert.Len(t, distinct, 3*16)
}

func TestCountWrong(t *testing.T) {
	for _, dtype := range dtypes {
		for _, op := range []Op{Sum, Avg} {
			p, size := Draw(allReduce(dtype, op, 3, 101), LongPeriod, seeded()), dtype.Size()
			output := bytes.Repeat(p.reduced, 3)[:250*size]
			assert.Zero(t, p.CountWrong(output, p.reduced), p.Call)
			assert.Equal(t, 250, p.CountWrong(Poison()[:len(output)], p.reduced), p.Call)
			assert.Greater(t, p.CountWrong(output[size:], p.reduced), 150, "%+v, shifted by one element", p.Call)

			output[249*size] ^= 1
			if dtype.IsFloat() && size > 1 && op == Avg {
				assert.Zero(t, p.CountWrong(output, p.reduced), "the last bit of a third is within the bound")
			} else {
				assert.Equal(t, 1, p.CountWrong(output, p.reduced), p.Call)
			}
		}
	}
}

func TestKeptPatternsAreRightAndDifferByRound(t *testing.T) {
	var cache Cache
	for _, op := range []Op{Sum, Max} {
		for _, count := range []int{3000, 2 * LongPeriod} {
			c := allReduce(device.Float32, op, 2, count)
			p, earlier := cache.Get(c, 0, 2), cache.Get(c, 0, 1)
			require.Len(t, p.reduced, 4*min(count, LongPeriod))
			var want []byte
			for at := 0; at < len(p.reduced); at += 4 {
				a, b := int64(DecodeFloat(c.DType, p.Inputs[0][at:])), int64(DecodeFloat(c.DType, p.Inputs[1][at:]))
				want = AppendQuotient(want, c.DType, ops[op].combine(a, b), 1)
			}
			assert.Zero(t, p.CountWrong(want, p.reduced))
			assert.Greater(t, p.CountWrong(earlier.reduced, p.reduced), len(p.reduced)/4-10, "a stale result is wrong throughout")
		}
	}
}

func TestOutputsOfRankOne(t *testing.T) {
	// The tiles are shorter than the inputs of two parts, which are therefore 1 2 3 1 and 4 5 6 4.
	p := Pattern{Call: Call{DType: device.Uint8, Ranks: 2, Count: 2}, Inputs: [][]byte{{1, 2, 3}, {4, 5, 6}}, reduced: []byte{5, 7, 9}}
	for _, c := range []struct {
		collective plan.Collective
		root       int
		inPlace    bool
		want       []byte
	}{
		{plan.AllReduce, 0, false, []byte{5, 7}}, {plan.ReduceScatter, 0, false, []byte{9, 5}}, {plan.Broadcast, 0, false, []byte{1, 2}},
		{plan.AllGather, 0, false, []byte{1, 2, 4, 5}}, {plan.AllToAll, 0, false, []byte{3, 1, 6, 4}},
		{plan.Reduce, 1, false, []byte{5, 7}}, {plan.Reduce, 0, false, []byte{poison, poison}}, {plan.Reduce, 0, true, []byte{4, 5}},
	} {
		p.Collective, p.Root, p.InPlace = c.collective, c.root, c.inPlace
		for from := range c.want {
			assert.Equal(t, c.want[from:], p.Output(1, from, len(c.want)), "%+v", c)
			assert.Equal(t, c.want[:from], p.Output(1, 0, from), "%+v", c)
			assert.Equal(t, c.want[from], p.Tile(1, from/2)[from%2], "%+v", c)
		}
	}
}
