package params

import "slices"

const (
	// Repeats is how often each loop is timed. A row shows the median.
	Repeats = 7
	// LargeBytes is the size from which a call is bound by memory traffic, so that a short loop is enough.
	LargeBytes = 32 << 20
	// NormCopyBytes is the size from which a copy is timed beside the norm kernel.
	NormCopyBytes = 2 << 20
)

// Slowest is the default of [Config.Average].
const Slowest = "max"

// The values of [Config.Between].
const (
	BetweenEmpty   = "empty"
	BetweenData    = "data"
	BetweenOverlap = "overlap"
)

// The values of [Config.Blocking] say what the ranks do once they have waited for a call.
const (
	MeetTimed = iota + 1
	MeetNever
	MeetUntimed
)

// Calls returns the length of a timed loop.
func Calls(c *Config, gpu bool, bytes int) int {
	switch {
	case c.Calls > 0:
		return c.Calls
	case !gpu:
		return 2
	case bytes >= LargeBytes:
		return 10
	default:
		return 100
	}
}

// BreaksWindows reports whether NCCL's window set-ups must sit a row out. NCCL 2.32 picks a symmetric kernel for
// these means, has none, and fails with "invalid device function".
func BreaksWindows(benchmark, dtype, op string) bool {
	narrowFloat := func(t ElementType) bool { return t.Name == dtype && t.DType.IsFloat() && t.DType.Size() < 8 }
	return benchmark == "allreduce" && op == "avg" && slices.ContainsFunc(elementTypes, narrowFloat)
}
