package reference

import (
	"encoding/binary"
	"math"

	"github.com/weft-gpu/weft/internal/device"
)

var precisions = [...]int{
	device.Int8: 7, device.Uint8: 8, device.Int32: 31, device.Uint32: 32, device.Int64: 62, device.Uint64: 62,
	device.Float16: 11, device.BFloat16: 8, device.Float32: 24, device.Float64: 53, device.Float8E4M3: 4, device.Float8E5M2: 3,
}

// Precision returns an n such that every whole number below 2^n is exact in t. For a float it is the largest.
func Precision(t device.DType) int { return precisions[t] }

// largest is the greatest magnitude that an input or a partial result may have.
func largest(t device.DType) int64 { return 1<<Precision(t) - 2 }

// floatLayout returns where a float's fields start, and its exponent's bias.
func floatLayout(t device.DType) (signAt, exponentAt, bias int) {
	signAt, exponentAt = 8*t.Size()-1, Precision(t)-1
	return signAt, exponentAt, 1<<(signAt-exponentAt-1) - 1
}

// AppendQuotient appends n/d as one element. An integer is truncated toward zero and wraps.
// A float is rounded to nearest even, and must be zero or in its type's normal range.
func AppendQuotient(tile []byte, t device.DType, n, d int64) []byte {
	bits := uint64(n / d)
	if t.IsFloat() && n != 0 {
		signAt, exponentAt, bias := floatLayout(t)
		bits = math.Float64bits(float64(n) / float64(d))
		sign, magnitude := bits>>63, bits&^(1<<63)
		if dropped := 52 - exponentAt; dropped > 0 {
			magnitude = (magnitude + 1<<(dropped-1) - 1 + magnitude>>dropped&1) >> dropped
		}
		bits = sign<<signAt | (magnitude - uint64(1023-bias)<<exponentAt)
	}
	var word [8]byte
	binary.LittleEndian.PutUint64(word[:], bits)
	return append(tile, word[:t.Size()]...)
}

// DecodeFloat is exact for zeros and normal numbers. It gives subnormals as tiny values,
// and infinities and NaNs as huge ones.
func DecodeFloat(t device.DType, element []byte) float64 {
	var word [8]byte
	copy(word[:], element[:t.Size()])
	signAt, exponentAt, bias := floatLayout(t)
	bits := binary.LittleEndian.Uint64(word[:])
	magnitude := bits &^ (1 << signAt)
	if magnitude != 0 {
		magnitude = (magnitude + uint64(1023-bias)<<exponentAt) << (52 - exponentAt)
	}
	return math.Float64frombits(bits>>signAt<<63 | magnitude)
}
