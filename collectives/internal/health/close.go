package health

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"math"
	"slices"
	"time"

	"github.com/weft-gpu/weft/internal/device"
)

const (
	// closeGrace is how long Close lets a call in flight run before it aborts it.
	closeGrace = 100 * time.Millisecond
	// returnGrace is how long an interrupted kernel gets to return.
	returnGrace = 2 * time.Second
	pollPause   = 100 * time.Microsecond
)

// Close does what the public Comm.Close promises, and must be called only once. It calls leave when no more calls can begin.
func (r *Rank) Close(leave func() error) error {
	g, m, order := r.Group, r.Group.Monitor, r.Engine.Order()
	r.Closing.Store(true)
	order.Dismiss()
	if m != nil {
		m.end(ErrCommClosed)
	}
	if !waitFor(closeGrace, func() bool { return g.Check() != nil || r.idle() }) {
		order.LiftHolds()
		g.Abort(AbortedBy(r.Index, "closed with a call in flight", nil))
	}
	if g.Check() != nil {
		order.LiftHolds()
		g.stop()
		g.Settle(context.Background())
	}
	var unreported error
	if !g.reported.Load() && g.failure.Load() != nil && order.HasFailedLaunch() {
		unreported = r.Err()
	}
	r.final.Store(new(g.Check()))
	r.finish()
	r.Log(slog.LevelInfo, "communicator closed")

	r.Engine.Interrupt()
	g.mu.Lock()
	r.attached = false
	g.mu.Unlock()
	if m == nil {
		g.noteClosed(r.Index)
	}
	r.Kernels.Close(g.failure.Load() != nil)
	// From here on no call is being launched, and none will be.
	r.Turn.Lock()
	defer r.Turn.Unlock()
	if g.failure.Load() != nil || order.Holding() { // A call may have failed since the look above.
		order.LiftHolds()
	}
	r.withdraw()
	err := errors.Join(unreported, leave())
	if m != nil {
		err = errors.Join(err, m.close())
	}
	if order.Replayed() {
		if stopErr := r.stopReplays(); stopErr != nil {
			return errors.Join(err, stopErr) // What a replay might touch stays until the device closes.
		}
	}

	released := make(chan error, 1)
	r.Device.WhenIdle(order.Idle, func() { released <- r.Release() })
	if m != nil && m.deferredFree != nil {
		m.deferredFree.delay(r.Device)
	}
	select {
	case releaseErr := <-released:
		return errors.Join(err, releaseErr)
	default:
		return err
	}
}

// withdraw moves a failed rank's buffers out of the reach of a peer that may have stalled.
func (r *Rank) withdraw() {
	if g := r.Group; g.failure.Load() != nil && !g.peersEnded() {
		r.LogCleanUp(r.Engine.Order().Withdraw(returnGrace)) // A buffer that could not be moved is refused when it is used.
	}
}

// AwaitIdle waits for the rank's queued calls, and returns Err or the cause of ctx's end.
func (r *Rank) AwaitIdle(ctx context.Context) error {
	waitFor(math.MaxInt64, func() bool { return ctx.Err() != nil || r.Err() != nil || r.idle() })
	return cmp.Or(r.Err(), context.Cause(ctx))
}

// Drain is AwaitIdle, but after a failure waits until the calls have ended or hold their streams.
func (r *Rank) Drain(ctx context.Context) error {
	for !r.Closing.Load() && !r.Engine.Order().Holding() && !r.idle() {
		if err := context.Cause(ctx); err != nil {
			return err
		}
		time.Sleep(pollPause)
	}
	if r.Err() == nil {
		if !r.Engine.Order().HasFailedLaunch() {
			return nil
		}
		return r.awaitErr() // One CTA may publish the failure before another has reported it.
	}
	r.Group.Settle(ctx)
	return r.Err()
}

// idle reports whether no call is being launched, and none is queued or being replayed.
func (r *Rank) idle() bool {
	if !r.Turn.TryLock() {
		return false
	}
	defer r.Turn.Unlock()
	order := r.Engine.Order()
	return order.Idle() && (!order.Replayed() || !r.running())
}

// running reports whether a kernel of the rank is under way. It is false once the rank's device state has been freed,
// and true if a held stream keeps the host from looking.
func (r *Rank) running() bool {
	running, err := r.Kernels.Running()
	return err == nil && running || errors.Is(err, device.ErrHeld)
}

// awaitKernels waits a while for the kernels that a stopped rank had begun, and reports whether they have ended.
// The user's kernels do not record their end, so it watches their streams.
func (r *Rank) awaitKernels() bool {
	order := r.Engine.Order()
	streamsIdle := func() bool { return true }
	if r.UserKernels.Load() {
		streamsIdle = order.IdleOrHeld
		if order.Replayed() {
			streamsIdle = r.Device.Mark()
		}
	}
	return waitFor(returnGrace, func() bool { return !r.running() && streamsIdle() })
}

// peersEnded reports whether no rank of a failed group can write to a peer's memory any more.
func (g *Group) peersEnded() bool {
	if g.Monitor != nil {
		return g.Monitor.peersEnded()
	}
	g.endedOnce.Do(func() { g.localEnded = !slices.ContainsFunc(g.Ranks, func(r *Rank) bool { return !r.awaitKernels() }) })
	return g.localEnded
}

// Settle waits for a failed group's kernels to return. Until then a peer that is in the middle of a
// long transfer may write to a buffer that its owner believes free to reuse.
func (g *Group) Settle(ctx context.Context) {
	if g.failure.Load() == nil {
		return
	}
	waitFor(returnGrace, func() bool {
		return ctx.Err() != nil || !g.Check().Provisional && (g.Monitor == nil || g.Monitor.settled()) && !slices.ContainsFunc(g.Ranks, (*Rank).running)
	})
}

// stopReplays returns when no replay is running and none can start. The device cannot track replays
// that the caller launches itself.
func (r *Rank) stopReplays() error {
	err := r.Engine.Retire()
	stopped := err == nil && waitFor(returnGrace, func() bool {
		var running bool
		running, err = r.Kernels.Running()
		return err != nil || !running
	})
	if err == nil && !stopped {
		return errors.New("Close: a graph replay is still running, so the scratch space stays until the device closes")
	}
	return err
}

// Release frees the rank's resources, and with the last rank the group's. No kernel of the rank may be running.
func (r *Rank) Release() error {
	err := r.Kernels.Release()
	switch g := r.Group; {
	case g.holders.Add(-1) > 0:
	case g.Monitor != nil && g.Monitor.deferredFree != nil:
		g.Monitor.deferredFree.end(func() { r.LogCleanUp(g.Release()) })
	default:
		err = errors.Join(err, g.Release())
	}
	return err
}

func waitFor(limit time.Duration, done func() bool) bool {
	for began := time.Now(); !done(); time.Sleep(pollPause) {
		if time.Since(began) > limit {
			return false
		}
	}
	return true
}
