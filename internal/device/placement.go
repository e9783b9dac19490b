package device

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/job/agree"
)

// request is one rank's part of a new allocation of a team.
type request struct {
	bytes   int64
	foreign Ptr  // the caller's memory, for a window
	alone   bool // it gets an arena to itself, however small it is
}

// placement is an allocation that the ranks have not all made yet.
type placement struct {
	*team
	request
	extras     extras
	claim      *claim
	allocation *allocation     // once it is in the address book
	stages     []backend.Stage // that remain after the first
}

// allocate is a collective call. refusal is what is wrong with this rank's arguments, if anything.
func (t *team) allocate(ctx context.Context, topic string, r request, refusal error) (*allocation, error) {
	if ctx == nil {
		return nil, errNoContext
	}
	unusable := t.device.within(func() error {
		if t.device.poll(); t.closed.Load() {
			return errHeapClosed
		}
		return nil
	})
	if unusable != nil {
		refusal = unusable
	}
	own, err := t.begin()
	if err != nil {
		return nil, err
	}
	defer t.end()
	reports, err := agree.Gather(ctx, t.group, topic, own, refusal)
	if err != nil {
		return nil, err
	}
	// Memory is freed only with its last mapping, so no rank allocates more until all ranks have unmapped theirs.
	emptied, err := t.retire(reports)
	if emptied || slices.ContainsFunc(reports, func(r report) bool { return len(r.Dropped) > 0 }) {
		if err := agree.On(ctx, t.group, topic+": unmapping", err); err != nil {
			return nil, err
		}
	}
	p, err := t.place(ctx, topic, r)
	if err != nil {
		return nil, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	a := p.claim.arena
	if t.note(a); a.class == small && (!t.keepsOne || t.inHost()) {
		a.kept, t.keepsOne = true, true
	}
	return p.allocation, nil
}

// place is withExtras between processes. Ranks may fail for different reasons, so they agree on what to give up.
func (t *team) place(ctx context.Context, topic string, r request) (*placement, error) {
	for e := t.extras(); ; {
		p := &placement{team: t, request: r, extras: e}
		err := p.run(ctx, topic)
		if err == nil {
			return p, nil
		}
		if p.undo(); e == (extras{}) || agree.Interrupted(err) {
			return nil, err
		}
		lacked, interrupted := agree.Gather(ctx, t.group, topic+": what was lacking", t.lacked(err), nil)
		if interrupted != nil || !e.giveUp(lacked...) {
			return nil, cmp.Or(interrupted, err)
		}
	}
}

// rehearse shares a trial arena and frees it, since a system may claim to support a kind of handle, endpoints or multicast
// and then refuse them. The team is not in use yet.
func (t *team) rehearse(ctx context.Context, topic string) error {
	p := &placement{team: t, request: request{bytes: t.granularity, alone: true}, extras: t.extras()}
	defer p.undo()
	return p.run(ctx, topic)
}

// run holds no lock, and does not keep the device open, while it waits for the other ranks.
func (p *placement) run(ctx context.Context, topic string) error {
	first := func([]backend.Handles) (own backend.Handles, err error) {
		err = p.device.within(func() (err error) {
			own, err = p.locked(p.start)(nil)
			return err
		})
		return own, err
	}
	// The first stage decides which others are needed.
	return runStages(ctx, p.group, topic, func(yield func(backend.Stage) bool) {
		for more := yield(first); more && len(p.stages) > 0; p.stages = p.stages[1:] {
			more = yield(p.stages[0])
		}
	})
}

// locked wraps a stage so that it cannot run at the same time as Free or Close.
func (p *placement) locked(stage backend.Stage) backend.Stage {
	return func(from []backend.Handles) (backend.Handles, error) {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.closed.Load() {
			return backend.Handles{}, errHeapClosed
		}
		if err := p.device.Check(); err != nil {
			return backend.Handles{}, err
		}
		own, err := stage(from)
		if err != nil {
			err = fmt.Errorf("cannot share %d bytes: %w", p.bytes, err)
		}
		return own, err
	}
}

// start puts the block in the layout and, if it needs a new arena, offers this rank's memory for that.
func (p *placement) start([]backend.Handles) (own backend.Handles, err error) {
	size, c := padded(p.bytes), private
	if p.foreign == 0 && !p.alone {
		c = p.classOf(size)
	}
	for _, a := range p.arenas {
		if c != private && a.class == c && p.stake(a, size) {
			return own, p.enrol(a.segments[0].ptr + Ptr(p.claim.offset))
		}
	}
	bytes := p.arenaBytes(size, c, p.extras)
	if p.foreign != 0 {
		size, bytes = p.bytes, roundUp(p.bytes, p.granularity)
	}
	a, err := p.reserveArena(bytes, c, p.extras)
	if err != nil {
		return own, err
	}
	a.inView, p.arenas = &backend.Range{}, append(p.arenas, a)
	p.stake(a, size)
	memory, ptr, err := p.provide(a)
	if memory != nil {
		// The mappings keep the memory alive, so no handle or descriptor stays open.
		defer func() { err = errors.Join(err, memory.Release()) }()
	}
	if err == nil {
		err = p.enrol(ptr)
	}
	if err != nil {
		return own, err
	}
	stages := p.shared.Share(a.offset, a.bytes, a.multicast, memory, &a.inView.Setup)
	for _, stage := range stages[1:] {
		p.stages = append(p.stages, p.locked(stage))
	}
	if p.shared.Endpoints().Mode.Transport == Fabric {
		p.stages = append(p.stages, func([]backend.Handles) (backend.Handles, error) { return backend.Handles{}, p.settleRank(0, ptr) })
	}
	return stages[0](nil)
}

// stake claims a block of an arena for every rank, if there is room.
func (p *placement) stake(a *arena, bytes int64) bool {
	b := p.carve(a, bytes)
	if b == nil {
		return false
	}
	p.claim, b.holders = &claim{b, make([]bool, len(p.left))}, 0
	for rank, left := range p.left {
		if !left {
			p.claim.held[rank] = true
			b.holders++
		}
	}
	p.claims[b.number] = p.claim
	a.claimed++
	return true
}

// provide returns this rank's memory for a new arena, which the caller releases even after an error.
func (p *placement) provide(a *arena) (backend.Bindable, Ptr, error) {
	if p.foreign != 0 {
		memory, err := p.device.backend.Borrow(p.foreign, p.bytes, a.bytes)
		return memory, p.foreign, err
	}
	memory, err := p.shared.NewMemory(a.bytes)
	if err != nil {
		return nil, 0, err
	}
	own, err := memory.Map()
	if err != nil {
		return memory, 0, err
	}
	a.segments = []*segment{p.device.addresses.addSegment(own, a.bytes)}
	return memory, own.Ptr(), nil
}

// enrol puts the allocation in the address book.
func (p *placement) enrol(ptr Ptr) error {
	a := &allocation{pool: p.pool, block: p.claim.block, rank: p.rank, ptr: ptr, bytes: p.bytes, borrowed: p.foreign != 0}
	if !a.borrowed {
		p.device.addresses.add(a)
	} else if !p.device.addresses.addIfVacant(a) {
		return errAlreadyWindow
	}
	p.allocation = a
	return nil
}

// undo leaves the layout as it was before run.
func (p *placement) undo() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.allocation != nil {
		p.allocation.freed.Store(true)
		p.device.addresses.remove(p.allocation)
	}
	if p.claim != nil {
		p.remove(p.claim)
		p.count--
	}
}
