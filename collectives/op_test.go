package collectives_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

func TestOpNames(t *testing.T) {
	all := append(opsFor(cftdev.Int8), collectives.ScaledSum(0.5), collectives.Op{})
	require.Equal(t, "[sum avg min max prod and or xor scaled sum by 0.5 Op(0)]", fmt.Sprint(all))
}

func TestOpsThatDoNotFitTheDTypeAreRefused(t *testing.T) {
	tm := newTeam(t, 1)
	call := func(dtype cftdev.DType, op collectives.Op) error {
		b := tm.alloc(false, dtype, 1)[0]
		return tm.comms[0].AllReduce(tm.streams[0], b, b, op)
	}
	refused := func(dtype cftdev.DType, op collectives.Op) {
		t.Helper()
		require.ErrorContains(t, call(dtype, op), fmt.Sprintf("AllReduce: op is %v and the dtype is %v: want", op, dtype))
	}
	for _, dtype := range dtypes {
		for _, factor := range []float64{math.NaN(), math.Inf(1), math.Inf(-1)} {
			refused(dtype, collectives.ScaledSum(factor))
		}
		if dtype.IsFloat() {
			for _, op := range bitwiseOps {
				refused(dtype, op)
			}
		} else {
			refused(dtype, collectives.ScaledSum(1.5))
		}
	}
	for dtype, ends := range map[cftdev.DType][2]float64{
		cftdev.Int8: {-128, 127}, cftdev.Int32: {-1 << 31, 1<<31 - 1}, cftdev.Int64: {-1 << 63, 1<<63 - 1024},
		cftdev.Uint8: {0, 255}, cftdev.Uint32: {0, 1<<32 - 1}, cftdev.Uint64: {0, 1<<64 - 2048},
		cftdev.Float16: {-math.MaxFloat32, math.MaxFloat32}, cftdev.Float64: {-math.MaxFloat64, math.MaxFloat64},
	} {
		require.NoError(t, call(dtype, collectives.ScaledSum(ends[0])))
		require.NoError(t, call(dtype, collectives.ScaledSum(ends[1])))
		refused(dtype, collectives.ScaledSum(math.Floor(math.Nextafter(ends[0], math.Inf(-1)))))
		refused(dtype, collectives.ScaledSum(math.Ceil(math.Nextafter(ends[1], math.Inf(1)))))
	}
	tm.wait()
}

func TestEveryPairOfBytes(t *testing.T) {
	const pairs = 1 << 16
	b := newBench(newTeam(t, 2), pairs)
	inputs := [][]byte{make([]byte, pairs), make([]byte, pairs)}
	for i := range pairs {
		inputs[0][i], inputs[1][i] = byte(i), byte(i>>8)
	}
	for _, dtype := range []cftdev.DType{cftdev.Float8E4M3, cftdev.Float8E5M2, cftdev.Int8, cftdev.Uint8} {
		for i, op := range opsFor(dtype) {
			tr := trial{
				collective: plan.AllReduce, dtype: dtype, op: op, count: pairs,
				algorithm: collectives.OneShot, protocol: protocols[i%len(protocols)],
			}
			outputs := b.outputs(tr, inputs)
			require.NoError(t, tr.verify(outputs, inputs), tr)
			if !dtype.IsFloat() {
				continue
			}
			judge := judgeExactly(floatFormats[dtype], op)
			for pair, result := range outputs[0] {
				c := column{uint64(inputs[0][pair]), uint64(inputs[1][pair])}
				if err := judge(c, uint64(result)); err != nil {
					require.NoError(t, err, "from %#x: %v", c, tr)
				}
			}
		}
	}
}

// A mean of small floats is multiplied out, not divided, and must still break ties to even.
func TestMeansOfSmallFloatsAreRoundedCorrectly(t *testing.T) {
	const count = 4096
	for _, ranks := range []int{6, 14} {
		t.Run(fmt.Sprintf("%d ranks", ranks), func(t *testing.T) {
			b := newBench(newTeam(t, ranks, collectives.WithMaxCTAs(1)), 2*count)
			for _, dtype := range []cftdev.DType{cftdev.Float16, cftdev.Float8E4M3, cftdev.Float8E5M2} {
				tr := trial{collective: plan.AllReduce, dtype: dtype, op: collectives.Avg, count: count, algorithm: collectives.TwoShot}
				inputs := b.randomInputs(tr)
				output, judge := b.outputs(tr, inputs)[0], judgeExactly(floatFormats[dtype], collectives.Avg)
				c := make(column, ranks)
				for i := range count {
					for rank, input := range inputs {
						c[rank] = element(input, dtype, i)
					}
					require.NoError(t, judge(c, element(output, dtype, i)), "from %#x: %v", c, tr)
				}
			}
		})
	}
}

func TestIntegerEdgesUnderEveryOp(t *testing.T) {
	testdev.Parallel(t)
	b := newBench(newTeam(t, 3), 8<<10)
	for _, dtype := range dtypes {
		if dtype.IsFloat() {
			continue
		}
		for _, op := range opsFor(dtype) {
			b.reduceColumns(trial{dtype: dtype, op: op}, triples(extremes(dtype)...), judgeIntegers(dtype, op))
		}
	}
}

// checkIntegerMeans has the largest sums, and those that leave the largest remainders.
func checkIntegerMeans(b *bench) {
	for _, dtype := range dtypes {
		if dtype.IsFloat() {
			continue
		}
		tr := trial{collective: plan.AllReduce, dtype: dtype, op: collectives.Avg, count: 128}
		inputs := b.randomInputs(tr)
		for i, bits := range extremes(dtype) {
			for rank, input := range inputs {
				setElement(input, dtype, 2*i, bits)
				setElement(input, dtype, 2*i+1, bits^uint64(min(rank, 1)))
			}
		}
		for _, tr.algorithm = range []collectives.Algorithm{collectives.TwoShot, collectives.Ring} {
			require.NoError(b.t, tr.verify(b.outputs(tr, inputs), inputs), tr)
		}
	}
}

// The reference would accept anything if random products were out of range, or all zero.
func TestTheReferenceNoticesARankLeftOutOfAProduct(t *testing.T) {
	const ranks, count = 16, 64
	random := rand.New(rand.NewPCG(1, 2))
	for _, dtype := range dtypes {
		inputs := make([][]byte, ranks)
		for rank := range inputs {
			inputs[rank] = randomElements(random, dtype, count)
		}
		productOf := func(inputs [][]byte) []byte {
			products := slices.Clone(inputs[0])
			for i := range count {
				whole, value := uint64(1), 1.0
				f, isFloat := floatFormats[dtype]
				for _, input := range inputs {
					if whole *= element(input, dtype, i); isFloat {
						value *= f.decode(element(input, dtype, i))
					}
				}
				if isFloat {
					whole = f.round(value)
				}
				setElement(products, dtype, i, whole)
			}
			return products
		}
		for _, ring := range []bool{false, true} {
			r := reduction{dtype, collectives.Prod, ring}
			require.NoError(t, r.verify(productOf(inputs), inputs), r)
			require.Error(t, r.verify(productOf(inputs[1:]), inputs), r)
		}
	}
}
