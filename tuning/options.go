package tuning

import (
	"fmt"
	"slices"
	"time"
)

// MaxBytes is the largest size that can be tuned.
const MaxBytes = 1 << 36

const maxSizes = 256

// DefaultPrune leaves room for the cost model's errors.
const DefaultPrune = 2

// Options bound a search. The zero Options tunes everything.
type Options struct {
	// Cases are tuned in this order. The default is all of [Cases].
	Cases []Case
	// Sizes has up to 256 rising sizes, each from 1 to MaxBytes. The default is collectives.Comm.TuningSizes.
	Sizes []int64
	// Prune leaves out what the cost model predicts to take more than so many times as long as its best.
	// It is at least 1, and 0 means DefaultPrune. Infinity times everything, and varies more of the plans.
	Prune float64
	// Budget, if positive, ends the search early. The table then has only the cases that were finished.
	Budget time.Duration
	// Progress, if set, hears of each size as it is finished.
	Progress func(c Case, done, total int)
	// Record, if set, hears of each trial's median as soon as its size is finished.
	Record func(Sample)
}

// DefaultSizes returns sizes from first to last. They double from 16 KiB to 16 MiB, where most crossovers
// are, and quadruple elsewhere.
func DefaultSizes(first, last int64) (sizes []int64) {
	for size := max(first, 1); size < min(last, MaxBytes); size *= 2 {
		sizes = append(sizes, size)
		if size < 8<<10 || size >= 16<<20 {
			size *= 2
		}
	}
	return append(sizes, last)
}

// Check says which option is not valid.
func (o Options) Check() error {
	for i, c := range o.Cases {
		if err := c.Check(); err != nil {
			return fmt.Errorf("option Cases[%d]: %w", i, err)
		}
		if slices.Contains(o.Cases[:i], c) {
			return fmt.Errorf("option Cases[%d]: %v is listed twice", i, c)
		}
	}
	for i, size := range o.Sizes {
		if size < 1 || size > MaxBytes || i > 0 && size <= o.Sizes[i-1] {
			return fmt.Errorf("option Sizes[%d] is %d: want rising sizes from 1 to %d", i, size, int64(MaxBytes))
		}
	}
	switch {
	case len(o.Sizes) > maxSizes:
		return fmt.Errorf("%d Sizes: want at most %d", len(o.Sizes), maxSizes)
	case o.Prune != 0 && !(o.Prune >= 1):
		return fmt.Errorf("option Prune is %v: want 1 or more", o.Prune)
	case o.Budget < 0:
		return fmt.Errorf("option Budget is %v: want 0 or more", o.Budget)
	}
	return nil
}
