package bench

import "slices"

const (
	// repeats is how often each loop is timed. A row shows the median.
	repeats = 7
	// largeBytes is the size from which a call is bound by memory traffic, so that a short loop is enough.
	largeBytes = 32 << 20
	// normCopyBytes is the size from which a copy is timed beside the norm kernel.
	normCopyBytes = 2 << 20
)

// slowest is the default of [Config.Average].
const slowest = "max"

// The values of [Config.Blocking] say what the ranks do once they have waited for a call.
const (
	meetTimed = iota + 1
	meetNever
	meetUntimed
)

// calls returns the length of a timed loop.
func calls(c *Config, gpu bool, bytes int) int {
	switch {
	case c.Calls > 0:
		return c.Calls
	case !gpu:
		return 2
	case bytes >= largeBytes:
		return 10
	default:
		return 100
	}
}

// breaksWindows reports whether NCCL's window set-ups must sit a row out. NCCL 2.32 picks a symmetric kernel for
// these means, has none, and fails with "invalid device function".
func breaksWindows(benchmark, dtype, op string) bool {
	narrowFloat := func(t elementType) bool { return t.name == dtype && t.dtype.IsFloat() && t.dtype.Size() < 8 }
	return benchmark == "allreduce" && op == "avg" && slices.ContainsFunc(elementTypes, narrowFloat)
}
