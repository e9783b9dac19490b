package exercise

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
)

// ErrWrong matches the error of a kernel that completed, but whose output differs from the reference.
var ErrWrong = errors.New("wrong result")

// Compare returns an error that matches ErrWrong unless got equals want. They must have the same length.
func Compare(rank int, got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	first, wrong := 0, 0
	for i := range slices.Backward(want) {
		if got[i] != want[i] {
			first, wrong = i, wrong+1
		}
	}
	return fmt.Errorf("%w on rank %d: %d of %d bytes differ, and byte %d is 0x%02x, not 0x%02x",
		ErrWrong, rank, wrong, len(want), first, got[first], want[first])
}

// mapWords returns a new slice in which each little-endian word of the given size is change(index, word).
func mapWords(data []byte, size int, change func(i int, word uint64) uint64) []byte {
	changed := slices.Clone(data)
	var padded [8]byte
	for i := range len(data) / size {
		binary.LittleEndian.PutUint64(padded[:], change(i, wordAt(data, size, i)))
		copy(changed[i*size:], padded[:size])
	}
	return changed
}

func wordAt(data []byte, size, i int) uint64 {
	var padded [8]byte
	copy(padded[:], data[i*size:][:size])
	return binary.LittleEndian.Uint64(padded[:])
}

// op is the device header's Op.
type op uint32

const (
	opSum op = iota
	opMin
	opMax
	opAnd
	opOr
	opXor
)

func (o op) String() string { return [...]string{"sum", "min", "max", "and", "or", "xor"}[o] }

// floatFormat is a binary float, of which only small finite values are used. It is zero for an integer.
type floatFormat struct{ exponentBits, fractionBits int }

func (f floatFormat) signBit() uint64 { return 1 << (f.exponentBits + f.fractionBits) }

func (f floatFormat) decode(bits uint64) float64 {
	significand, exponent := bits&(1<<f.fractionBits-1), int(bits&^f.signBit()>>f.fractionBits)
	if exponent > 0 {
		significand |= 1 << f.fractionBits
	}
	bias := 1<<(f.exponentBits-1) - 1
	value := math.Ldexp(float64(significand), max(exponent, 1)-bias-f.fractionBits)
	if bits&f.signBit() != 0 {
		return -value
	}
	return value
}

// encode returns the bits of a value that the format holds exactly.
func (f floatFormat) encode(value float64) uint64 {
	var bits uint64
	for bit := f.signBit() / 2; bit != 0; bit /= 2 {
		if f.decode(bits|bit) <= math.Abs(value) {
			bits |= bit
		}
	}
	if value < 0 {
		bits |= f.signBit()
	}
	return bits
}

// reducible is an element type of red and pullRed.
type reducible struct {
	name      string
	size      int
	signed    bool
	format    floatFormat
	lastOp    op
	red, pull bool
}

var reducibles = []reducible{
	{"u32", 4, false, floatFormat{}, opXor, true, true},
	{"i32", 4, true, floatFormat{}, opXor, true, true},
	{"u64", 8, false, floatFormat{}, opXor, true, true},
	{"i64", 8, true, floatFormat{}, opXor, true, true},
	{"f16", 2, true, floatFormat{5, 10}, opMax, true, true},
	{"bf16", 2, true, floatFormat{8, 7}, opMax, true, true},
	{"f32", 4, true, floatFormat{8, 23}, opSum, true, true},
	{"f64", 8, true, floatFormat{11, 52}, opSum, true, false},
	{"e4m3", 1, true, floatFormat{4, 3}, opMax, false, true},
	{"e5m2", 1, true, floatFormat{5, 2}, opMax, false, true},
}

func (e reducible) isFloat() bool { return e.format != floatFormat{} }

// draw returns element i of a rank: any integer, or a float that is 1 or 2 steps either side of zero. The step
// is subnormal for every other element if asked. Where the sum of all ranks would not be exact in every
// order, some ranks give zero, and which ones changes with i.
func (e reducible) draw(random *rand.Rand, i, rank, ranks int, subnormals bool) uint64 {
	if !e.isFloat() {
		return random.Uint64()
	}
	if exactTerms := 1 << e.format.fractionBits; (i+rank)%ranks >= exactTerms {
		return 0
	}
	step := 1.0
	if subnormals && i%2 == 0 {
		step = e.format.decode(1)
	}
	return e.format.encode(step * [...]float64{-2, -1, 1, 2}[random.IntN(4)])
}

func (e reducible) less(a, b uint64) bool {
	switch unused := 64 - 8*e.size; {
	case e.isFloat():
		return e.format.decode(a) < e.format.decode(b)
	case e.signed:
		return int64(a<<unused) < int64(b<<unused)
	default:
		return a < b
	}
}

func (e reducible) combine(o op, a, b uint64) uint64 {
	switch {
	case o == opMin || o == opMax:
		if e.less(a, b) == (o == opMin) {
			return a
		}
		return b
	case e.isFloat():
		return e.format.encode(e.format.decode(a) + e.format.decode(b))
	default:
		return [...]uint64{opSum: a + b, opAnd: a & b, opOr: a | b, opXor: a ^ b}[o]
	}
}

// reduce combines terms element by element.
func (e reducible) reduce(o op, terms ...[]byte) []byte {
	return mapWords(terms[0], e.size, func(i int, word uint64) uint64 {
		for _, term := range terms[1:] {
			word = e.combine(o, word, wordAt(term, e.size, i))
		}
		return word
	})
}
