package collectives

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weft-gpu/weft/collectives/internal/health"
	"github.com/weft-gpu/weft/internal/job/agree"
)

// Grow undoes [Comm.Shrink]: it closes this rank, and returns its part of a new communicator of the whole job. Every survivor
// calls it. A new process takes the place of each rank that is missing, and calls [Join] as that rank did. All ranks get their
// numbers in the job, and [Comm.ParentRanks] tells the replacements from the survivors.
//
// It waits for this rank's queued calls, and then blocks as Join does. Make no calls meanwhile. The new communicator has
// Join's options and this one's timeout, and for a moment both must fit on the device. Buffers and graphs fare as in Shrink.
//
// If it fails, as when ctx ends before the replacements have come, the survivors all get an error. They
// can go on with this communicator and try again, and a replacement that has come goes on waiting. Only a failure in the
// last step leaves this rank closed, which [Comm.Err] tells.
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
	g := c.beginGrowth(ctx)
	// Close would abort a call that is still in flight.
	err := c.health.AwaitIdle(g.ctx)
	var grown *Comm
	if err == nil {
		grown, err = o.join(g.ctx, c.device, g)
	}
	if g.end(err); err != nil {
		if failure := c.Err(); failure != nil && !errors.Is(failure, ErrClosed) {
			err = failure
		}
		return nil, err
	}
	return grown.inheritTimeout(c), nil
}

// growth is one survivor's call of Grow.
type growth struct {
	comm *Comm
	// ctx ends with each of the contexts in links, until they are stopped.
	ctx    context.Context
	cancel context.CancelCauseFunc
	links  []func() (stopped bool)
	// topic is on which a survivor says that it has given up, so that none waits while the rest go back to their calls.
	topic string
}

const timedOut = "timeout"

func (c *Comm) beginGrowth(ctx context.Context) *growth {
	m := c.shared.health.Monitor
	g := &growth{comm: c, topic: fmt.Sprint("end of Grow ", c.growCount.Add(1))}
	g.ctx, g.cancel = context.WithCancelCause(context.WithoutCancel(ctx))
	for _, other := range []context.Context{ctx, m.Healthy} {
		g.links = append(g.links, context.AfterFunc(other, func() { g.cancel(context.Cause(other)) }))
	}
	m.Listen(g.topic, func(rank int, why []byte) {
		cause := fmt.Errorf("rank %d stopped waiting", c.shared.settings.jobRank(rank))
		if string(why) == timedOut {
			cause = fmt.Errorf("%w: %w", cause, context.DeadlineExceeded)
		}
		g.cancel(cause)
	})
	return g
}

func (g *growth) unlink() {
	for _, stop := range g.links {
		stop()
	}
}

func (g *growth) end(err error) {
	g.unlink()
	g.cancel(nil)
	if err == nil {
		return
	}
	var why []byte
	if errors.Is(err, ErrTimeout) || errors.Is(err, context.DeadlineExceeded) {
		why = []byte(timedOut)
	}
	g.comm.shared.health.Monitor.Post(g.topic, why)
}

// leave closes the old rank. The caller's deadline no longer counts then, since there is nothing to go back to.
func (g *growth) leave() error {
	if g.unlink(); g.ctx.Err() != nil {
		return context.Cause(g.ctx)
	}
	timer := time.AfterFunc(max(stalledGrace, time.Duration(g.comm.health.Timeout.Load())), func() { g.cancel(health.ErrTooLong) })
	context.AfterFunc(g.ctx, func() { timer.Stop() })
	return g.comm.Close()
}

// takeOver closes the survivors' ranks, once nothing but the set-up's last exchange can fail. No rank gets past that one before all
// have closed, so the old and the new communicator never both go on.
func (f *commInit) takeOver(g *commShared, infos []peerInfo) error {
	for _, info := range infos {
		g.parentRanks = append(g.parentRanks, info.Former)
	}
	if err := agree.On(f.ctx, f.monitor, "getting ready to grow", nil); err != nil || f.from == nil {
		return err
	}
	return f.from.leave()
}
