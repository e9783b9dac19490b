package cpu

import (
	"cmp"
	"errors"
	"maps"
	"sync"
	"sync/atomic"

	"github.com/weft-gpu/weft/internal/device/backend"
)

// graph is captured work. It has a lane for each stream that took part, and never changes once its capture has ended.
type graph struct {
	mu    sync.Mutex // guards the lanes too
	lanes []*lane    // the first is that of the stream that began the capture
	// signals counts the events that were recorded in the capture.
	signals int
	ended   bool
	id      uint64
}

var captures atomic.Uint64

// lane is one stream's part of a graph.
type lane struct {
	batch
	graph  *graph
	stream *stream
	// clock counts the steps of each lane that precede this one's end. Joining the capture is a lane's first step.
	clock map[*lane]int
}

// signal is an event's record in a capture.
type signal struct {
	graph *graph
	index int
	clock map[*lane]int
}

// addLane needs g.mu, unless the graph is new.
func (g *graph) addLane(s *stream) *lane {
	l := &lane{graph: g, stream: s}
	l.clock = map[*lane]int{l: 1}
	g.lanes = append(g.lanes, l)
	s.capture.Store(l)
	return l
}

// lockLane returns nil if the stream is not being captured, and otherwise holds the graph's lock.
func (s *stream) lockLane() *lane {
	l := s.capture.Load()
	if l == nil {
		return nil
	}
	if l.graph.mu.Lock(); l.graph.ended {
		l.graph.mu.Unlock()
		return nil
	}
	return l
}

// record needs the graph's lock.
func (l *lane) record() *signal {
	g := l.graph
	l.add(op{kind: opSignal, signal: g.signals}, nil)
	g.signals++
	return &signal{g, g.signals - 1, maps.Clone(l.clock)}
}

// follow makes a stream wait for a signal, and so join its capture.
func (s *stream) follow(to *signal) error {
	g := to.graph
	g.mu.Lock()
	defer g.mu.Unlock()
	l := s.capture.Load()
	switch {
	case g.ended:
		return errors.New("the event was recorded in a capture that has ended")
	case l == nil:
		l = g.addLane(s)
	case l.graph != g:
		return errors.New("the stream and the event are in different captures")
	}
	l.add(op{kind: opAwait, signal: to.index}, nil)
	for other, steps := range to.clock {
		l.clock[other] = max(l.clock[other], steps)
	}
	return nil
}

func (s *stream) Capturing() (bool, error) { return s.capture.Load() != nil, nil }
func (s *stream) DiscardCapture()          { _, _ = s.EndCapture() }

func (s *stream) CaptureID() (uint64, error) {
	if l := s.capture.Load(); l != nil {
		return l.graph.id, nil
	}
	return 0, nil
}

func (s *stream) BeginCapture() error {
	(&graph{id: captures.Add(1)}).addLane(s)
	return nil
}

func (s *stream) EndCapture() (_ backend.Graph, err error) {
	origin := s.lockLane()
	if origin == nil {
		return nil, errors.New("the stream is not being captured")
	}
	g := origin.graph
	defer g.mu.Unlock()
	g.ended = true
	for _, l := range g.lanes {
		l.stream.capture.Store(nil)
		if origin.clock[l] < l.clock[l] {
			err = errors.New("a stream joined the capture, and the one that began it does not wait for all of its work")
		}
	}
	return g, err
}

// replay runs the lanes side by side, as a GPU may. After a failure they skip their launches and copies.
func (g *graph) replay() error {
	var failure atomic.Pointer[error]
	signals := make([]chan struct{}, g.signals)
	for i := range signals {
		signals[i] = make(chan struct{})
	}
	run := func(l *lane) {
		for i := range l.ops {
			switch o := &l.ops[i]; {
			case o.kind == opSignal:
				close(signals[o.signal])
			case o.kind == opAwait:
				<-signals[o.signal]
			case failure.Load() == nil:
				if err := l.run(o); err != nil {
					failure.CompareAndSwap(nil, new(err))
				}
			}
		}
	}
	var others sync.WaitGroup
	for _, l := range g.lanes[1:] {
		others.Go(func() { run(l) })
	}
	run(g.lanes[0])
	others.Wait()
	return *cmp.Or(failure.Load(), new(error))
}

func (g *graph) Launch(s backend.Stream) error {
	return s.(*stream).submit(op{kind: opReplay, graph: g}, nil)
}

// Destroy leaves the graph to the garbage collector, which spares it while a replay is queued.
func (g *graph) Destroy() error { return nil }
