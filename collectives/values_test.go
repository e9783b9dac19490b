package collectives_test

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// A column is one element's bits on every rank.
type column []uint64

// reduceColumns runs tr with every algorithm and protocol, as AllReduce and as ReduceScatter, and hands
// each result to judge. Every rank's share holds every column, so each starts at every point of a ring.
func (b *bench) reduceColumns(tr trial, columns []column, judge func(c column, result uint64) error) {
	b.t.Helper()
	ranks := len(b.comms)
	inputs := make([][]byte, ranks)
	for rank := range inputs {
		share := make([]byte, len(columns)*tr.dtype.Size())
		for i, c := range columns {
			setElement(share, tr.dtype, i, c[rank])
		}
		inputs[rank] = bytes.Repeat(share, ranks)
	}
	tr.src.symmetric, tr.dst.symmetric = true, true
	eachSchedule(func(schedule trial) {
		tr.collective, tr.algorithm, tr.protocol, tr.count = schedule.collective, schedule.algorithm, schedule.protocol, len(columns)
		if tr.collective != plan.AllReduce && tr.collective != plan.ReduceScatter || tr.losesTheMean() {
			return
		}
		if tr.collective == plan.AllReduce {
			tr.count *= ranks
		}
		outputs := b.outputs(tr, inputs)
		for rank, output := range outputs {
			if tr.collective == plan.AllReduce && rank > 0 {
				require.NoError(b.t, sameBytes(output, outputs[0], "rank 0's"), "rank %d: %v", rank, tr)
				continue
			}
			for i := range tr.count {
				c := columns[i%len(columns)]
				if err := judge(c, element(output, tr.dtype, i)); err != nil {
					require.NoError(b.t, err, "rank %d, element %d, from %#x: %v", rank, i, c, tr)
				}
			}
		}
	})
}

func (f floatFormat) one() uint64 { return uint64(f.bias()) << f.fractionBits }

// extremes returns values whose sum overflows, or whose n-th part underflows.
func extremes(dtype cftdev.DType) []uint64 {
	if f, isFloat := floatFormats[dtype]; isFloat {
		values := []uint64{f.largest(), f.signBit() | f.largest(), 1, f.signBit() | 1, 3, f.one()}
		if dtype == cftdev.Float16 {
			values = append(values, 0x7b53) // 60000
		}
		return values
	}
	top := uint64(1) << (8*dtype.Size() - 1)
	return []uint64{top - 1, top, top | (top - 1), 0, 1, 7}
}

// judgeMean wants equal inputs back exactly, except where their sum overflows the type that they are added in.
// Other means may be off by a rounding for each rank.
func (f floatFormat) judgeMean(c column, result uint64) error {
	var want, largest float64
	n := float64(len(c))
	for _, bits := range c {
		want, largest = want+f.decode(bits)/(2*n), max(largest, math.Abs(f.decode(bits)))
	}
	want, slack := 2*want, 2*n*f.unitRoundoff()*largest+n*f.smallest()
	if slices.Min(c) == slices.Max(c) {
		want = f.decode(c[0])
		if f.fractionBits < floatFormats[cftdev.Float32].fractionBits || largest <= 1 {
			slack = 0
		}
	}
	if got := f.decode(result); !closeEnough(got, want, slack) {
		return fmt.Errorf("the mean is %g: want %g within %g", got, want, slack)
	}
	return nil
}

// judgeIntegers holds a result to the reference's bits.
func judgeIntegers(dtype cftdev.DType, op collectives.Op) func(column, uint64) error {
	return func(c column, result uint64) error {
		if want := (reduction{dtype: dtype, op: op}).integers(c); result != want {
			return fmt.Errorf("the result is %#x: want %#x", result, want)
		}
		return nil
	}
}

func TestAvgNeverOverflowsOrUnderflows(t *testing.T) {
	testdev.Parallel(t)
	for _, ranks := range []int{3, 8} {
		t.Run(fmt.Sprintf("%d ranks", ranks), func(t *testing.T) {
			b := newBench(newTeam(t, ranks), 16<<10)
			for _, dtype := range dtypes {
				var columns []column
				for _, most := range extremes(dtype) {
					for _, last := range extremes(dtype) {
						columns = append(columns, append(slices.Repeat(column{most}, ranks-1), last))
					}
				}
				judge := judgeIntegers(dtype, collectives.Avg)
				if f, isFloat := floatFormats[dtype]; isFloat {
					judge = f.judgeMean
				}
				b.reduceColumns(trial{dtype: dtype, op: collectives.Avg}, columns, judge)
			}
		})
	}
}

// fold reduces a column in rank order. Go's own arithmetic, min and max treat zeros, infinities and NaN as the ops do.
func (f floatFormat) fold(op collectives.Op, c column, add func(a, b float64) float64) float64 {
	total := f.decode(c[0])
	for _, bits := range c[1:] {
		switch value := f.decode(bits); op {
		case collectives.Min:
			total = min(total, value)
		case collectives.Max:
			total = max(total, value)
		case collectives.Prod:
			total *= value
		default:
			total = add(total, value)
		}
	}
	return total
}

// judgeExactly is for columns whose reduction rounds at most once, in any order.
func judgeExactly(f floatFormat, op collectives.Op) func(column, uint64) error {
	return func(c column, result uint64) error {
		want := f.fold(op, c, func(a, b float64) float64 { return a + b })
		if op == collectives.Avg {
			want /= float64(len(c))
		}
		if result != f.round(want) {
			return fmt.Errorf("the result is %g (%#x): want %g (%#x)", f.decode(result), result, want, f.round(want))
		}
		return nil
	}
}

func triples(values ...uint64) (columns []column) {
	for _, a := range values {
		for _, b := range values {
			for _, c := range values {
				columns = append(columns, column{a, b, c})
			}
		}
	}
	return columns
}

func TestZerosInfinitiesAndNaNs(t *testing.T) {
	testdev.Parallel(t)
	b := newBench(newTeam(t, 3), 32<<10)
	for _, dtype := range dtypes {
		f, isFloat := floatFormats[dtype]
		if !isFloat {
			continue
		}
		minus := f.signBit()
		special := []uint64{0, minus, f.nan(), minus | f.nan()}
		if f.hasInfinity() {
			special = []uint64{0, minus, f.infinity(), minus | f.infinity(), f.infinity() | 1, minus | f.nan()}
		}
		columns := slices.Concat(triples(append(special, f.one(), minus|f.one())...), triples(0, minus, 1, minus|1))
		for _, op := range []collectives.Op{collectives.Sum, collectives.Min, collectives.Max, collectives.Prod} {
			b.reduceColumns(trial{dtype: dtype, op: op}, columns, judgeExactly(f, op))
		}
		b.reduceColumns(trial{dtype: dtype, op: collectives.Avg}, triples(special...), judgeExactly(f, collectives.Avg))
	}
}

func TestOverflowIsInfiniteOrSaturates(t *testing.T) {
	testdev.Parallel(t)
	// So many 8-bit floats overflow the float32 that they are multiplied in.
	const ranks = 16
	b := newBench(newTeam(t, ranks, collectives.WithMaxCTAs(1)), 4<<10)
	for _, dtype := range dtypes {
		f, isFloat := floatFormats[dtype]
		if !isFloat {
			continue
		}
		most, least := slices.Repeat(column{f.largest()}, ranks), slices.Repeat(column{f.signBit() | f.largest()}, ranks)
		b.reduceColumns(trial{dtype: dtype, op: collectives.Sum}, []column{most, least}, judgeExactly(f, collectives.Sum))
		products := []column{most, slices.Concat(most[1:], least[:1])}
		if f.saturates() {
			products = append(products, slices.Concat(most[1:], column{0}))
		}
		b.reduceColumns(trial{dtype: dtype, op: collectives.Prod}, products, judgeExactly(f, collectives.Prod))
	}
}

func TestEverySixteenBitPatternSurvivesASum(t *testing.T) {
	const patterns = 1 << 16
	b := newBench(newTeam(t, 2), 2*patterns)
	for _, dtype := range []cftdev.DType{cftdev.Float16, cftdev.BFloat16} {
		f := floatFormats[dtype]
		inputs := [][]byte{make([]byte, 2*patterns), make([]byte, 2*patterns)}
		for i := range patterns {
			setElement(inputs[i%2], dtype, i, uint64(i))
			setElement(inputs[1-i%2], dtype, i, f.signBit())
		}
		for _, protocol := range protocols {
			tr := trial{collective: plan.AllReduce, dtype: dtype, op: collectives.Sum, count: patterns, protocol: protocol}
			for rank, output := range b.outputs(tr, inputs) {
				for i := range patterns {
					if got := element(output, dtype, i); !closeEnough(f.decode(got), f.decode(uint64(i)), 0) {
						require.Failf(t, "wrong sum", "rank %d: %#x plus -0 is %#x: %v", rank, i, got, tr)
					}
				}
			}
		}
	}
}

func TestAllGatherKeepsEveryBit(t *testing.T) {
	testdev.Parallel(t)
	const ranks, shareBytes = 3, 2 << 16
	b := newBench(newTeam(t, ranks), ranks*shareBytes)
	// Sentinels of other libraries, NaNs, and the small numbers that the flags of these very calls hold.
	words := []uint64{0, 0x80000000, 0xffffffff, 0x80000001, 0x7f800000, 0xff800000, 0x7f800001, 0x7fc00000}
	for flag := range uint64(256) {
		words = append(words, flag)
	}
	for _, dtype := range []cftdev.DType{cftdev.Float16, cftdev.BFloat16, cftdev.Float32} {
		count := shareBytes / dtype.Size()
		eachSchedule(func(tr trial) {
			if tr.collective != plan.AllGather {
				return
			}
			inputs := make([][]byte, ranks)
			for rank := range inputs {
				inputs[rank] = make([]byte, shareBytes)
				start := b.random.IntN(count)
				for i := range count {
					bits := uint64(start + i)
					if dtype == cftdev.Float32 {
						bits = words[(start+i)/8%len(words)]
					}
					setElement(inputs[rank], dtype, i, bits)
				}
			}
			tr.dtype, tr.count, tr.dst.symmetric = dtype, count, dtype != cftdev.Float16
			require.NoError(t, tr.verify(b.outputs(tr, inputs), inputs), tr)
		})
	}
}
