package collectives

import (
	"context"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/compile/program"
)

// Compile builds and loads kernels for this rank and its transport. Under [WithModel] they all run under the
// checking model. It needs no peer, and otherwise works and blocks as [cftdev.Device.Compile] does: compile
// for every rank on a GPU before any of them launches.
//
// A kernel that takes a Context, from [Comm.Reserve], communicates:
//
//   - Its launches are ordered with the rank's other calls, across streams too. As with those, the caller
//     orders the replays of a graph that other CUDA code captured.
//   - Its CTAs must fit the rank's share of the GPU: see [cftdev.Kernel.MaxCTAs] and [WithMaxCTAs].
//   - A wait that fails in it fails the communicator, so use [Comm.Wait]. Its launches are refused from then
//     on, and queued ones do nothing.
//   - [Comm.Close] interrupts its waits, and frees nothing until it has ended. Graphs that hold it are then
//     stale, as those of collectives are.
//
// The source's other kernels are plain ones.
func (c *Comm) Compile(ctx context.Context, source cftdev.Source) (*cftdev.Program, error) {
	if err := c.ready(ctx); err != nil {
		return nil, failed("Compile", err)
	}
	shared := c.engine.Communicator()
	shared.Turn, shared.Stream, shared.Refusal = &c.health.Turn, &c.health.Stream, c.health.Refusal
	c.health.UserKernels.Store(true)
	c.shared.health.StartPolling() // Only the host tells the peers that such a kernel has failed.
	p, err := c.device.Compile(ctx, program.Source(source), shared)
	return (*cftdev.Program)(p), failed("Compile", err)
}
