// Package spans hands out disjoint parts of a range of integers.
package spans

import (
	"cmp"
	"slices"
)

type span struct{ start, end int64 }

// Allocator gives out the lowest free span that fits. If every size is a multiple of some unit, so is every
// offset. It is not safe for concurrent use.
type Allocator struct {
	free []span // sorted, and never adjacent
	used int64
}

// New returns an allocator of [0, size).
func New(size int64) *Allocator { return &Allocator{free: []span{{0, size}}} }

// Take returns the offset of a span of the given positive size, if one is free.
func (a *Allocator) Take(size int64) (offset int64, ok bool) {
	for i, candidate := range a.free {
		if candidate.end-candidate.start < size {
			continue
		}
		if a.free[i].start += size; a.free[i].start == candidate.end {
			a.free = slices.Delete(a.free, i, i+1)
		}
		a.used += size
		return candidate.start, true
	}
	return 0, false
}

// Give returns a span that Take gave out.
func (a *Allocator) Give(offset, size int64) {
	a.used -= size
	merged := span{offset, offset + size}
	from, _ := slices.BinarySearchFunc(a.free, offset, func(s span, at int64) int { return cmp.Compare(s.start, at) })
	to := from
	if from > 0 && a.free[from-1].end == merged.start {
		from--
		merged.start = a.free[from].start
	}
	if to < len(a.free) && a.free[to].start == merged.end {
		merged.end = a.free[to].end
		to++
	}
	a.free = slices.Replace(a.free, from, to, merged)
}

// Used returns the total size of the spans that are out.
func (a *Allocator) Used() int64 { return a.used }
