package bench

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

// rank is a thread with a stream of its own. If one thread drove several ranks, its launches would set the pace.
type rank struct {
	index, slot        int // among all ranks, and among this process's
	device             *cftdev.Device
	stream             *cftdev.Stream
	ready, start, stop *cftdev.Event
	marks              []*cftdev.Event // between single calls
	host               []byte          // receives the chunks that are checked
	work               chan func()
}

// crew is the ranks of this process. Its libraries take turns on the same
// streams, because a GPU has few hardware queues to spread streams over.
type crew struct {
	ranks     []*rank
	processes *procgroup.Group // reaches the teams of other processes, if there are any
	timeout   time.Duration    // of a wait for them
	threads   sync.WaitGroup
	// abort is called at the first failure, to free the ranks that still wait for the failed one.
	abort func(cause error)
}

// newCrew starts a rank on each device.
func newCrew(devices []*cftdev.Device, abort func(cause error)) (*crew, error) {
	t := &crew{abort: abort}
	for index, dev := range devices {
		r := &rank{index: index, slot: index, device: dev, work: make(chan func())}
		t.ranks = append(t.ranks, r)
		t.threads.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			for step := range r.work {
				step()
			}
		})
		if err := r.open(); err != nil {
			return nil, errors.Join(err, t.close())
		}
	}
	return t, nil
}

func (r *rank) open() (err error) {
	if r.stream, err = r.device.NewStream(); err != nil {
		return err
	}
	for _, event := range []**cftdev.Event{&r.ready, &r.start, &r.stop} {
		if *event, err = r.device.NewEvent(); err != nil {
			return err
		}
	}
	return nil
}

// makeMarks gives the rank at least so many marks.
func (r *rank) makeMarks(count int) error {
	for len(r.marks) < count {
		mark, err := r.device.NewEvent()
		if err != nil {
			return err
		}
		r.marks = append(r.marks, mark)
	}
	return nil
}

// each starts step on all ranks of all processes together. It waits for the ranks of this process, and returns
// their first failure.
func (t *crew) each(ctx context.Context, step func(context.Context, *rank) error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err := t.processes.Meet(ctx, t.timeout, "a step"); err != nil {
		return err
	}
	// Threads that wait for each other inside NCCL never see the context end.
	defer context.AfterFunc(ctx, func() { t.abort(context.Cause(ctx)) })()
	stepCtx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var arrived, finished sync.WaitGroup
	var failed sync.Once
	var failure error
	arrived.Add(len(t.ranks))
	finished.Add(len(t.ranks))
	for _, r := range t.ranks {
		r.work <- func() {
			defer finished.Done()
			arrived.Done()
			arrived.Wait()
			if err := step(stepCtx, r); err != nil {
				failed.Do(func() {
					if failure = context.Cause(stepCtx); failure == nil {
						failure = fmt.Errorf("rank %d: %w", r.index, err)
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

// close stops the threads and releases the streams and events.
func (t *crew) close() error {
	var err error
	for _, r := range t.ranks {
		close(r.work)
		if r.stream != nil {
			err = errors.Join(err, r.stream.Close())
		}
		for _, event := range append(r.marks, r.ready, r.start, r.stop) {
			if event != nil {
				err = errors.Join(err, event.Close())
			}
		}
	}
	t.threads.Wait()
	return err
}
