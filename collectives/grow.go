package collectives

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/weft-gpu/weft/collectives/internal/health"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/job/agree"
)

// Grow undoes [Comm.Shrink]: it closes this rank, and returns its part of a new communicator of the whole job. Every survivor
// calls it. A new process takes the place of each rank that is missing, and calls [Join] as that rank did. All ranks get their
// numbers in the job, and [Comm.ParentRanks] tells the replacements from the survivors.
//
// It waits for this rank's queued calls, and then blocks as Join does. Make no calls meanwhile, and first wait for the replays of
// graphs that other CUDA code captured. If a replacement dies, it waits for the next. The new communicator has Join's options and this
// one's timeout. Buffers and graphs fare as in Shrink.
//
// If it fails, as when ctx ends before the replacements have come, the survivors all get an error. They can go on with this
// communicator, and all try again later. Only a rank that dies or stalls in the last step can leave this one closed, which [Comm.Err] tells.
func (c *Comm) Grow(ctx context.Context) (*Comm, error) {
	grown, err := c.grow(ctx)
	return grown, failed("Grow", err)
}

func (c *Comm) grow(ctx context.Context) (*Comm, error) {
	if !c.valid() {
		return nil, errNoComm
	}
	o := c.shared.settings.origin
	switch {
	case ctx == nil:
		return nil, errNoContext
	case o == nil:
		return nil, errors.New("the communicator is from NewLocal or Split: want one from Join that has shrunk")
	case c.Size() == o.job.Size():
		return nil, fmt.Errorf("the communicator has all %d of the job's ranks: Shrink it first", c.Size())
	}
	ctx, cancel := withJoinTimeout(ctx)
	defer cancel()
	m := c.shared.health.Monitor
	ctx, done := health.EndWith(ctx, m.Healthy)
	defer done()
	ctx, giveUp := c.giveUpTogether(ctx)
	// Close would abort a call that is still in flight.
	err := c.health.AwaitIdle(ctx)
	for again := err == nil; again; again = errors.Is(err, ErrLost) && ctx.Err() == nil {
		var grown *Comm
		if grown, err = o.join(ctx, c.device, c); err == nil {
			return grown.inheritTimeout(c), nil
		}
	}
	giveUp(err)
	if failure := c.Err(); failure != nil && !errors.Is(failure, ErrClosed) {
		return nil, failure
	}
	return nil, err
}

// giveUpTogether returns a context that ends when another survivor's Grow fails, so that none waits while the rest go back to
// their calls. giveUp tells them of this one's.
func (c *Comm) giveUpTogether(ctx context.Context) (_ context.Context, giveUp func(error)) {
	const timedOut = "timeout"
	m, topic := c.shared.health.Monitor, fmt.Sprint("end of Grow ", c.growCount.Add(1))
	ctx, cancel := context.WithCancelCause(ctx)
	var told atomic.Bool
	m.Listen(topic, func(rank int, why []byte) {
		told.Store(true)
		cause := fmt.Errorf("rank %d stopped waiting", c.shared.settings.jobRank(rank))
		if string(why) == timedOut {
			cause = fmt.Errorf("%w: %w", cause, context.DeadlineExceeded)
		}
		cancel(cause)
	})
	return ctx, func(err error) {
		if told.Load() { // The others should name the rank that gave up first.
			return
		}
		var why []byte
		if errors.Is(err, ErrTimeout) || errors.Is(err, context.DeadlineExceeded) {
			why = []byte(timedOut)
		}
		m.Post(topic, why)
	}
}

// takeOver ends the set-up of a Grow. The survivors close their old ranks once all ranks are ready, and none starts before all have,
// so the old and the new communicator never both go on.
func (f *commInit) takeOver(g *commShared, infos []peerInfo) error {
	for _, info := range infos {
		g.parentRanks = append(g.parentRanks, info.Former)
	}
	setupTimeout, err := device.SetupTimeout()
	if err = cmp.Or(err, context.Cause(f.ctx)); err != nil {
		return err
	}
	// Once this rank has said that it is ready, others may close theirs. So its caller's deadline no longer counts.
	ctx, done := health.EndWith(context.WithoutCancel(f.ctx), f.monitor.Healthy)
	defer done()
	ctx, cancel := health.StepContext(ctx, setupTimeout)
	defer cancel()
	if err := agree.On(ctx, f.monitor, "getting ready to grow", nil); err != nil {
		return err
	}
	if f.from != nil {
		f.from.health.LogCleanUp(f.from.Close())
	}
	return agree.On(ctx, f.monitor, "starting", nil)
}
