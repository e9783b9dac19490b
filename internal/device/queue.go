package device

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/weft-gpu/weft/internal/device/backend"
)

var errStreamClosed = fmt.Errorf("stream is %w", ErrClosed)

// queue is the state of one backend stream, which several Streams may share.
type queue struct {
	device *Device
	stream backend.Stream
	handle StreamHandle
	// foreign streams may be destroyed by their owner at any time, so only the owner's calls touch them.
	foreign bool
	// exposed is set once work or a capture may reach the stream by some way other than this package.
	exposed atomic.Bool
	closed  atomic.Bool // set under mu
	overlap atomic.Uint32
	// pendingRecord, which is set under mu, is an Order whose event has yet to be recorded after the stream's last work.
	pendingRecord atomic.Pointer[Order]

	mu      sync.Mutex // held across every call on stream
	capture *capture
	dirty   bool          // work was queued since the last mark
	tail    backend.Event // follows the last work of a foreign or closed stream
	// admitsNext says that the last kernel had Launch.Overlap.
	admitsNext bool
	launch     backend.Launch
	args       []byte // launch's arguments, here so that the caller's stay on its stack

	progress progress
	history  history
}

func (d *Device) newQueue(stream backend.Stream, foreign bool) *queue {
	q := &queue{device: d, stream: stream, handle: stream.Handle(), foreign: foreign, args: make([]byte, MaxArgBytes)}
	if q.exposed.Store(foreign); foreign {
		q.history.shared = &d.foreign
	}
	epoch := d.idle.epoch.Load()
	q.progress.marked, q.progress.reached = epoch, epoch
	return q
}

// The methods below need q.mu, except where they take it.

// ownCapture returns the unfinished Capture call that the stream is part of, if any.
func (q *queue) ownCapture() *capture {
	if q.capture != nil && q.capture.ended.Load() {
		q.capture = nil
	}
	return q.capture
}

func (q *queue) capturing() (bool, error) {
	if !q.exposed.Load() {
		return q.ownCapture() != nil, nil
	}
	return q.stream.Capturing()
}

// refuseCapture guards what a graph cannot hold.
func (q *queue) refuseCapture() error {
	capturing, err := q.capturing()
	if capturing {
		return errCapturing
	}
	return err
}

// tailEvent returns the event to record after work that is not captured, or nil if none is needed.
func (q *queue) tailEvent() (_ backend.Event, err error) {
	if q.foreign && q.tail == nil {
		q.tail, err = q.device.events.take(false)
	}
	return q.tail, err
}

// queued notes that work was queued outside a capture.
func (q *queue) queued() error {
	q.dirty = true
	tail, err := q.tailEvent()
	if tail == nil {
		return err
	}
	return q.stream.Record(tail)
}

// mark returns an event from the pool that follows the stream's work so far.
func (q *queue) mark() (backend.Event, error) {
	event, err := q.device.events.take(false)
	if err != nil {
		return nil, err
	}
	if err := q.stream.Record(event); err != nil {
		q.device.events.give(event, false)
		return nil, err
	}
	return event, nil
}

// abandonCapture takes q.mu and ends a Capture call's capture that began on this stream.
func (q *queue) abandonCapture() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if c := q.ownCapture(); c != nil && c.origin == q {
		c.ended.Store(true)
		q.stream.DiscardCapture()
	}
}

// close leaves an event behind, so that WhenIdle can still follow the stream's work.
func (q *queue) close() (err error) {
	if q.closed.Swap(true) || q.foreign {
		return nil
	}
	if q.refuseCapture() == nil && !q.stream.Idle() {
		q.tail, err = q.mark()
	}
	if destroyErr := q.stream.Destroy(); err == nil {
		err = destroyErr
	}
	return err
}
