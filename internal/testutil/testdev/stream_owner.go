package testdev

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
)

// StreamOwner acts as other code that makes streams and captures them. Its methods are those of [Caller], but on
// cpu Capture counts no nodes.
type StreamOwner interface {
	Stream() cftdev.StreamHandle
	Capture(handle cftdev.StreamHandle, record func()) (nodes int, replay func())
}

// NewStreamOwner returns a Caller on a GPU, and otherwise a second cpu device.
func NewStreamOwner(t testing.TB, d *cftdev.Device) StreamOwner {
	t.Helper()
	if d.Info().GPU {
		return NewCaller(t, d)
	}
	other, err := cftdev.Open("cpu")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, other.Close()) })
	return cpuOwner{t, other}
}

type cpuOwner struct {
	t      testing.TB
	device *cftdev.Device
}

func (o cpuOwner) Stream() cftdev.StreamHandle {
	o.t.Helper()
	s, err := o.device.NewStream()
	require.NoError(o.t, err)
	return s.Handle()
}

func (o cpuOwner) Capture(handle cftdev.StreamHandle, record func()) (nodes int, replay func()) {
	o.t.Helper()
	s, err := o.device.WrapStream(handle)
	require.NoError(o.t, err)
	graph, err := s.Capture(func() error {
		record()
		return nil
	})
	require.NoError(o.t, err)
	return 0, func() { require.NoError(o.t, graph.Launch(s)) }
}
