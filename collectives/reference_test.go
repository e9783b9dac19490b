package collectives_test

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/big"
	"math/rand/v2"
	"slices"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
)

// The reference shares nothing with the kernels: it decodes elements from their definition and
// reduces them in higher precision.

// floatFormat is an IEEE 754 binary format.
type floatFormat struct{ exponentBits, fractionBits int }

var floatFormats = map[cftdev.DType]floatFormat{
	cftdev.Float16: {5, 10}, cftdev.BFloat16: {8, 7}, cftdev.Float32: {8, 23}, cftdev.Float64: {11, 52},
}

func (f floatFormat) bias() int { return 1<<(f.exponentBits-1) - 1 }

// unitRoundoff bounds the relative error of one rounding.
func (f floatFormat) unitRoundoff() float64 { return math.Ldexp(1, -f.fractionBits-1) }

func (f floatFormat) smallest() float64 { return f.decode(1) }

func (f floatFormat) signBit() uint64 { return 1 << (f.exponentBits + f.fractionBits) }

func (f floatFormat) infinity() uint64 { return (1<<f.exponentBits - 1) << f.fractionBits }

func (f floatFormat) decode(bits uint64) float64 {
	fraction := bits & (1<<f.fractionBits - 1)
	exponent := int(bits &^ f.signBit() >> f.fractionBits)
	var value float64
	switch magnitude := bits &^ f.signBit(); {
	case magnitude > f.infinity():
		return math.NaN()
	case magnitude == f.infinity():
		value = math.Inf(1)
	case exponent == 0:
		value = math.Ldexp(float64(fraction), 1-f.bias()-f.fractionBits)
	default:
		value = math.Ldexp(float64(fraction|1<<f.fractionBits), exponent-f.bias()-f.fractionBits)
	}
	if bits&f.signBit() != 0 {
		return -value
	}
	return value
}

func element(data []byte, dtype cftdev.DType, i int) uint64 {
	var padded [8]byte
	copy(padded[:], data[i*dtype.Size():(i+1)*dtype.Size()])
	return binary.LittleEndian.Uint64(padded[:])
}

func setElement(data []byte, dtype cftdev.DType, i int, bits uint64) {
	var padded [8]byte
	binary.LittleEndian.PutUint64(padded[:], bits)
	copy(data[i*dtype.Size():], padded[:dtype.Size()])
}

// randomElements returns integers over their whole range, or floats of either sign between 1/8 and 32.
func randomElements(random *rand.Rand, dtype cftdev.DType, n int) []byte {
	data := make([]byte, n*dtype.Size())
	format, isFloat := floatFormats[dtype]
	for i := range n {
		bits := random.Uint64()
		if isFloat {
			exponent := uint64(format.bias()) - 3 + bits>>52&7
			bits = bits&(format.signBit()|(1<<format.fractionBits-1)) | exponent<<format.fractionBits
		}
		setElement(data, dtype, i, bits)
	}
	return data
}

// reduction checks results against the reference.
type reduction struct {
	dtype cftdev.DType
	op    collectives.Op
	// ring allows a rounding to the element type at every hop.
	ring bool
}

// verify compares got with the reduction of inputs, which all have got's length.
func (r reduction) verify(got []byte, inputs [][]byte) error {
	format, isFloat := floatFormats[r.dtype]
	column := make([]uint64, len(inputs))
	for i := range len(got) / r.dtype.Size() {
		for rank, input := range inputs {
			column[rank] = element(input, r.dtype, i)
		}
		bits := element(got, r.dtype, i)
		if isFloat {
			want, slack := r.floats(format, column)
			if value := format.decode(bits); !closeEnough(value, want, slack) {
				return fmt.Errorf("element %d is %g: want %g within %g, from %#x", i, value, want, slack, column)
			}
		} else if want := r.integers(column); bits != want {
			return fmt.Errorf("element %d is %#x: want %#x, from %#x", i, bits, want, column)
		}
	}
	return nil
}

func closeEnough(got, want, slack float64) bool {
	if slack == 0 || math.IsNaN(want) || math.IsInf(want, 0) {
		return math.Float64bits(got) == math.Float64bits(want) || math.IsNaN(got) && math.IsNaN(want)
	}
	return math.Abs(got-want) <= slack
}

func (r reduction) floats(format floatFormat, column []uint64) (want, slack float64) {
	n := float64(len(column))
	want = format.decode(column[0])
	var lost, magnitudes float64 // the sum is want+lost, to twice float64's precision
	magnitudes = math.Abs(want)
	for _, bits := range column[1:] {
		switch value := format.decode(bits); r.op {
		case collectives.Min:
			want = min(want, value)
		case collectives.Max:
			want = max(want, value)
		default:
			sum := want + value
			part := sum - want
			lost += (want - (sum - part)) + (value - part)
			want, magnitudes = sum, magnitudes+math.Abs(value)
		}
	}
	if r.op == collectives.Min || r.op == collectives.Max || len(column) == 1 || math.IsInf(want, 0) {
		return want, 0
	}
	want += lost
	perAddition := min(format.unitRoundoff(), floatFormats[cftdev.Float32].unitRoundoff())
	if r.ring && r.op == collectives.Sum {
		perAddition = format.unitRoundoff()
	} else if r.ring {
		perAddition += format.unitRoundoff() * format.unitRoundoff()
	}
	slack = n * perAddition * magnitudes
	if r.op == collectives.Avg {
		want, slack = want/n, slack/n
	}
	return want, slack + 1.01*format.unitRoundoff()*math.Abs(want) + format.smallest()
}

func (r reduction) integers(column []uint64) uint64 {
	unused := 64 - 8*r.dtype.Size()
	var few [16]int64
	values := few[:0]
	var sum int64
	for _, bits := range column {
		value := int64(bits)
		if r.dtype != cftdev.Uint8 {
			value = value << unused >> unused
		}
		values, sum = append(values, value), sum+value
	}
	want := sum
	switch {
	case r.op == collectives.Min:
		want = slices.Min(values)
	case r.op == collectives.Max:
		want = slices.Max(values)
	case r.op == collectives.Avg && unused > 0:
		want = sum / int64(len(values))
	case r.op == collectives.Avg:
		var exact, term big.Int
		for _, value := range values {
			exact.Add(&exact, term.SetInt64(value))
		}
		want = exact.Quo(&exact, term.SetInt64(int64(len(values)))).Int64()
	}
	return uint64(want) << unused >> unused
}
