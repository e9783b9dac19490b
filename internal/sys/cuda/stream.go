package cuda

/*
#include "calls.h"
*/
import "C"

import "time"

type (
	// Stream is a CUstream.
	Stream uintptr
	// Event is a CUevent.
	Event uintptr
	// Graph is a CUgraph.
	Graph uintptr
	// GraphExec is a CUgraphExec.
	GraphExec uintptr
)

// PerThreadStream is the handle that means another stream on each thread.
const PerThreadStream Stream = 2

// CaptureMode is a CUstreamCaptureMode.
type CaptureMode int

// A global capture must end on the thread that began it; a relaxed one need not.
const (
	GlobalCapture  CaptureMode = 0
	RelaxedCapture CaptureMode = 2
)

// NewStream creates a stream that does not synchronise with the default stream.
func (c *Context) NewStream() (Stream, error) {
	stream, err := c.get("cuStreamCreate", C.weft_stream_create(c.scope))
	return Stream(stream), err
}

// DestroyStream returns at once; queued work still runs.
func (c *Context) DestroyStream(stream Stream) error {
	return c.do("cuStreamDestroy", C.weft_stream_destroy(c.scope, C.cu_handle(stream)))
}

// StreamIdle reports whether all of the stream's work has ended. It invalidates a capture of that stream.
func (c *Context) StreamIdle(stream Stream) (bool, error) {
	return c.ready("cuStreamQuery", C.weft_stream_query(c.scope, C.cu_handle(stream)))
}

// Owns reports whether the stream belongs to this context.
func (c *Context) Owns(stream Stream) (bool, error) {
	owner, err := c.get("cuStreamGetCtx", C.weft_stream_context(c.scope, C.cu_handle(stream)))
	return C.cu_handle(owner) == c.scope.context, err
}

// WaitEvent makes the stream's later work wait for the event's latest record.
func (c *Context) WaitEvent(stream Stream, event Event) error {
	return c.do("cuStreamWaitEvent", C.weft_stream_wait(c.scope, C.cu_handle(stream), C.cu_handle(event)))
}

// Capturing reports whether the stream is in a capture, valid or not.
func (c *Context) Capturing(stream Stream) (bool, error) {
	status, err := c.get("cuStreamIsCapturing", C.weft_capture_status(c.scope, C.cu_handle(stream)))
	return status != 0, err
}

// CaptureID returns a number that is unique to the stream's capture, or 0 if it is in none or in one that is invalid.
func (c *Context) CaptureID(stream Stream) (uint64, error) {
	return c.get("cuStreamGetCaptureInfo", C.weft_capture_id(c.scope, C.cu_handle(stream)))
}

// AwaitAtLeast makes the stream's later work wait until the 64 bits at an address, less a value, are not negative.
func (c *Context) AwaitAtLeast(stream Stream, word Address, value uint64) error {
	return c.do("cuStreamWaitValue64", C.weft_stream_await_word(c.scope, C.cu_handle(stream), C.cu_address(word), C.uint64_t(value)))
}

// Synchronize blocks until the work of all the context's streams has ended. It invalidates a capture on any of them.
func (c *Context) Synchronize() error { return c.do("cuCtxSynchronize", C.weft_synchronize(c.scope)) }

// BeginCapture starts recording the stream's work instead of running it.
func (c *Context) BeginCapture(stream Stream, mode CaptureMode) error {
	return c.do("cuStreamBeginCapture", C.weft_capture_begin(c.scope, C.cu_handle(stream), C.int(mode)))
}

// EndCapture ends the capture and returns what it recorded.
func (c *Context) EndCapture(stream Stream) (Graph, error) {
	graph, err := c.get("cuStreamEndCapture", C.weft_capture_end(c.scope, C.cu_handle(stream)))
	return Graph(graph), err
}

// NewEvent creates an event. One that is not timed is cheaper to record.
func (c *Context) NewEvent(timed bool) (Event, error) {
	const disableTiming = 2
	flags := C.uint(disableTiming)
	if timed {
		flags = 0
	}
	event, err := c.get("cuEventCreate", C.weft_event_create(c.scope, flags))
	return Event(event), err
}

// DestroyEvent returns at once, even if the event is pending.
func (c *Context) DestroyEvent(event Event) error {
	return c.do("cuEventDestroy", C.weft_event_destroy(c.scope, C.cu_handle(event)))
}

// Record makes the event stand for the stream's work so far.
func (c *Context) Record(event Event, stream Stream) error {
	return c.do("cuEventRecord", C.weft_event_record(c.scope, C.cu_handle(event), C.cu_handle(stream)))
}

// EventDone reports whether the event's work has ended. It invalidates a capture that holds the event.
func (c *Context) EventDone(event Event) (bool, error) {
	return c.ready("cuEventQuery", C.weft_event_query(c.scope, C.cu_handle(event)))
}

// Elapsed returns the time between two timed events that are done.
func (c *Context) Elapsed(start, end Event) (time.Duration, error) {
	var milliseconds C.float
	err := c.do("cuEventElapsedTime", C.weft_event_elapsed(c.scope, C.cu_handle(start), C.cu_handle(end), &milliseconds))
	return time.Duration(float64(milliseconds) * float64(time.Millisecond)), err
}

// Instantiate makes a graph launchable. The result does not depend on graph any more.
func (c *Context) Instantiate(graph Graph) (GraphExec, error) {
	exec, err := c.get("cuGraphInstantiate", C.weft_graph_instantiate(c.scope, C.cu_handle(graph)))
	return GraphExec(exec), err
}

// DestroyGraph frees a graph from EndCapture.
func (c *Context) DestroyGraph(graph Graph) error {
	return c.do("cuGraphDestroy", C.weft_graph_destroy(c.scope, C.cu_handle(graph)))
}

// LaunchGraph enqueues one replay.
func (c *Context) LaunchGraph(exec GraphExec, stream Stream) error {
	return c.do("cuGraphLaunch", C.weft_exec_launch(c.scope, C.cu_handle(exec), C.cu_handle(stream)))
}

// DestroyGraphExec frees the graph once its queued replays have ended.
func (c *Context) DestroyGraphExec(exec GraphExec) error {
	return c.do("cuGraphExecDestroy", C.weft_exec_destroy(c.scope, C.cu_handle(exec)))
}
