package collectives

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/internal/device"
)

// Alloc returns n elements of symmetric memory, with unspecified contents. Every rank must make the
// same Alloc calls in the same order; one that differs gets [ErrMismatch] and may try again.
//
// The memory comes from a pool and lasts until Free or the device's Close, even if the communicator
// closes first. To any other communicator it is plain memory. Alloc may block while the pool grows,
// but waits neither for kernels nor for ranks in this process.
func (c *Comm) Alloc(ctx context.Context, t cftdev.DType, n int) (cftdev.Buffer, error) {
	err := c.Err()
	switch {
	case err != nil:
	case ctx == nil:
		err = errNoContext
	default:
		err = ctx.Err()
	}
	var buffer device.Buffer
	if err == nil {
		buffer, err = c.group.ledger.claim(c.rank, device.DType(t), n)
	}
	if err != nil {
		return cftdev.Buffer{}, fmt.Errorf("Alloc: %w", err)
	}
	return cftdev.Buffer(buffer), nil
}

// ledger lets one goroutine call Alloc for each rank in turn: the first rank to ask allocates for all.
type ledger struct {
	heap *device.Heap

	mu sync.Mutex
	// unclaimed holds, per rank, the buffers made for it that it has not asked for yet.
	unclaimed [][]grant
	left      []bool
}

type grant struct {
	buffer device.Buffer
	asker  int
}

func newLedger(heap *device.Heap, ranks int) ledger {
	return ledger{heap: heap, unclaimed: make([][]grant, ranks), left: make([]bool, ranks)}
}

func (l *ledger) claim(rank int, t device.DType, n int) (device.Buffer, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.left[rank] {
		return device.Buffer{}, errCommClosed
	}
	if len(l.unclaimed[rank]) == 0 {
		if err := l.allocate(rank, t, n); err != nil {
			return device.Buffer{}, err
		}
	}
	next := l.unclaimed[rank][0]
	if next.buffer.DType() != t || next.buffer.Len() != n {
		detail := fmt.Sprintf("rank %d asked for %d x %v, but rank %d for %d x %v",
			next.asker, next.buffer.Len(), next.buffer.DType(), rank, n, t)
		return device.Buffer{}, &Error{Rank: rank, Ranks: []int{rank}, kind: ErrMismatch, detail: detail}
	}
	l.unclaimed[rank] = l.unclaimed[rank][1:]
	return next.buffer, nil
}

func (l *ledger) allocate(asker int, t device.DType, n int) error {
	buffers, err := l.heap.Alloc(t, n)
	for rank, buffer := range buffers {
		if l.left[rank] {
			err = errors.Join(err, engine.FreeIfOpen(buffer))
		} else {
			l.unclaimed[rank] = append(l.unclaimed[rank], grant{buffer, asker})
		}
	}
	return err
}

// leave frees what was made for a rank that closes without asking for it.
func (l *ledger) leave(rank int) (err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, g := range l.unclaimed[rank] {
		err = errors.Join(err, engine.FreeIfOpen(g.buffer))
	}
	l.unclaimed[rank], l.left[rank] = nil, true
	return err
}
