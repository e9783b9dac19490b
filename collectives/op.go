package collectives

import (
	"errors"

	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/internal/device"
)

// Op is a reduction. The zero Op is invalid.
type Op struct{ code engine.Op }

// The reductions. They are not to be assigned to.
var (
	// Sum adds. Integers wrap, and floats follow IEEE 754 with subnormals kept.
	Sum = Op{engine.Sum}
	// Avg is the mean. It never overflows, even where the sum would. An integer mean is exact,
	// truncated toward zero.
	Avg = Op{engine.Avg}
	// Min is the least value. A NaN on any rank gives NaN, and -0 is less than +0.
	Min = Op{engine.Min}
	// Max is the greatest value. A NaN on any rank gives NaN, and +0 is greater than -0.
	Max = Op{engine.Max}
)

// String returns "sum", "avg", "min" or "max".
func (o Op) String() string { return o.code.String() }

// resolve returns the op as the kernels take it for elements of type t.
func (o Op) resolve(device.DType) (code engine.Op, scale uint64, err error) {
	if o.code == 0 {
		return 0, 0, errors.New("op is the zero Op: want Sum, Avg, Min or Max")
	}
	return o.code, 0, nil
}
