package reference

import (
	"math/bits"
	"math/rand/v2"
)

// Op is a reduction. A collective that does not reduce ignores it.
type Op uint8

// The ops. And, Or and Xor are for integers.
const (
	Sum Op = iota
	Prod
	Max
	Min
	Avg
	ScaledSum
	And
	Or
	Xor
)

func add(a, b int64) int64 { return a + b }

var ops = [...]struct {
	// draw makes one element's value on every rank, such that any order of combining them is exact.
	draw    func(*drawer, []int64)
	combine func(a, b int64) int64
}{
	Sum:       {(*drawer).terms, add},
	Prod:      {(*drawer).factors, func(a, b int64) int64 { return a * b }},
	Max:       {(*drawer).numbers, func(a, b int64) int64 { return max(a, b) }},
	Min:       {(*drawer).numbers, func(a, b int64) int64 { return min(a, b) }},
	Avg:       {(*drawer).terms, add},
	ScaledSum: {(*drawer).terms, add},
	And:       {(*drawer).mostBits, func(a, b int64) int64 { return a & b }},
	Or:        {(*drawer).fewBits, func(a, b int64) int64 { return a | b }},
	Xor:       {(*drawer).anyBits, func(a, b int64) int64 { return a ^ b }},
}

const largestScale = 2

// Scale is what a rank must multiply its input by. In a ScaledSum it differs between neighbours.
func (op Op) Scale(rank int) int64 {
	if op != ScaledSum || rank%2 == 1 {
		return 1
	}
	return largestScale
}

// termCount is how many ranks add something to each element of a sum. An 8-bit float has no room for many.
func (c Call) termCount() int { return int(min(int64(c.Ranks), largest(c.DType)/largestScale)) }

// drawer makes a call's inputs.
type drawer struct {
	Call
	random *rand.Rand
	signed bool
}

// upTo returns a number whose magnitude is from 1 to limit.
func (d *drawer) upTo(limit int64) int64 {
	value := 1 + d.random.Int64N(limit)
	if d.signed && d.random.Uint64()&1 == 1 {
		return -value
	}
	return value
}

func (d *drawer) numbers(values []int64) {
	for rank := range values {
		values[rank] = d.upTo(largest(d.DType))
	}
}

func (d *drawer) terms(values []int64) {
	clear(values)
	count, first := d.termCount(), d.random.IntN(len(values))
	for i := range count {
		rank := (first + i) % len(values)
		values[rank] = d.upTo(largest(d.DType) / int64(count) / d.Op.Scale(rank))
	}
}

// factors are odd for integers, so that a product that wraps loses no bit. Floats share out their precision.
func (d *drawer) factors(values []int64) {
	room, first := largest(d.DType), d.random.IntN(len(values))
	for i := range values {
		value := d.random.Int64()<<1 | 1
		if d.DType.IsFloat() {
			value = d.upTo(min(room, 2<<(Precision(d.DType)/len(values))))
			room /= max(value, -value)
		}
		values[(first+i)%len(values)] = value
	}
}

func (d *drawer) anyBits(values []int64) {
	for rank := range values {
		values[rank] = int64(d.random.Uint64())
	}
}

// fewBits leaves about half of the bits clear on every rank.
func (d *drawer) fewBits(values []int64) {
	for rank := range values {
		values[rank] = -1
		for range bits.Len(uint(len(values))) {
			values[rank] &= int64(d.random.Uint64())
		}
	}
}

func (d *drawer) mostBits(values []int64) {
	d.fewBits(values)
	for rank, value := range values {
		values[rank] = ^value
	}
}
