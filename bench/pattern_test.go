package bench

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func testWorkload(t *testing.T, c collective, dtype, op string, ranks, count int) *workload {
	t.Helper()
	w := &workload{Collective: c, DType: dtype, Op: op, Ranks: ranks, Count: count, Calls: 1}
	require.NoError(t, w.resolve())
	return w
}

func TestSixteenBitEncodings(t *testing.T) {
	for _, c := range []struct {
		dtype string
		n, d  int64
		bits  uint16
	}{
		{"half", 0, 1, 0}, {"half", 1, 1, 0x3c00}, {"half", -2, 1, 0xc000}, {"half", 2047, 1, 0x67ff},
		{"half", 1, 16, 0x2c00}, {"half", 5, 3, 0x3eab},
		{"bfloat16", 1, 1, 0x3f80}, {"bfloat16", -255, 1, 0xc37f}, {"bfloat16", 1, 3, 0x3eab},
	} {
		w := testWorkload(t, allReduce, c.dtype, "sum", 2, 1)
		element := w.appendQuotient(nil, c.n, c.d)
		assert.Equal(t, c.bits, binary.LittleEndian.Uint16(element), "%+v", c)
		assert.InDelta(t, float64(c.n)/float64(c.d), w.decodeFloat(element), 1e-3, "%+v", c)
	}
}

func TestFloatSumsAreExactInAnyOrder(t *testing.T) {
	for _, dtype := range []string{"half", "bfloat16", "float", "double"} {
		for _, ranks := range []int{1, 3, 16} {
			w := testWorkload(t, allReduce, dtype, "sum", ranks, 200)
			p, size := newPattern(w, 1), w.dtype.Size()
			for at := 0; at < len(p.reduced); at += size {
				sum, magnitude := 0.0, 0.0
				for _, tile := range p.inputs {
					value := w.decodeFloat(tile[at:])
					require.GreaterOrEqual(t, math.Abs(value), 1.0)
					require.Equal(t, math.Trunc(value), value)
					sum, magnitude = sum+value, magnitude+math.Abs(value)
				}
				require.Less(t, magnitude, math.Ldexp(1, w.precision))
				require.InDelta(t, sum, w.decodeFloat(p.reduced[at:]), 1e-3)
			}
		}
	}
}

func TestDataDiffersByRankAndRound(t *testing.T) {
	w := testWorkload(t, allReduce, "uint8", "sum", 16, 64)
	tiles := slices.Concat(newPattern(w, 1).inputs, newPattern(w, 2).inputs)
	w.Seed++
	tiles = append(tiles, newPattern(w, 1).inputs...)
	distinct := map[string]bool{}
	for _, tile := range tiles {
		assert.NotContains(t, tile, byte(0))
		distinct[string(tile)] = true
	}
	assert.Len(t, distinct, 3*16)
}

func TestCountWrong(t *testing.T) {
	for _, kind := range elementTypes() {
		for _, op := range []string{"sum", "avg"} {
			t.Run(fmt.Sprint(kind.name, " ", op), func(t *testing.T) {
				p, size := newPattern(testWorkload(t, allReduce, kind.name, op, 3, 101), 1), kind.dtype.Size()
				output := bytes.Repeat(p.reduced, 3)[:250*size]
				assert.Zero(t, p.countWrong(output, p.reduced))
				assert.Equal(t, 250, p.countWrong(bytes.Repeat([]byte{poison}, len(output)), p.reduced))
				assert.Greater(t, p.countWrong(output[size:], p.reduced), 200, "shifted by one element")

				output[249*size] ^= 1
				if kind.float && op == "avg" {
					assert.Zero(t, p.countWrong(output, p.reduced), "the last bit of a third is within the bound")
				} else {
					assert.Equal(t, 1, p.countWrong(output, p.reduced))
				}
			})
		}
	}
}

func TestRotationCoversTheCacheOrNeverRepeats(t *testing.T) {
	w := testWorkload(t, allReduce, "float", "sum", 2, 0)
	w.Calls, w.Unalign, w.RotationBytes = 100, 3, 100<<20
	for size := 4; size < w.RotationBytes; size *= 3 {
		w.setSize(size)
		slots := w.rotatingSlots()
		assert.True(t, slots == w.Calls || slots*w.slotBytes() >= w.RotationBytes, "%d bytes", size)
		assert.GreaterOrEqual(t, w.slotBytes(), size+3*4)
	}
	w.setSize(w.RotationBytes)
	assert.Zero(t, w.rotatingSlots())
}
