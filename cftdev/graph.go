package cftdev

import "github.com/weft-gpu/weft/internal/device"

// Graph is recorded work. Replaying it costs the host one launch, however many calls it holds.
type Graph device.Graph

// Capture calls record and returns a graph of the work that it queued on s, instead of running that work.
// If record fails or panics, the work is dropped and s stays usable. Capture does not block, unless record
// does.
//
// [Copy] and collectives can be captured. [Upload], [Download], [Stream.Sync] and [Graph.Launch] cannot: they
// return an error and leave the capture valid. Another stream joins the capture by waiting for an
// event recorded in it, and s must in turn wait for that stream before record returns. Their work may then overlap
// in a replay, on cpu too.
func (s *Stream) Capture(record func() error) (*Graph, error) {
	g, err := s.inner().Capture(record)
	return (*Graph)(g), failed("Capture", err)
}

// Launch queues one replay on s, which may be any stream of the graph's device. The replay uses the same
// buffers as the capture, with what they then hold; it is refused once one of them is freed, and with
// [ErrClosed] once a communicator whose calls it holds has closed or shrunk. Launch does not block.
func (g *Graph) Launch(s *Stream) error {
	return failed("Graph.Launch", (*device.Graph)(g).Launch(s.inner()))
}

// Close frees the graph. It does not block, and queued replays still run. Closing a graph again does nothing.
func (g *Graph) Close() error { return failed("Graph.Close", (*device.Graph)(g).Close()) }
