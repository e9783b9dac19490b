package rig

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/procgroup"
)

// Rank is a thread with a stream of its own. If one thread drove several ranks, its launches would set the pace.
type Rank struct {
	Index, Slot        int // among all ranks, and among this process's
	Device             *cftdev.Device
	Stream             *cftdev.Stream
	Ready, Start, Stop *cftdev.Event
	Marks              []*cftdev.Event // between single calls
	work               chan func()
}

// Team is the ranks of this process. Its libraries take turns on the same
// streams, because a GPU has few hardware queues to spread streams over.
type Team struct {
	Ranks     []*Rank
	Processes *procgroup.Group // reaches the teams of other processes, if there are any
	Timeout   time.Duration    // of a wait for them
	threads   sync.WaitGroup
	// abort is called at the first failure, to free the ranks that still wait for the failed one.
	abort func(cause error)
}

// NewTeam starts a rank on each device.
func NewTeam(devices []*cftdev.Device, abort func(cause error)) (*Team, error) {
	t := &Team{abort: abort}
	for index, dev := range devices {
		r := &Rank{Index: index, Slot: index, Device: dev, work: make(chan func())}
		t.Ranks = append(t.Ranks, r)
		t.threads.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			for step := range r.work {
				step()
			}
		})
		if err := r.open(); err != nil {
			return nil, errors.Join(err, t.Close())
		}
	}
	return t, nil
}

func (r *Rank) open() (err error) {
	if r.Stream, err = r.Device.NewStream(); err != nil {
		return err
	}
	for _, event := range []**cftdev.Event{&r.Ready, &r.Start, &r.Stop} {
		if *event, err = r.Device.NewEvent(); err != nil {
			return err
		}
	}
	return nil
}

// MakeMarks gives the rank at least so many marks.
func (r *Rank) MakeMarks(count int) error {
	for len(r.Marks) < count {
		mark, err := r.Device.NewEvent()
		if err != nil {
			return err
		}
		r.Marks = append(r.Marks, mark)
	}
	return nil
}

// Each starts step on all ranks of all processes together. It waits for the ranks of this process, and returns
// their first failure.
func (t *Team) Each(ctx context.Context, step func(context.Context, *Rank) error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err := t.Processes.Meet(ctx, t.Timeout, "a step"); err != nil {
		return err
	}
	// Threads that wait for each other inside NCCL never see the context end.
	defer context.AfterFunc(ctx, func() { t.abort(context.Cause(ctx)) })()
	stepCtx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var arrived, finished sync.WaitGroup
	var failed sync.Once
	var failure error
	arrived.Add(len(t.Ranks))
	finished.Add(len(t.Ranks))
	for _, r := range t.Ranks {
		r.work <- func() {
			defer finished.Done()
			arrived.Done()
			arrived.Wait()
			if err := step(stepCtx, r); err != nil {
				failed.Do(func() {
					if failure = context.Cause(stepCtx); failure == nil {
						failure = fmt.Errorf("rank %d: %w", r.Index, err)
					}
					cancel(failure)
					t.abort(failure)
				})
			}
		}
	}
	finished.Wait()
	return failure
}

// Close stops the threads and releases the streams and events.
func (t *Team) Close() error {
	var err error
	for _, r := range t.Ranks {
		close(r.work)
		if r.Stream != nil {
			err = errors.Join(err, r.Stream.Close())
		}
		for _, event := range append(r.Marks, r.Ready, r.Start, r.Stop) {
			if event != nil {
				err = errors.Join(err, event.Close())
			}
		}
	}
	t.threads.Wait()
	return err
}
