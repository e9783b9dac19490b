package engine

/*
#include "src/frame/args.h"
*/
import "C"

import (
	"math"

	"github.com/weft-gpu/weft/internal/device"
)

// offload is how red and pullRed do a reduction. The zero offload says that they cannot.
type offload struct {
	red, pull bool
	code      C.uint
	// An accumulator holds its value xor identity, which takes the reduction atZero.
	identity uint64
	atZero   C.uint
}

// offload leaves out the float minimum and maximum, since CFT does not say what they make of a NaN.
func (d *Descriptor) offload() offload {
	integer := func(code, atZero C.uint, identity uint64) offload { return offload{true, true, code, identity, atZero} }
	const signs32, sign64, ones = 1<<63 | 1<<31, 1 << 63, math.MaxUint64
	// The code for a signed minimum or maximum follows the unsigned one.
	var sum, minimum, maximum C.uint = C.WEFT_SUM_U32, C.WEFT_MIN_U32, C.WEFT_MAX_U32
	var signed C.uint
	var lowest uint64
	switch t := d.DType; {
	case t.IsFloat():
		return d.offloadFloats()
	case d.Op == And:
		return integer(C.WEFT_AND_BITS, C.WEFT_OR_BITS, ones)
	case d.Op == Or:
		return integer(C.WEFT_OR_BITS, C.WEFT_OR_BITS, 0)
	case d.Op == Xor:
		return integer(C.WEFT_XOR_BITS, C.WEFT_XOR_BITS, 0)
	case t.Size() < 4:
		return offload{}
	case t == device.Int32:
		signed, lowest = 1, signs32
	case t == device.Int64:
		signed, lowest = 1, sign64
	}
	if d.DType.Size() == 8 {
		sum, minimum, maximum = C.WEFT_SUM_U64, C.WEFT_MIN_U64, C.WEFT_MAX_U64
	}
	switch d.Op {
	case Sum:
		return integer(sum, sum, 0)
	case Min:
		return integer(minimum+signed, maximum, ^lowest)
	case Max:
		return integer(maximum+signed, maximum, lowest)
	default:
		return offload{}
	}
}

func (d *Descriptor) offloadFloats() offload {
	switch {
	case d.Op != Sum || d.Deterministic:
		return offload{}
	case d.DType == device.Float16:
		return offload{red: true, pull: true, code: C.WEFT_SUM_F16}
	case d.DType == device.BFloat16:
		return offload{red: true, pull: true, code: C.WEFT_SUM_BF16}
	case d.DType == device.Float32:
		return offload{red: true, pull: true, code: C.WEFT_SUM_F32}
	case d.DType == device.Float64:
		return offload{red: true, code: C.WEFT_SUM_F64}
	default:
		return offload{}
	}
}
