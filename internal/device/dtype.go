package device

import (
	"fmt"
	"math"
)

// DType is the type of a buffer's elements. The zero DType is invalid.
type DType uint8

// The element types.
const (
	Float32 DType = iota + 1
	Float16
	BFloat16
	Float64
	Int32
	Int64
	Uint8
)

// Size returns the bytes in one element, or 0 for an invalid DType.
func (t DType) Size() int {
	switch t {
	case Uint8:
		return 1
	case Float16, BFloat16:
		return 2
	case Float32, Int32:
		return 4
	case Float64, Int64:
		return 8
	}
	return 0
}

func (t DType) String() string {
	if t.Size() == 0 {
		return fmt.Sprintf("DType(%d)", uint8(t))
	}
	return [...]string{
		Float32: "float32", Float16: "float16", BFloat16: "bfloat16", Float64: "float64",
		Int32: "int32", Int64: "int64", Uint8: "uint8",
	}[t]
}

// byteSize returns the size of n elements of type t.
func byteSize(t DType, n int) (int64, error) {
	switch size := int64(t.Size()); {
	case size == 0:
		return 0, fmt.Errorf("dtype %v is not valid", t)
	case n < 0:
		return 0, fmt.Errorf("length %d is negative", n)
	case int64(n) > math.MaxInt64/size:
		return 0, fmt.Errorf("length %d of %v overflows a byte size", n, t)
	default:
		return int64(n) * size, nil
	}
}
