package collectives

import (
	"context"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/device"
)

// HoldIfFailed keeps later work on s from running if, when s gets there, any call of this rank has failed or was refused
// for a failure. It is for a program that may use a result without asking [Comm.Err]. The stream then waits until this
// rank calls [Comm.Abort], [Comm.Shrink] or [Comm.Close], or its device closes. What is queued then goes on as it does
// without a hold. [Comm.Wait] waits as long, so watch [Comm.Done].
//
// On a GPU a held stream also stalls those that share its hardware queue, which may be Weft's own. A call that blocks for
// a small copy then gives that up after a second, and a set-up or an allocation on that GPU may fail.
//
// It does not block, and a graph can hold it. It queues a wait on a word of host memory, which costs some microseconds.
// To spare that, from its first use every failed call within one domain holds its own stream, and straight after such a
// call it queues nothing. Then s does not wait for a later call that fails on another stream.
func (c *Comm) HoldIfFailed(s *cftdev.Stream) error {
	if !c.valid() {
		return errNoComm
	}
	// Across domains, NCCL's kernels follow a failed one, and its abort would wait for them.
	_, inKernels := c.launcher.(oneDomain)
	return failed("HoldIfFailed", c.engine.Order().HoldIfFailed((*device.Stream)(s), inKernels))
}

// Holding reports whether a stream that reaches one of this rank's [Comm.HoldIfFailed] now waits there. That may be so
// after Close too, if other CUDA code replays a graph with the rank's calls. [Comm.Abort] still ends it. Holding never blocks.
func (c *Comm) Holding() bool { return c.valid() && c.engine.Order().Holding() }

// Drain is [Comm.Wait] for the rank's own calls, on whatever streams they are. It also returns the failure once the rank is
// [Comm.Holding], but it blocks while a call is behind another rank's hold.
//
// Once other CUDA code has captured a call of the rank, any stream may have a replay queued. Drain then waits for all of the
// process's work on the GPU, which invalidates a capture in progress.
func (c *Comm) Drain(ctx context.Context) error {
	switch {
	case !c.valid():
		return errNoComm
	case ctx == nil:
		return errNoContext
	}
	c.engine.Order().AwaitReplays(ctx)
	return c.health.Drain(ctx)
}
