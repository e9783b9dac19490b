package device

import (
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/weft-gpu/weft/internal/device/backend"
)

// Order keeps one rank's eager launches, and the replays by Graph.Launch that hold its launches, in issue order across
// streams, admits them to the GPU, and tracks what they follow. The caller serialises Launch and Close; Idle may be
// called at any time.
//
// Its current hold's event follows its latest launch. Recording one takes a microsecond, so a stream that nothing
// else can reach defers the record until other work is queued there, or the event is needed.
type Order struct {
	device   *Device
	recorded atomic.Pointer[hold]  // whose event was recorded last
	last     atomic.Pointer[queue] // where the latest launch or replay went
	closed   atomic.Bool
	// turn is held while a launch or a replay is queued. A graph takes its Orders' by their serial numbers.
	turn   sync.Mutex
	serial uint64

	admission
	tracking
	exposure
	failureHolds
}

var orders atomic.Uint64

// NewOrder returns an Order with no launches.
func (d *Device) NewOrder() (*Order, error) {
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.leave()
	o := &Order{device: d, serial: orders.Add(1)}
	for i := range o.holds {
		event, err := d.events.take(false)
		if err != nil {
			return nil, err
		}
		o.holds[i].order, o.holds[i].event = o, event
	}
	o.current = &o.holds[0]
	o.recorded.Store(o.current)
	return o, nil
}

// Launch queues a kernel on s after the Order's previous eager launch, and after those whose room it takes. If captured,
// which is what s.Capturing returned, it follows no eager launch. It blocks only if a stream's queue is full.
//
// If the Order has an owner, the kernel must take a call number or a ticket: see the device header's RankState.
func (o *Order) Launch(s *Stream, l *Launch, captured bool) error {
	if err := s.Check(o.device); err != nil {
		return err
	}
	o.turn.Lock()
	defer o.turn.Unlock()
	if o.owner == nil {
		return o.launch(s, l, captured)
	}
	holds := o.kernelsHold.Load()
	o.selfHeld.Store(nil)
	if captured && !l.CanHold {
		o.replaysPass.Store(true)
	}
	h, c, err := o.before(s, captured)
	if err == nil {
		err = o.launch(s, l, captured)
	}
	if err != nil {
		return err
	}
	if holds && l.CanHold {
		o.noteSelfHeld(s, captured)
	}
	return o.after(h, c)
}

func (o *Order) launch(s *Stream, l *Launch, captured bool) (err error) {
	if o.closed.Load() {
		return fmt.Errorf("launch order is %w", ErrClosed)
	}
	if err := l.check(o.device); err != nil {
		return err
	}
	var few [fewHolds]*hold
	var wait backend.Event
	holds := few[:0]
	if !captured {
		if o.lane != nil {
			demands := []demand{o.demandOf(l)}
			holds = o.lane.admit(s.queue, demands, holds)
			defer endAdmission(holds, demands)
		}
		if wait, err = o.eventBefore(s.queue); err == nil {
			err = recordHolds(holds)
		}
		if err != nil {
			return err
		}
	}
	q, err := s.lockFor(o)
	if err != nil {
		return err
	}
	defer q.unlock()
	switch c := q.ownCapture(); {
	case c != nil && o.lane != nil:
		return c.launch(o, q, l)
	case c != nil || captured:
		return q.launchKernel(l, true, nil)
	}
	if err := q.awaitHolds(holds); err != nil {
		return err
	}
	if err := q.launchKernel(l, false, wait); err != nil {
		return err
	}
	return q.deferRecord(o)
}

// eventBefore returns what the rank's next work on q must wait for, or nil.
func (o *Order) eventBefore(q *queue) (backend.Event, error) {
	last := o.last.Load()
	// A foreign handle may name a new stream by now, while the old one's work still runs.
	if last == nil || last == q && !q.foreign {
		return nil, nil
	}
	err := last.collect(o)
	return o.recorded.Load().event, err
}

// deferRecord notes that the queue's last work is the latest of o, and defers the record of o's event. It needs q.mu.
func (q *queue) deferRecord(o *Order) error {
	if q.pendingRecord.Load() != o {
		if err := q.flushRecord(); err != nil {
			return err
		}
	}
	q.pendingRecord.Store(o)
	o.last.Store(q)
	if q.exposed.Load() { // Read last: Handle sets it, and then looks at pendingRecord.
		return q.flushRecord()
	}
	return nil
}

// flushRecord records the pending event, if any. It needs q.mu.
func (q *queue) flushRecord() error {
	o := q.pendingRecord.Load()
	if o == nil {
		return nil
	}
	defer q.pendingRecord.Store(nil)
	defer o.recorded.Store(o.current)
	return q.stream.Record(o.current.event)
}

// collect returns once no record of o's event is pending on the queue. It never waits for q.mu, whose holder may have
// flushed it and then be blocked on a full queue.
func (q *queue) collect(o *Order) error {
	for o != nil && q.pendingRecord.Load() == o && q.device.enter() == nil {
		if q.mu.TryLock() {
			err := q.flushRecord()
			q.unlock()
			return err
		}
		q.device.leave()
		runtime.Gosched()
	}
	return nil
}

// Idle reports whether every launch that it has ordered has ended. It is true once the Order or its device is closed.
func (o *Order) Idle() bool {
	q := o.last.Load()
	if q == nil || o.closed.Load() || o.device.enter() != nil {
		return true
	}
	defer o.device.leave()
	if q.pendingRecord.Load() == o {
		if !q.mu.TryLock() {
			return false
		}
		o.device.report(q.flushRecord())
		q.mu.Unlock()
	}
	return o.recorded.Load().event.Done()
}

// Close frees the Order without waiting. Closing it again does nothing.
func (o *Order) Close() (err error) {
	if o.closed.Swap(true) {
		return nil
	}
	if q := o.last.Load(); q != nil {
		err = q.collect(o)
	}
	o.untrack()
	if o.leaveRoom() { // Its events must not be recorded again, so they stay until the device closes.
		return err
	}
	for i := range o.holds {
		o.device.events.give(o.holds[i].event, false)
	}
	return err
}
