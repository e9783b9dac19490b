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

// opsFor returns the ops that fit a dtype, but for ScaledSum.
func opsFor(dtype cftdev.DType) []collectives.Op {
	if dtype.IsFloat() {
		return ops
	}
	return slices.Concat(ops, bitwiseOps)
}

var bitwiseOps = []collectives.Op{collectives.And, collectives.Or, collectives.Xor}

// floatFormat is an IEEE 754 binary format, or e4m3, which has numbers where those have infinities.
type floatFormat struct{ exponentBits, fractionBits int }

var floatFormats = map[cftdev.DType]floatFormat{
	cftdev.Float8E4M3: {4, 3}, cftdev.Float8E5M2: {5, 2},
	cftdev.Float16: {5, 10}, cftdev.BFloat16: {8, 7}, cftdev.Float32: {8, 23}, cftdev.Float64: {11, 52},
}

func (f floatFormat) hasInfinity() bool { return f != floatFormat{4, 3} }

func (f floatFormat) saturates() bool { return f.exponentBits+f.fractionBits < 8 }

// computedIn returns the format that arithmetic on f is done in.
func (f floatFormat) computedIn() floatFormat {
	if single := floatFormats[cftdev.Float32]; f.fractionBits < single.fractionBits {
		return single
	}
	return f
}

func (f floatFormat) bias() int { return 1<<(f.exponentBits-1) - 1 }

// unitRoundoff bounds the relative error of one rounding.
func (f floatFormat) unitRoundoff() float64 { return math.Ldexp(1, -f.fractionBits-1) }

func (f floatFormat) smallest() float64 { return f.decode(1) }

func (f floatFormat) signBit() uint64 { return 1 << (f.exponentBits + f.fractionBits) }

func (f floatFormat) infinity() uint64 { return (1<<f.exponentBits - 1) << f.fractionBits }

// nan returns the bits of every NaN that a reduction makes.
func (f floatFormat) nan() uint64 { return f.signBit() - 1 }

// largest returns the bits of the largest finite value.
func (f floatFormat) largest() uint64 {
	if f.hasInfinity() {
		return f.infinity() - 1
	}
	return f.nan() - 1
}

// round returns the bits of the nearest value, or of the even one of two.
func (f floatFormat) round(value float64) uint64 {
	sign := math.Float64bits(value) >> 63 * f.signBit()
	switch {
	case math.IsNaN(value):
		return f.nan()
	case math.IsInf(value, 0) && f.hasInfinity():
		return sign | f.infinity()
	case math.IsInf(value, 0):
		return sign | f.largest()
	}
	exponent := max(math.Ilogb(value), 1-f.bias())
	steps := math.RoundToEven(math.Ldexp(math.Abs(value), f.fractionBits-exponent))
	bits := uint64(exponent+f.bias()-1)<<f.fractionBits + uint64(steps)
	if f.saturates() {
		return sign | min(bits, f.largest())
	}
	return sign | min(bits, f.infinity())
}

func (f floatFormat) decode(bits uint64) float64 {
	fraction := bits & (1<<f.fractionBits - 1)
	exponent := int(bits &^ f.signBit() >> f.fractionBits)
	var value float64
	switch magnitude := bits &^ f.signBit(); {
	case magnitude == f.infinity() && f.hasInfinity():
		value = math.Inf(1)
	case magnitude > f.largest():
		return math.NaN()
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

// randomElements returns data that tells something of every op.
//
// A third of the integers are uniform. A third have mostly set bits, which keeps an and or a product of
// 16 ranks from zero, and a third mostly clear ones, for an or. Floats have either sign. A third lie
// between 1/8 and 32, and the rest between 1/2 and 2, so that their products stay in every format's range.
func randomElements(random *rand.Rand, dtype cftdev.DType, n int) []byte {
	data := make([]byte, n*dtype.Size())
	format, isFloat := floatFormats[dtype]
	for i := range n {
		bits := random.Uint64()
		switch {
		case isFloat:
			exponent := uint64(format.bias()) - 1 + bits>>52&1
			if i%3 == 1 {
				exponent = uint64(format.bias()) - 3 + bits>>52&7
			}
			bits = bits&(format.signBit()|(1<<format.fractionBits-1)) | exponent<<format.fractionBits
		case i%3 == 1:
			bits |= random.Uint64()
			bits |= random.Uint64()
		case i%3 == 2:
			bits &= random.Uint64()
			bits &= random.Uint64()
		}
		setElement(data, dtype, i, bits)
	}
	return data
}

// prescaled returns what a rank adds to a ScaledSum(factor) of input.
func prescaled(dtype cftdev.DType, factor float64, input []byte) []byte {
	products := make([]byte, len(input))
	format, isFloat := floatFormats[dtype]
	computed := format.computedIn()
	for i := range len(input) / dtype.Size() {
		bits := element(input, dtype, i)
		switch {
		case isFloat:
			product := format.decode(bits) * computed.decode(computed.round(factor))
			if rounded := computed.decode(computed.round(product)); !math.IsInf(rounded, 0) {
				product = rounded
			}
			bits = format.round(product)
		case factor < 0:
			bits *= -uint64(-factor)
		default:
			bits *= uint64(factor)
		}
		setElement(products, dtype, i, bits)
	}
	return products
}

// reduction checks results against the reference. A ScaledSum's inputs must be prescaled.
type reduction struct {
	dtype cftdev.DType
	op    collectives.Op
	// ring allows a rounding to the element type at every hop: one less than there are ranks, in any order.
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
			if err := r.verifyFloat(format, bits, column); err != nil {
				return fmt.Errorf("element %d %w, from %#x", i, err, column)
			}
		} else if want := r.integers(column); bits != want {
			return fmt.Errorf("element %d is %#x: want %#x, from %#x", i, bits, want, column)
		}
	}
	return nil
}

func (r reduction) verifyFloat(format floatFormat, bits uint64, column []uint64) error {
	value := format.decode(bits)
	if math.IsNaN(value) && bits != format.nan() && len(column) > 1 {
		return fmt.Errorf("is the NaN %#x, and only %#x may be", bits, format.nan())
	}
	want, slack := r.floats(format, column)
	if math.IsInf(slack, 0) {
		return nil
	}
	if !math.IsInf(want, 0) && math.Abs(want)+slack > format.decode(format.largest()) {
		// Beyond the range, the result is whatever an end of the interval rounds to.
		if bits == format.round(want+math.Copysign(slack, want)) {
			return nil
		}
	}
	if !closeEnough(value, want, slack) {
		return fmt.Errorf("is %g: want %g within %g", value, want, slack)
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
	var few [16]float64
	values := few[:0]
	for _, bits := range column {
		values = append(values, format.decode(bits))
	}
	switch {
	case r.op == collectives.Min || len(values) == 1:
		return slices.Min(values), 0
	case r.op == collectives.Max:
		return slices.Max(values), 0
	case r.op == collectives.Prod:
		return r.product(format, values)
	default:
		return r.sum(format, values)
	}
}

// sum also serves a mean.
func (r reduction) sum(format floatFormat, values []float64) (want, slack float64) {
	n := float64(len(values))
	want = values[0]
	var lost float64 // the sum is want+lost, to twice float64's precision
	magnitudes := math.Abs(want)
	for _, value := range values[1:] {
		sum := want + value
		part := sum - want
		lost += (want - (sum - part)) + (value - part)
		want, magnitudes = sum, magnitudes+math.Abs(value)
	}
	if math.IsInf(want, 0) {
		return want, 0
	}
	want += lost
	perAddition := format.computedIn().unitRoundoff()
	switch {
	case !r.ring:
	case r.op == collectives.Avg && !format.saturates(): // The remainder makes up for a hop's rounding.
		perAddition += format.unitRoundoff() * format.unitRoundoff()
	default:
		perAddition = format.unitRoundoff()
	}
	slack = n * perAddition * magnitudes
	if r.op == collectives.Avg {
		want, slack = want/n, slack/n
	}
	return want, slack + 1.01*format.unitRoundoff()*math.Abs(want) + format.smallest()
}

// product's slack is infinite if some order of the factors could overflow before the last.
func (r reduction) product(format floatFormat, values []float64) (want, slack float64) {
	partial := format.computedIn()
	if r.ring {
		partial = format
	}
	hops := float64(len(values) - 1)
	// Each rounding is a factor between 1/growth and growth, this function's own among them.
	growth := math.Pow(1+partial.unitRoundoff()+0x1p-51, hops)
	if !r.ring {
		growth *= 1 + format.unitRoundoff()
	}
	want, peak := 1.0, growth
	for _, value := range values {
		want, peak = want*value, peak*max(1, math.Abs(value))
	}
	switch {
	case math.IsNaN(want) || math.IsInf(want, 0):
		return want, 0
	case hops > 1 && peak > partial.decode(partial.largest()):
		return want, math.Inf(1)
	}
	// A partial product that is subnormal is off by up to half a step, and later factors multiply that.
	underflow := (hops-1)*peak*partial.smallest()/2 + format.smallest()
	return want * (growth + 1/growth) / 2, math.Abs(want)*(growth-1/growth)/2 + underflow
}

func (r reduction) integers(column []uint64) uint64 {
	unused := 64 - 8*r.dtype.Size()
	signed := r.dtype == cftdev.Int8 || r.dtype == cftdev.Int32 || r.dtype == cftdev.Int64
	extend := func(bits uint64) int64 { return int64(bits) << unused >> unused }
	if r.op == collectives.Avg {
		var sum, term big.Int
		for _, bits := range column {
			if term.SetUint64(bits); signed {
				term.SetInt64(extend(bits))
			}
			sum.Add(&sum, &term)
		}
		sum.Quo(&sum, term.SetInt64(int64(len(column))))
		if signed {
			return uint64(sum.Int64()) << unused >> unused
		}
		return sum.Uint64()
	}
	want := column[0]
	for _, bits := range column[1:] {
		switch r.op {
		case collectives.Min, collectives.Max:
			less := bits < want
			if signed {
				less = extend(bits) < extend(want)
			}
			if less == (r.op == collectives.Min) {
				want = bits
			}
		case collectives.Prod:
			want *= bits
		case collectives.And:
			want &= bits
		case collectives.Or:
			want |= bits
		case collectives.Xor:
			want ^= bits
		default:
			want += bits
		}
	}
	return want << unused >> unused
}
