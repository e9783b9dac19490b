package backend

import (
	"fmt"
	"sync"
)

// Budget counts the CTAs promised to kernels that wait for each other, and so must all be resident at once.
type Budget struct {
	mu       sync.Mutex
	reserved int
}

// Reserve takes n of capacity CTAs. Calling release more than once is harmless.
func (b *Budget) Reserve(n, capacity int) (release func(), err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if n < 0 || n > capacity-b.reserved {
		return nil, fmt.Errorf("cannot reserve %d CTAs: the device holds %d at once and %d are already reserved",
			n, capacity, b.reserved)
	}
	b.reserved += n
	return sync.OnceFunc(func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.reserved -= n
	}), nil
}
