package reference

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/weft-gpu/weft/internal/device"
)

// normSlack is the relative error allowed for a norm's arithmetic in float32, before its one rounding.
const normSlack = 2e-5

// Norm is an RMSNorm of the rows of a pattern's sum.
type Norm struct {
	Weight []byte

	dtype         device.DType
	epsilon       float64
	sums, weights []float64
}

// DrawNorm returns a norm with new weights. No row may be longer than the pattern's tiles.
func DrawNorm(sum *Pattern, hidden int, epsilon float64, random *rand.Rand) *Norm {
	n := &Norm{dtype: sum.DType, epsilon: epsilon}
	for range hidden {
		sixteenths := 8 + random.Int64N(16)
		n.Weight, n.weights = AppendQuotient(n.Weight, n.dtype, sixteenths, 16), append(n.weights, float64(sixteenths)/16)
	}
	for element := range slices.Chunk(sum.Tile(0, 0), n.dtype.Size()) {
		n.sums = append(n.sums, DecodeFloat(n.dtype, element))
	}
	return n
}

// CountWrongInRow counts the wrong elements of the output's row that starts got.
func (n *Norm) CountWrongInRow(got []byte, row int) (wrong int) {
	first, squares := row*len(n.weights)%len(n.sums), 0.0
	sumAt := func(column int) float64 {
		if at := first + column; at < len(n.sums) {
			return n.sums[at]
		}
		return n.sums[first+column-len(n.sums)]
	}
	for column := range n.weights {
		squares += sumAt(column) * sumAt(column)
	}
	factor := 1 / math.Sqrt(squares/float64(len(n.weights))+n.epsilon)
	tolerance, size := math.Ldexp(1, -Precision(n.dtype))+normSlack, n.dtype.Size()
	for column, weight := range n.weights {
		want := sumAt(column) * factor * weight
		if !(math.Abs(DecodeFloat(n.dtype, got[column*size:])-want) <= tolerance*math.Abs(want)) {
			wrong++
		}
	}
	return wrong
}
