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
	Int8
	Uint32
	Uint64
	Float8E4M3
	Float8E5M2
)

// DTypeSet is a set of DTypes.
type DTypeSet uint16

// With returns the set with t in it.
func (s DTypeSet) With(t DType) DTypeSet { return s | 1<<t }

// Has reports whether t is in the set.
func (s DTypeSet) Has(t DType) bool { return s&(1<<t) != 0 }

// Size returns the bytes in one element, or 0 for an invalid DType.
func (t DType) Size() int {
	switch t {
	case Uint8, Int8, Float8E4M3, Float8E5M2:
		return 1
	case Float16, BFloat16:
		return 2
	case Float32, Int32, Uint32:
		return 4
	case Float64, Int64, Uint64:
		return 8
	}
	return 0
}

// IsFloat reports whether t is a floating-point type.
func (t DType) IsFloat() bool {
	return t >= Float32 && t <= Float64 || t == Float8E4M3 || t == Float8E5M2
}

// IsSigned reports whether t holds negative values.
func (t DType) IsSigned() bool { return t.IsFloat() || t == Int8 || t == Int32 || t == Int64 }

func (t DType) String() string {
	if t.Size() == 0 {
		return fmt.Sprintf("DType(%d)", uint8(t))
	}
	return [...]string{
		Float32: "float32", Float16: "float16", BFloat16: "bfloat16", Float64: "float64",
		Int32: "int32", Int64: "int64", Uint8: "uint8", Int8: "int8", Uint32: "uint32", Uint64: "uint64",
		Float8E4M3: "float8e4m3", Float8E5M2: "float8e5m2",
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
