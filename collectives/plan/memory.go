package plan

import "slices"

// Planning is quick, and most of its time would go to allocating and collecting.

// arena hands out short slices from long ones, since a plan has tens of thousands.
type arena[T Place | Move | Signal | Step] struct {
	free  []T
	chunk int
}

func (a *arena[T]) take(n int) []T {
	if n == 0 {
		return nil
	}
	if len(a.free) < n {
		a.chunk = min(2*a.chunk+8, 2048)
		a.free = make([]T, max(n, a.chunk))
	}
	taken := a.free[:n:n]
	a.free = a.free[n:]
	return taken
}

func (a *arena[T]) of(values ...T) []T {
	taken := a.take(len(values))
	copy(taken, values)
	return taken
}

// add is append that doubles. Append grows a long list by a quarter, which copies it five times over.
func add[T any](list []T, value T) []T {
	if len(list) == cap(list) {
		list = slices.Grow(list, len(list)+8)
	}
	return append(list, value)
}

// zeroed returns n zeros, in the list's memory if they fit.
func zeroed[T any](list []T, n int) []T { return append(list[:0], make([]T, n)...) }

// emptied returns n empty lists, in the memory of earlier ones.
func emptied[T any](lists [][]T, n int) [][]T {
	lists = slices.Grow(lists[:0], n)[:n]
	for i := range lists {
		lists[i] = lists[i][:0]
	}
	return lists
}
