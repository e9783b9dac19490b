package bench

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/procgroup"
	"github.com/weft-gpu/weft/internal/selftest/reference"
)

// rank is a thread with a stream of its own. One thread driving several ranks
// would measure the launcher.
type rank struct {
	index, slot        int // among all ranks, and among this process's
	device             *cftdev.Device
	stream             *cftdev.Stream
	ready, start, stop *cftdev.Event
	marks              []*cftdev.Event // between single calls
	repeats            *repeatCounter  // nil if no output is long
	host               []byte          // receives the chunks that are checked
	work               chan func()
}

// team is the ranks of this process. Its libraries take turns on the same
// streams, because a GPU has few hardware queues to spread streams over.
type team struct {
	ranks     []*rank
	processes *procgroup.Group // reaches the teams of other processes, if there are any
	timeout   time.Duration    // of a wait for them
	threads   sync.WaitGroup
	patterns  reference.Cache
	compute   []*computeLoad // by device, if repeats run beside one
	// abort hears of a failure while other ranks may still wait for the failed one.
	abort func(cause error)
}

func newTeam(devices []*cftdev.Device, abort func(cause error)) (*team, error) {
	t := &team{abort: abort}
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

func (t *team) ranksOn(dev *cftdev.Device) (ranks []*rank) {
	for _, r := range t.ranks {
		if r.device == dev {
			ranks = append(ranks, r)
		}
	}
	return ranks
}

// load returns one of the benchmark's own kernels for each rank. No kernel may be waiting.
func (t *team) load(ctx context.Context, name string, source device.KernelSource) (kernels []*device.Kernel, err error) {
	for _, r := range t.ranks {
		dev := (*device.Device)(r.device)
		loaded, err := dev.Load(ctx, dev.Plain(), name, func() []device.KernelSource { return []device.KernelSource{source} })
		if err != nil {
			return nil, fmt.Errorf("loading the %s: %w", name, err)
		}
		kernels = append(kernels, loaded[0])
	}
	return kernels, nil
}

// each releases step on all threads together, in every process, waits for this one's, and returns the first failure.
func (t *team) each(ctx context.Context, step func(context.Context, *rank) error) error {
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

// pool combines each of this process's figures with the other processes'. The device must be idle.
func pool[T int | float64](ctx context.Context, t *team, own []T, combine func(a, b T) T) ([]T, error) {
	all, err := procgroup.Gather(ctx, t.processes, "pooling figures", own)
	if err != nil {
		return nil, err
	}
	for _, theirs := range all[1:] {
		if len(theirs) != len(all[0]) {
			return nil, fmt.Errorf("one process has %d figures, and another %d", len(all[0]), len(theirs))
		}
		for i, figure := range theirs {
			all[0][i] = combine(all[0][i], figure)
		}
	}
	return all[0], nil
}

func plus[T int | float64](a, b T) T { return a + b }

// close stops the threads and releases the streams and events.
func (t *team) close() error {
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
	for _, load := range t.compute {
		err = errors.Join(err, load.stream.Close())
	}
	t.threads.Wait()
	return err
}
