package device

import (
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weft-gpu/weft/internal/device/backend"
)

// idleList holds the callbacks that wait for queued work to end. Each WhenIdle call starts an epoch. Polling records an
// event, a mark, on every busy stream. An epoch is over when every stream has passed a mark made during or after it.
type idleList struct {
	epoch atomic.Uint64
	count atomic.Int64 // of waiters, those being looked at included

	mu      sync.Mutex
	waiters []waiter
	forced  bool

	marking sync.Mutex // guards every queue's progress
}

type waiter struct {
	epoch uint64
	extra func() bool
	run   func()
}

// progress follows one stream through the epochs.
type progress struct {
	marks           []mark // oldest first
	marked, reached uint64
}

type mark struct {
	event backend.Event
	epoch uint64
}

// WhenIdle runs fn once all work queued so far through the device's streams has ended and extra, which may be
// nil, reports true; at once if that is so already. Otherwise fn runs inside a later Alloc, Free, Sync or
// the like, on that caller's goroutine, or in Close whatever extra says. Neither function may block.
func (d *Device) WhenIdle(extra func() bool, fn func()) {
	l := &d.idle
	l.mu.Lock()
	forced := l.forced
	if !forced {
		l.count.Add(1)
		l.waiters = append(l.waiters, waiter{l.epoch.Add(1), extra, fn})
	}
	l.mu.Unlock()
	if forced {
		fn()
	} else if d.enter() == nil {
		defer d.leave()
		d.poll()
	}
}

// poll runs the callbacks whose epochs are over. The caller has entered the device and holds no lock.
func (d *Device) poll() {
	l := &d.idle
	if l.count.Load() == 0 {
		return
	}
	over := d.idleEpoch()
	l.mu.Lock()
	n := 0
	for n < len(l.waiters) && l.waiters[n].epoch <= over {
		n++
	}
	due := slices.Clone(l.waiters[:n])
	l.waiters = slices.Delete(l.waiters, 0, n)
	l.mu.Unlock()

	var held []waiter
	for _, w := range due {
		if w.extra != nil && !w.extra() {
			held = append(held, w)
			continue
		}
		l.count.Add(-1)
		w.run()
	}
	l.mu.Lock()
	l.waiters = slices.Insert(l.waiters, 0, held...)
	l.mu.Unlock()
}

// force runs every waiter, and makes later ones run at once.
func (l *idleList) force() {
	l.mu.Lock()
	waiters := l.waiters
	l.waiters, l.forced = nil, true
	l.mu.Unlock()
	for _, w := range waiters {
		w.run()
	}
}

func (d *Device) trackedQueues() []*queue {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Keys(d.queues))
}

// idleEpoch returns the latest epoch that is over.
func (d *Device) idleEpoch() uint64 {
	d.idle.marking.Lock()
	defer d.idle.marking.Unlock()
	now := d.idle.epoch.Load()
	over := now
	for _, q := range d.trackedQueues() {
		// A call that holds the lock may be blocked on a full queue. Marking later is safe, and never waits.
		if q.progress.marked < now && q.mu.TryLock() {
			q.markEpoch(now)
			q.mu.Unlock()
		}
		p := &q.progress
		for len(p.marks) > 0 && p.marks[0].event.Done() {
			p.reached = p.marks[0].epoch
			d.events.give(p.marks[0].event, false)
			p.marks = p.marks[1:]
		}
		if p.reached == math.MaxUint64 {
			d.mu.Lock()
			delete(d.queues, q)
			d.mu.Unlock()
		}
		over = min(over, p.reached)
	}
	return over
}

// markEpoch marks the stream's work so far, unless that must wait for a later poll.
func (q *queue) markEpoch(epoch uint64) {
	var event backend.Event
	switch {
	case q.closed.Load():
		event, q.tail = q.tail, nil
		epoch = math.MaxUint64 // no work can follow
	case q.foreign:
		event, q.tail = q.tail, nil
	case q.dirty || q.exposed.Load():
		var ok bool
		if event, ok = q.markIfBusy(); !ok {
			return
		}
	}
	p := &q.progress
	q.dirty, p.marked = false, epoch
	switch {
	case event != nil:
		p.marks = append(p.marks, mark{event, epoch})
	case len(p.marks) > 0:
		p.marks[len(p.marks)-1].epoch = epoch
	default:
		p.reached = epoch
	}
}

// markIfBusy returns a nil event for an idle stream, and false for one that cannot be marked now.
func (q *queue) markIfBusy() (_ backend.Event, ok bool) {
	if q.refuseCapture() != nil {
		return nil, false
	}
	// The holder of an exposed stream's handle may begin a capture at any moment, and a query would then
	// invalidate it. Recording is harmless, provided that the event is not queried afterwards.
	if !q.exposed.Load() && q.stream.Idle() {
		return nil, true
	}
	event, err := q.mark()
	if err != nil {
		return nil, false
	}
	if q.refuseCapture() != nil {
		q.device.events.give(event, false)
		return nil, false
	}
	return event, true
}

// Mark returns a test of whether all work queued so far through the device's streams has ended.
func (d *Device) Mark() (passed func() bool) {
	epoch := d.idle.epoch.Add(1)
	return func() bool {
		if d.enter() != nil {
			return true
		}
		defer d.leave()
		return d.idleEpoch() >= epoch
	}
}
