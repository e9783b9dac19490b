package cpu

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/weft-gpu/weft/internal/device/backend"
)

type event struct {
	timed bool

	mu       sync.Mutex
	position position
	time     time.Time
	// serial counts the records. signal is nil unless the latest was in a capture.
	serial uint64
	signal *signal
}

func (d *device) NewEvent(timed bool) (backend.Event, error) { return &event{timed: timed}, nil }

func (s *stream) Record(recorded backend.Event) (err error) {
	e := recorded.(*event)
	var captured *signal
	if l := s.lockLane(); l != nil {
		captured = l.record()
		l.graph.mu.Unlock()
	}
	at := s.end()
	e.mu.Lock()
	e.serial++
	serial := e.serial
	e.mu.Unlock()
	if e.timed && captured == nil {
		at, err = s.enqueue(op{kind: opStamp, event: e, serial: serial}, nil)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.position, e.signal = at, captured
	return err
}

// stamp notes the time unless the event has been recorded again since.
func (e *event) stamp(serial uint64) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.serial == serial {
		e.time = time.Now()
	}
}

func (s *stream) Wait(awaited backend.Event) (err error) {
	e := awaited.(*event)
	e.mu.Lock()
	at, captured := e.position, e.signal
	e.mu.Unlock()
	switch {
	case captured != nil:
		return s.follow(captured)
	case at.stream == nil || at.stream == s:
	case s.capture.Load() != nil:
		return errors.New("a stream that is being captured cannot wait for work outside the capture")
	default:
		_, err = s.enqueue(op{kind: opWait, awaited: at}, nil)
	}
	return err
}

func (e *event) latest() (position, time.Time) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.position, e.time
}

func (e *event) Done() bool {
	at, _ := e.latest()
	return at.reached()
}

func (e *event) Wait(ctx context.Context) error {
	at, _ := e.latest()
	return at.wait(ctx)
}

func (e *event) Since(start backend.Event) (time.Duration, error) {
	_, from := start.(*event).latest()
	_, to := e.latest()
	return to.Sub(from), nil
}

// Destroy leaves the event to the garbage collector.
func (e *event) Destroy() error { return nil }
