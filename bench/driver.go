package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weft-gpu/weft/cftdev"
)

// subject is a library that is being measured, here or in a worker process. Its
// device is idle whenever a method returns nil.
type subject interface {
	// prepare warms up, checks and captures a workload. It returns the wrong
	// elements of each mode that it checked.
	prepare(ctx context.Context, w workload) (map[mode]int, error)
	// time runs one repeat of the prepared workload, and returns the slowest
	// rank's microseconds per call.
	time(ctx context.Context, m mode) (float64, error)
}

// driver is the one measuring loop that every library goes through. Each step
// ends on all ranks before the next begins, because capturing, freeing and
// loading can block behind a kernel that waits for a peer.
type driver struct {
	team    *team
	library library
	arenas  []arena
	// independent says that the library's ranks never wait for each other.
	independent bool

	w      *workload
	loops  map[mode]*loop
	rounds uint64 // seeds the data of the next check
}

// arena is a rank's memory, as bytes and as the workload's elements.
type arena struct {
	raw, typed bufferPair
	eviction   cftdev.Buffer // copying one half to the other empties L2
}

type bufferPair struct{ send, receive cftdev.Buffer }

// loop is a run of calls, with a graph per rank once it is captured.
type loop struct {
	mode   mode
	calls  int
	graphs []*cftdev.Graph
}

func newDriver(ctx context.Context, t *team, l library, alloc allocator, arenaBytes int) (*driver, error) {
	d := &driver{team: t, library: l, arenas: make([]arena, len(t.ranks))}
	return d, t.each(ctx, func(ctx context.Context, r *rank) (err error) {
		raw := &d.arenas[r.index].raw
		if raw.send, err = alloc(ctx, r, arenaBytes); err != nil {
			return err
		}
		raw.receive, err = alloc(ctx, r, arenaBytes)
		return err
	})
}

// place returns a call's buffers, laid out in place as NCCL requires.
func (p bufferPair) place(w *workload, rank int, m mode, slot int) (dst, src cftdev.Buffer) {
	size := w.dtype.Size()
	cut := func(b cftdev.Buffer, first, count int) cftdev.Buffer {
		from, unit := slot*w.slotBytes()+(w.Unalign+first)*size, b.DType().Size()
		return b.Slice(from/unit, (from+count*size)/unit)
	}
	in, out := w.counts()
	switch {
	case m != inPlace:
		return cut(p.receive, 0, out), cut(p.send, 0, in)
	case w.Collective == allGather:
		return cut(p.receive, 0, out), cut(p.receive, rank*in, in)
	case w.Collective == reduceScatter:
		return cut(p.receive, rank*out, out), cut(p.receive, 0, in)
	default:
		return cut(p.receive, 0, out), cut(p.receive, 0, in)
	}
}

func (w *workload) withTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	if w.Timeout == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeoutCause(ctx, w.Timeout, fmt.Errorf("not done within --timeout (%s)", w.Timeout))
}

func (d *driver) prepare(ctx context.Context, w workload) (map[mode]int, error) {
	if err := d.close(); err != nil {
		return nil, err
	}
	d.w, d.loops = &w, map[mode]*loop{}
	if err := d.warmUp(ctx); err != nil {
		return nil, err
	}
	wrong := map[mode]int{}
	for _, m := range w.Modes {
		if m != rotating && w.Checks > 0 {
			n, err := d.check(ctx, m)
			if err != nil {
				return nil, err
			}
			wrong[m] = n
		}
		d.loops[m] = &loop{mode: m, calls: w.Calls}
		if err := d.capture(ctx, d.loops[m]); err != nil {
			return nil, err
		}
	}
	return wrong, nil
}

func (d *driver) warmUp(ctx context.Context) error {
	ctx, cancel := d.w.withTimeout(ctx)
	defer cancel()
	p := newPattern(d.w, 0)
	err := d.team.each(ctx, func(ctx context.Context, r *rank) error {
		a := &d.arenas[r.index]
		var sendErr, receiveErr error
		a.typed.send, sendErr = retype(r, a.raw.send, d.w.dtype)
		a.typed.receive, receiveErr = retype(r, a.raw.receive, d.w.dtype)
		return errors.Join(sendErr, receiveErr,
			fill(r, a.raw.send.Slice(0, d.w.arenaBytes()), p.inputs[r.index]), r.stream.Sync(ctx))
	})
	if err != nil {
		return err
	}
	warmup := &loop{mode: outOfPlace, calls: d.w.Warmup}
	if d.w.Replays > 0 {
		// NCCL connects and loads kernels in a first call, which a capture would defer.
		warmup.calls = max(warmup.calls, 1)
	}
	return d.team.each(ctx, func(ctx context.Context, r *rank) error {
		if err := d.enqueue(ctx, r, warmup); err != nil {
			return err
		}
		return d.library.wait(ctx, r)
	})
}

func retype(r *rank, raw cftdev.Buffer, t cftdev.DType) (cftdev.Buffer, error) {
	return r.device.WrapBuffer(raw.Ptr(), t, raw.Len()/t.Size())
}

// capture records l as graphs, if the workload is replayed.
func (d *driver) capture(ctx context.Context, l *loop) error {
	if d.w.Replays == 0 {
		return nil
	}
	l.graphs = make([]*cftdev.Graph, len(d.team.ranks))
	return d.team.each(ctx, func(ctx context.Context, r *rank) (err error) {
		l.graphs[r.index], err = r.stream.Capture(func() error { return d.enqueue(ctx, r, l) })
		return err
	})
}

func (d *driver) enqueue(ctx context.Context, r *rank, l *loop) error {
	buffers := d.arenas[r.index].typed
	dst, src := buffers.place(d.w, r.index, l.mode, 0)
	for call := range l.calls {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if l.mode == rotating {
			dst, src = buffers.place(d.w, r.index, l.mode, 1+call%d.w.rotatingSlots())
		}
		if err := d.library.enqueue(r, d.w, dst, src); err != nil {
			return err
		}
	}
	return nil
}

func (d *driver) launch(ctx context.Context, r *rank, l *loop) error {
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case l.graphs != nil:
		return l.graphs[r.index].Launch(r.stream)
	default:
		return d.enqueue(ctx, r, l)
	}
}

func (d *driver) time(ctx context.Context, m mode) (float64, error) {
	ctx, cancel := d.w.withTimeout(ctx)
	defer cancel()
	timed, leadIn, passes := d.loops[m], d.loops[m], max(d.w.Replays, 1)
	if m == rotating {
		// A second pass would find a small rotation in L2.
		leadIn, passes = d.loops[outOfPlace], 1
		if err := d.team.each(ctx, d.evict); err != nil {
			return 0, err
		}
	}
	if leadIn.graphs == nil {
		leadIn = &loop{mode: leadIn.mode, calls: 1}
	}

	// The untimed lead-in brings the ranks into step on the device, so that the
	// host's skew falls before the start event.
	begin := func(ctx context.Context, r *rank) error { return d.launch(ctx, r, leadIn) }
	if d.independent && d.w.bytes() >= largeBytes {
		// A rank that started late would have the memory system to itself for a while.
		err := d.team.each(ctx, func(ctx context.Context, r *rank) error {
			return errors.Join(d.launch(ctx, r, leadIn), r.stream.Record(r.ready))
		})
		if err != nil {
			return 0, err
		}
		begin = d.awaitNeighbours
	}
	elapsed := make([]time.Duration, len(d.team.ranks))
	err := d.team.each(ctx, func(ctx context.Context, r *rank) (err error) {
		if err := errors.Join(begin(ctx, r), r.stream.Record(r.start)); err != nil {
			return err
		}
		for range passes {
			if err := d.launch(ctx, r, timed); err != nil {
				return err
			}
		}
		if err := errors.Join(r.stream.Record(r.stop), d.library.wait(ctx, r)); err != nil {
			return err
		}
		elapsed[r.index], err = r.stop.Since(r.start)
		return err
	})
	return slices.Max(elapsed).Seconds() * 1e6 / float64(passes*timed.calls), err
}

func (d *driver) awaitNeighbours(_ context.Context, r *rank) error {
	for _, other := range d.team.ranks {
		if other != r && other.device == r.device {
			if err := r.stream.WaitEvent(other.ready); err != nil {
				return err
			}
		}
	}
	return nil
}

func (d *driver) evict(ctx context.Context, r *rank) (err error) {
	a, half := &d.arenas[r.index], d.w.RotationBytes
	if a.eviction.Len() == 0 {
		if a.eviction, err = r.device.Alloc(cftdev.Uint8, 2*half); err != nil {
			return err
		}
	}
	return errors.Join(cftdev.Copy(r.stream, a.eviction.Slice(0, half), a.eviction.Slice(half, 2*half)), r.stream.Sync(ctx))
}

// close releases the graphs of the prepared workload.
func (d *driver) close() error {
	var err error
	for _, l := range d.loops {
		err = errors.Join(err, l.close())
	}
	d.loops = nil
	return err
}

func (l *loop) close() error {
	var err error
	for _, graph := range l.graphs {
		if graph != nil {
			err = errors.Join(err, graph.Close())
		}
	}
	return err
}
