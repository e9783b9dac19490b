package cpu

import (
	"context"
	"sync"
	"time"

	"github.com/weft-gpu/weft/internal/device/backend"
)

type event struct {
	timed bool

	mu       sync.Mutex
	position position
	time     time.Time
}

func (d *device) NewEvent(timed bool) (backend.Event, error) { return &event{timed: timed}, nil }

func (s *stream) Record(e backend.Event) error {
	s.record(e.(*event))
	return nil
}

func (s *stream) record(e *event) {
	at := s.end()
	if e.timed {
		at.count++ // for the op that reads the clock
	}
	e.mu.Lock()
	e.position = at
	e.mu.Unlock()
	if e.timed {
		s.enqueue(op{kind: opStamp, event: e, awaited: at}, nil)
	}
}

// stamp notes the time unless the event has been recorded again since.
func (e *event) stamp(at position) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.position == at {
		e.time = time.Now()
	}
}

func (s *stream) Wait(e backend.Event) error {
	s.wait(e.(*event))
	return nil
}

func (s *stream) wait(e *event) {
	if at, _ := e.latest(); at.stream != nil && at.stream != s {
		s.enqueue(op{kind: opWait, awaited: at}, nil)
	}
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
