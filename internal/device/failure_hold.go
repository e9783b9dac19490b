package device

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/weft-gpu/weft/internal/device/backend"
)

// A stream waits until a rank's hold word, as a signed number, is at least holdFailed|holdLifted. A failure sets the upper half
// and a lift the lower, and neither is ever cleared. So only a failure that has not been lifted holds, whichever comes first.
const (
	holdFailed uint64 = 0xffffffff << 32
	holdLifted uint64 = 1
)

// heldCopyLimit is how long a copy on the private stream may take while a stream of the GPU is held.
const heldCopyLimit = time.Second

// holdHalves are written apart, since a kernel may be writing the upper one.
func (p *rankPage) holdHalves() *[2]atomic.Uint32 {
	return (*[2]atomic.Uint32)(unsafe.Pointer(&p.hold))
}

func (p *rankPage) failHold() { p.holdHalves()[1].Store(uint32(holdFailed >> 32)) }

func (p *rankPage) liftHold() {
	p.holdHalves()[0].Store(uint32(holdLifted))
	p.kernelsHold.Store(0)
}

// ErrHeld is the error of a Read or Write that seems to be in one hardware queue with a held stream. A Write stays queued.
var ErrHeld = errors.New("a copy is stuck behind a stream that a failed call holds: abort or close the communicator that failed")

// holders has the Orders that can hold a stream, now or later. It needs the dependencies lock.
var holders = map[*Order]struct{}{}

// failureHolds makes streams wait on the rank's pinned hold word. A failed kernel writes that before it ends, so a healthy
// call needs nothing of the host, even in a graph. There the driver's wait costs 3 to 6 us on an H200, so a kernel that can
// holds its stream by itself.
type failureHolds struct {
	// heldPage is the rank's page, once a stream may wait on it. It is then never reused.
	heldPage atomic.Pointer[pinnedWords[rankPage]]
	lifted   atomic.Bool
	// unpublished is set once a call has failed while it was being queued, which no kernel may be left to publish.
	unpublished atomic.Bool
	// kernelsHold is set after the page's word of that name.
	kernelsHold atomic.Bool
	// selfHeld is the queue of the latest launch, if that holds it by itself, and selfHeldIn its capture or 0.
	selfHeld   atomic.Pointer[queue]
	selfHeldIn atomic.Uint64
	// replaysPass is set once a graph has a launch that cannot hold its stream. A replay of it may follow any eager launch.
	replaysPass atomic.Bool
}

// noteSelfHeld follows a launch that holds s by itself.
func (o *Order) noteSelfHeld(s *Stream, captured bool) {
	var capture uint64
	if captured {
		if capture, _ = s.CaptureID(); capture == 0 {
			return // HoldIfFailed then queues its wait.
		}
	}
	o.selfHeldIn.Store(capture)
	o.selfHeld.Store(s.queue)
}

// followsSelfHeld reports whether work that is queued on q now runs straight after a launch that holds by itself. It needs q.mu.
func (o *Order) followsSelfHeld(q *queue) bool {
	capture := o.selfHeldIn.Load()
	if o.selfHeld.Swap(nil) != q {
		return false
	}
	if capture != 0 {
		now, err := q.stream.CaptureID()
		return err == nil && now == capture
	}
	captured, err := q.capturing()
	return err == nil && !captured && !o.replaysPass.Load()
}

// HoldIfFailed makes later work on s wait for as long as the rank has a failed launch, until LiftHolds. With inKernels, so
// does from now on every failed launch that has Launch.CanHold.
func (o *Order) HoldIfFailed(s *Stream, inKernels bool) error {
	if err := s.Check(o.device); err != nil {
		return err
	}
	if o.unpublished.Load() {
		o.Refuse(s)
	}
	page := o.heldPage.Load()
	if page == nil {
		dependencies.Lock()
		if o.hasPage() && !o.dismissed.Load() && !o.lifted.Load() {
			page = new(o.page)
			o.heldPage.Store(page)
			holders[o] = struct{}{}
			if inKernels {
				page.at.kernelsHold.Store(1)
				o.kernelsHold.Store(true)
			}
		}
		dependencies.Unlock()
	}
	switch {
	case o.lifted.Load():
		return nil
	case page == nil || o.dismissed.Load():
		return fmt.Errorf("communicator is %w", ErrClosed)
	}
	q, err := s.lock()
	if err != nil {
		return err
	}
	defer q.unlock()
	if o.followsSelfHeld(q) && page.at.failedLaunch.Load() == 0 { // A refused call may have followed that launch.
		return nil
	}
	q.dirty, q.admitsNext = true, false
	if err := q.stream.AwaitAtLeast(Ptr(page.addressOf(&page.at.hold)), holdFailed|holdLifted); err != nil || o.device.info.GPU {
		return err // A GPU's Close waits for every stream of the context before it frees the page, so no event is spent.
	}
	if captured, err := q.capturing(); captured || err != nil {
		return err
	}
	return q.queued()
}

// NoteFailedCall makes HoldIfFailed hold for a call that failed while it was being queued.
func (o *Order) NoteFailedCall() { o.unpublished.Store(true) }

// Holding reports whether a stream would wait at a HoldIfFailed now.
func (o *Order) Holding() bool {
	dependencies.Lock()
	defer dependencies.Unlock()
	return o.holding()
}

// holding needs the dependencies lock.
func (o *Order) holding() bool {
	page := o.heldPage.Load()
	return page != nil && !o.lifted.Load() && !o.device.unpinned && page.at.failedLaunch.Load() != 0
}

// IdleOrHeld is Idle, but also true while a failed launch holds its stream. Earlier launches have then ended, and no later
// one has begun.
func (o *Order) IdleOrHeld() bool {
	dependencies.Lock()
	held := o.holding() && o.heldPage.Load().at.kernelHeld.Load() != 0
	dependencies.Unlock()
	return held || o.Idle()
}

// AwaitReplays returns when the replays of the caller's own graphs have ended, or the rank is Holding, or ctx ends. Nothing
// shows which stream has one that is yet to begin, so it waits for them all.
func (o *Order) AwaitReplays(ctx context.Context) {
	if !o.Replayed() || o.dismissed.Load() || o.Holding() || o.device.enter() != nil {
		return
	}
	var ended atomic.Bool
	go func() {
		defer o.device.leave()
		_ = o.device.backend.Synchronize() // The failure may be of any code's work, and the rank reports its own.
		ended.Store(true)
	}()
	_ = backend.Poll(ctx, func() (bool, error) { return ended.Load() || o.dismissed.Load() || o.Holding(), nil })
}

// LiftHolds lets every held stream go on, now and later. It does not block, since the caller's copies may share a hardware
// queue with a held stream.
func (o *Order) LiftHolds() {
	dependencies.Lock()
	defer dependencies.Unlock()
	o.lift()
}

// lift needs the dependencies lock.
func (o *Order) lift() {
	o.lifted.Store(true)
	if page := o.heldPage.Load(); page != nil && !o.device.unpinned {
		page.at.liftHold()
	}
	delete(holders, o)
}

// liftHolds is for Close. It covers ranks that have closed too, as a replay of their calls holds its stream.
func (d *Device) liftHolds() {
	dependencies.Lock()
	defer dependencies.Unlock()
	for o := range holders {
		if o.device == d {
			o.lift()
		}
	}
}

// mayBeHeld reports whether a stream of the GPU would wait at a HoldIfFailed now.
func (d *Device) mayBeHeld() bool {
	dependencies.Lock()
	defer dependencies.Unlock()
	for o := range holders {
		if o.device.Same(d) && o.holding() {
			return true
		}
	}
	return false
}

// unlessHeld runs a wait for the private stream. A held stream blocks its hardware queue, which the private one may share,
// and the caller may be the only one that could lift the hold.
func (d *Device) unlessHeld(wait func(context.Context) error) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	watcher := time.AfterFunc(heldCopyLimit, func() {
		for ctx.Err() == nil && !d.mayBeHeld() {
			select {
			case <-ctx.Done():
			case <-time.After(heldCopyLimit):
			}
		}
		cancel()
	})
	defer watcher.Stop()
	err := wait(ctx)
	if errors.Is(err, context.Canceled) {
		return ErrHeld
	}
	return err
}
