package device

import (
	"errors"
	"fmt"
	"sync"
)

var errAlreadyWindow = errors.New("buffer overlaps memory that is a window already")

// WindowRange is a range of a heap's endpoints that each rank fills with memory of its own. It counts as one
// allocation, and stays bound until every rank has freed its part or been skipped, since until then a
// kernel may use any part. It is safe for concurrent use.
type WindowRange struct {
	pool  *pool
	block *block

	mu   sync.Mutex
	done []bool // by rank: attached or skipped
}

// ReserveWindow makes a window of the given size on every rank. Each rank must then Attach or Skip.
func (h *Heap) ReserveWindow(bytes int64) (*WindowRange, error) {
	p := h.pool
	if p.team != nil {
		return nil, errShared
	}
	if err := h.checkWindowSize(bytes); err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed.Load() {
		return nil, errHeapClosed
	}
	a, err := p.withExtras(func(e extras) (*arena, error) { return p.openArena(roundUp(bytes, p.granularity), private, e) })
	if err != nil {
		return nil, fmt.Errorf("cannot reserve a window of %d bytes: %w", bytes, err)
	}
	return &WindowRange{pool: p, block: p.carve(a, bytes), done: make([]bool, len(p.ranks))}, nil
}

func (h *Heap) checkWindowSize(bytes int64) error {
	if h.endpoints.Mode.Host {
		return ErrNoWindows
	}
	if limit := int64(1) << h.endpoints.Shift; bytes < 1 || bytes > limit {
		return fmt.Errorf("a window has 1 to %d bytes, not %d", limit, bytes)
	}
	return nil
}

// Attach makes foreign, which has the window's size, a rank's part of it, and returns it as symmetric
// memory. Freeing that leaves the memory to its owner. After an error the rank may try again.
//
// On a GPU, foreign starts one cuMemCreate allocation, which is as large as the window rounded up to the
// heap's granularity. On cpu it is any memory that is not Go's, at a multiple of 16 bytes.
func (w *WindowRange) Attach(rank int, foreign Buffer) (Buffer, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := w.check(rank, foreign); err != nil {
		return Buffer{}, err
	}
	d := foreign.device
	if err := d.enter(); err != nil {
		return Buffer{}, err
	}
	defer d.leave()
	a := &allocation{pool: w.pool, block: w.block, rank: rank, ptr: foreign.ptr, bytes: w.block.bytes, borrowed: true}
	if !d.addresses.addIfVacant(a) {
		return Buffer{}, errAlreadyWindow
	}
	if err := w.bind(a); err != nil {
		d.addresses.remove(a)
		a.freed.Store(true)
		return Buffer{}, err
	}
	w.done[rank], foreign.allocation = true, a
	return foreign, nil
}

func (w *WindowRange) check(rank int, foreign Buffer) error {
	if rank < 0 || rank >= len(w.done) {
		return fmt.Errorf("rank is %d: want 0 to %d", rank, len(w.done)-1)
	}
	if err := foreign.Check(w.pool.ranks[rank]); err != nil {
		return err
	}
	if w.done[rank] {
		return fmt.Errorf("rank %d has attached to this window or skipped it already", rank)
	}
	if err := checkForeign(foreign); err != nil {
		return err
	}
	if foreign.Bytes() != w.block.bytes {
		return fmt.Errorf("buffer has %d bytes and the window %d", foreign.Bytes(), w.block.bytes)
	}
	return nil
}

// checkForeign refuses a buffer that is not the caller's own memory.
func checkForeign(b Buffer) error {
	switch a := b.allocation; {
	case a == nil:
		return nil
	case a.borrowed:
		return errAlreadyWindow
	}
	return errors.New("buffer is Weft's own memory: a window takes the caller's, and a communicator's Alloc gives symmetric memory")
}

func (w *WindowRange) bind(a *allocation) error {
	p, arena := w.pool, w.block.arena
	memory, err := p.ranks[a.rank].backend.Borrow(a.ptr, a.bytes, arena.bytes)
	if err != nil {
		return err
	}
	p.mu.Lock()
	if err = errHeapClosed; !p.closed.Load() {
		err = arena.inView.Bind(a.rank, memory)
	}
	p.mu.Unlock()
	bound := err == nil
	if err = errors.Join(err, memory.Release()); err == nil {
		err = p.settleRank(a.rank, a.ptr)
	}
	if err != nil && bound {
		p.mu.Lock()
		defer p.mu.Unlock()
		if !p.closed.Load() {
			err = errors.Join(err, arena.inView.Unbind(a.rank))
		}
	}
	return err
}

// Skip says that a rank will never attach. It does nothing if the rank has attached or been skipped.
func (w *WindowRange) Skip(rank int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if rank < 0 || rank >= len(w.done) || w.done[rank] {
		return
	}
	w.done[rank] = true
	w.pool.mu.Lock()
	defer w.pool.mu.Unlock()
	w.pool.letGo(w.block, rank)
}
