package engine

/*
#include "src/frame/types.h"
*/
import "C"

import (
	"fmt"

	"github.com/weft-gpu/weft/internal/device"
)

// Op is a reduction. AllGather has the zero Op.
type Op uint8

// The reductions.
const (
	Sum       Op = C.WEFT_SUM + 1
	Avg       Op = C.WEFT_AVG + 1
	Min       Op = C.WEFT_MIN + 1
	Max       Op = C.WEFT_MAX + 1
	Prod      Op = C.WEFT_PROD + 1
	ScaledSum Op = C.WEFT_SCALED_SUM + 1
	And       Op = C.WEFT_AND + 1
	Or        Op = C.WEFT_OR + 1
	Xor       Op = C.WEFT_XOR + 1
)

// IsBitwise reports whether o serves only integers.
func (o Op) IsBitwise() bool { return o == And || o == Or || o == Xor }

func (o Op) String() string {
	if o < Sum || o > Xor {
		return fmt.Sprintf("Op(%d)", uint8(o))
	}
	return [...]string{
		Sum: "sum", Avg: "avg", Min: "min", Max: "max", Prod: "prod", ScaledSum: "scaled sum", And: "and", Or: "or", Xor: "xor",
	}[o]
}

var kernelTypes = [...]C.ushort{
	device.Float16: C.WEFT_FLOAT16, device.BFloat16: C.WEFT_BFLOAT16, device.Float32: C.WEFT_FLOAT32, device.Float64: C.WEFT_FLOAT64,
	device.Float8E4M3: C.WEFT_FLOAT8_E4M3, device.Float8E5M2: C.WEFT_FLOAT8_E5M2,
	device.Int8: C.WEFT_INT8, device.Int32: C.WEFT_INT32, device.Int64: C.WEFT_INT64,
	device.Uint8: C.WEFT_UINT8, device.Uint32: C.WEFT_UINT32, device.Uint64: C.WEFT_UINT64,
}

func kernelType(t device.DType) C.ushort { return kernelTypes[t] }
