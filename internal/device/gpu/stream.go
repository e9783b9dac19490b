package gpu

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/sys/cuda"
)

type stream struct {
	context *cuda.Context
	handle  cuda.Stream
}

func (d *device) NewStream() (backend.Stream, error) {
	handle, err := d.context.NewStream()
	if err != nil {
		return nil, classify(err)
	}
	return &stream{context: d.context, handle: handle}, nil
}

func (d *device) Synchronize() error { return d.context.Synchronize() }

func (d *device) WrapStream(handle backend.StreamHandle) (backend.Stream, error) {
	s := &stream{context: d.context, handle: cuda.Stream(handle)}
	if s.handle == cuda.PerThreadStream {
		return nil, errors.New("the per-thread default stream cannot be used, since goroutines change threads")
	}
	capturing, err := s.Capturing()
	if err != nil {
		return nil, err
	}
	// Drivers differ in which queries a capture survives, so a capturing stream is taken on trust.
	if capturing {
		return s, nil
	}
	owned, err := d.context.Owns(s.handle)
	if err != nil {
		return nil, err
	}
	if !owned {
		return nil, fmt.Errorf("stream %#x belongs to another device or context, not the primary context of %s", handle, d.info.ID)
	}
	return s, nil
}

func (d *device) ThreadStream() (backend.Stream, error) {
	return &stream{context: d.context, handle: cuda.PerThreadStream}, nil
}

func (s *stream) Handle() backend.StreamHandle { return backend.StreamHandle(s.handle) }
func (s *stream) Record(e backend.Event) error { return s.context.Record(eventHandle(e), s.handle) }
func (s *stream) Wait(e backend.Event) error   { return s.context.WaitEvent(s.handle, eventHandle(e)) }
func (s *stream) Capturing() (bool, error)     { return s.context.Capturing(s.handle) }
func (s *stream) Destroy() error               { return s.context.DestroyStream(s.handle) }

func (s *stream) CaptureID() (uint64, error) { return s.context.CaptureID(s.handle) }

func (s *stream) RecordForeign(event uintptr) error {
	return s.context.Record(cuda.Event(event), s.handle)
}

func (s *stream) AwaitAtLeast(word backend.Ptr, value uint64) error {
	return s.context.AwaitAtLeast(s.handle, cuda.Address(word), value)
}

func (s *stream) Copy(dst, src backend.Ptr, bytes int64) error {
	return s.context.Copy(s.handle, cuda.Address(dst), cuda.Address(src), bytes)
}

func (s *stream) Launch(l *backend.Launch) error {
	k := l.Kernel.(*kernel)
	if k.fabric {
		return retry(briefPatience, launchRefused, func() error { return s.launch(k, l) })
	}
	return s.launch(k, l)
}

// launchRefused reports whether a kernel was not queued because a bind's routes are still being set up.
func launchRefused(err error) bool {
	failure, ok := errors.AsType[*cuda.Error](err)
	return ok && failure.Status == cuda.DeviceUnavailable && failure.Call == "cuLaunchKernelEx"
}

func (s *stream) launch(k *kernel, l *backend.Launch) error {
	return s.context.Launch(&cuda.Launch{
		Function:    k.function,
		Stream:      s.handle,
		CTAs:        l.CTAs,
		Threads:     l.Threads,
		SharedBytes: l.SharedBytes,
		Args:        l.Args,
		Short:       l.Short,
		Overlap:     l.Overlap && k.canOverlap,
		Wait:        eventHandle(l.Wait),
		Record:      eventHandle(l.Record),
	})
}

func (s *stream) Idle() bool {
	idle, _ := s.context.StreamIdle(s.handle) // the next call that can return the error meets it again
	return idle
}

func (s *stream) BeginCapture() error { return s.context.BeginCapture(s.handle, cuda.RelaxedCapture) }

func (s *stream) EndCapture() (backend.Graph, error) {
	recorded, err := s.context.EndCapture(s.handle)
	if err != nil {
		return nil, err
	}
	exec, err := s.context.Instantiate(recorded)
	if err != nil {
		return nil, errors.Join(classify(err), s.context.DestroyGraph(recorded))
	}
	if err := s.context.DestroyGraph(recorded); err != nil {
		return nil, errors.Join(err, s.context.DestroyGraphExec(exec))
	}
	return &graph{context: s.context, exec: exec}, nil
}

func (s *stream) DiscardCapture() {
	// Ending an invalid capture fails, but does end it.
	if recorded, err := s.context.EndCapture(s.handle); err == nil {
		_ = s.context.DestroyGraph(recorded)
	}
}

type event struct {
	context *cuda.Context
	handle  cuda.Event
}

func (d *device) NewEvent(timed bool) (backend.Event, error) {
	handle, err := d.context.NewEvent(timed)
	if err != nil {
		return nil, classify(err)
	}
	return &event{context: d.context, handle: handle}, nil
}

func eventHandle(e backend.Event) cuda.Event {
	if e == nil {
		return 0
	}
	return e.(*event).handle
}

func (e *event) Done() bool {
	done, err := e.context.EventDone(e.handle)
	return done || err != nil
}

// Wait polls, because a thread blocked in the driver could not be cancelled.
func (e *event) Wait(ctx context.Context) error {
	return backend.Poll(ctx, func() (bool, error) { return e.context.EventDone(e.handle) })
}

func (e *event) Since(start backend.Event) (time.Duration, error) {
	return e.context.Elapsed(eventHandle(start), e.handle)
}

func (e *event) Destroy() error { return e.context.DestroyEvent(e.handle) }

// graph is never uploaded. If it has branches, a launch that follows an upload on another stream can block for good on driver 580.
type graph struct {
	context *cuda.Context
	exec    cuda.GraphExec
}

func (g *graph) Launch(s backend.Stream) error {
	return g.context.LaunchGraph(g.exec, s.(*stream).handle)
}
func (g *graph) Destroy() error { return g.context.DestroyGraphExec(g.exec) }
