package collectives

import "github.com/weft-gpu/weft/collectives/internal/engine"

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
