package cpu

import "github.com/weft-gpu/weft/internal/device/backend"

// graph is a batch of launches and copies that never changes after its capture.
type graph struct{ batch }

func (s *stream) Capturing() (bool, error) { return s.capture != nil, nil }
func (s *stream) Forks() bool              { return false }
func (s *stream) DiscardCapture()          { s.capture = nil }

func (s *stream) BeginCapture() error {
	s.capture = &graph{}
	return nil
}

func (s *stream) EndCapture() (backend.Graph, error) {
	captured := s.capture
	s.capture = nil
	return captured, nil
}

// Upload has nothing to prepare.
func (g *graph) Upload(backend.Stream) error { return nil }

func (g *graph) Launch(s backend.Stream) error {
	s.(*stream).enqueue(op{kind: opReplay, graph: g}, nil)
	return nil
}

// Destroy leaves the graph to the garbage collector, which spares it while a replay is queued.
func (g *graph) Destroy() error { return nil }
