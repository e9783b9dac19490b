// Package measure times the tuner's trials on a communicator, and checks their results.
package measure

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/collectives/internal/health"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/job/agree"
	"github.com/weft-gpu/weft/internal/selftest/readback"
	"github.com/weft-gpu/weft/internal/selftest/reference"
	"github.com/weft-gpu/weft/tuning"
)

const (
	// A graph holds enough calls to hide its own start, until together they move graphBytes.
	maxGraphCalls, maxHostGraphCalls = 24, 4
	graphBytes, hostGraphBytes       = 256 << 20, 4 << 20

	leadInBarriers, hostLeadInBarriers = 32, 2
)

// Rank is one of the communicator's ranks in this process.
type Rank struct {
	*health.Rank
	Alloc   func(ctx context.Context, t cftdev.DType, n int) (cftdev.Buffer, error)
	Barrier func(s *cftdev.Stream) error
	// Enqueue makes a trial's call with exactly its choice.
	Enqueue func(s *cftdev.Stream, t tuning.Trial, op engine.Op, dst, src cftdev.Buffer) error

	slot        int // its index among the local ranks
	checker     *readback.Checker
	stream      *cftdev.Stream
	start, stop *cftdev.Event
	// arenas holds bytes, for each kind of buffer that has been needed. typed is the latest trial's part of one.
	arenas map[tuning.Buffers]bufferPair
	typed  bufferPair
}

type bufferPair struct{ dst, src cftdev.Buffer }

// TrialRunner drives the local ranks from one goroutine, in step with the TrialRunners of the other processes.
type TrialRunner struct {
	ranks    []*Rank
	size     int // the ranks of all processes
	gpu      bool
	maxBytes int
	// random draws the patterns, and so must be drawn from alike in every process.
	random *rand.Rand
	// leadIn is a run of barriers, untimed. It begins when the last rank does, and lasts until that rank has
	// queued its timed graph, so the host's skew falls before the start events.
	leadIn []*cftdev.Graph
	// cleanUps free the streams, events and buffers.
	cleanUps []func() error

	// These belong to the case and size of the latest trial.
	trial   tuning.Trial
	op      engine.Op
	pattern *reference.Pattern
	graphs  map[tuning.Choice][]*cftdev.Graph
}

// NewTrialRunner prepares the local ranks of a communicator of the given size for trials of up to maxBytes.
func NewTrialRunner(ctx context.Context, ranks []*Rank, size int, maxBytes int64) (*TrialRunner, error) {
	t := &TrialRunner{
		ranks: ranks, size: size, gpu: ranks[0].Device.Info().GPU, maxBytes: max(int(maxBytes), 16*size),
		random: rand.New(rand.NewPCG(1, 2)), graphs: map[tuning.Choice][]*cftdev.Graph{},
	}
	for slot, r := range ranks {
		r.slot, r.arenas = slot, map[tuning.Buffers]bufferPair{}
	}
	barriers := hostLeadInBarriers
	if t.gpu {
		barriers = leadInBarriers
	}
	err := t.each(ctx, func(r *Rank) error { return t.open(ctx, r) })
	if err == nil {
		t.leadIn, err = t.capture(ctx, barriers, func(r *Rank) error { return r.Barrier(r.stream) })
	}
	if err != nil {
		return nil, errors.Join(err, t.Close())
	}
	return t, nil
}

func (t *TrialRunner) open(ctx context.Context, r *Rank) (err error) {
	d := (*cftdev.Device)(r.Device)
	if r.stream, err = d.NewStream(); err != nil {
		return err
	}
	t.cleanUps = append(t.cleanUps, r.stream.Close)
	// A model's kernels come between its calls, so those do not overlap.
	if err := r.stream.SetOverlap(false); err != nil {
		return err
	}
	if r.checker, err = readback.New(ctx, (*device.Stream)(r.stream), t.maxBytes); err != nil {
		return err
	}
	t.cleanUps = append(t.cleanUps, r.checker.Close)
	for _, event := range []**cftdev.Event{&r.start, &r.stop} {
		if *event, err = d.NewEvent(); err != nil {
			return err
		}
		t.cleanUps = append(t.cleanUps, (*event).Close)
	}
	return nil
}

// Close frees what the runner has made. It needs no other process.
func (t *TrialRunner) Close() error {
	err := errors.Join(t.dropGraphs(), closeGraphs(t.leadIn))
	for _, cleanUp := range slices.Backward(t.cleanUps) {
		err = errors.Join(err, cleanUp())
	}
	return err
}

func (t *TrialRunner) dropGraphs() error {
	defer clear(t.graphs)
	return closeGraphs(slices.Concat(slices.Collect(maps.Values(t.graphs))...))
}

func closeGraphs(graphs []*cftdev.Graph) (err error) {
	for _, g := range graphs {
		err = errors.Join(err, g.Close())
	}
	return err
}

// Gather is agree.Gather among a communicator's processes, of which there may be just one. It ignores the end of ctx,
// which only one process may have seen; the communicator's timeout bounds the wait.
func Gather[T any](ctx context.Context, r *health.Rank, topic string, value T, own error) (all []T, err error) {
	if r.Group.Monitor == nil {
		return []T{value}, own
	}
	err = r.CollectiveStep(context.WithoutCancel(ctx), topic, func(ctx context.Context) (err error) {
		all, err = agree.Gather(ctx, r.Group.Monitor, topic, value, own)
		return err
	})
	if own != nil && !errors.Is(err, own) {
		return nil, own
	}
	return all, err
}

// Agree returns an error in every process if one passes it.
func (t *TrialRunner) Agree(ctx context.Context, own error) error {
	_, err := Gather(ctx, t.ranks[0].Rank, "a step of tuning", struct{}{}, own)
	return err
}

// each runs a step on the ranks of every process. The step must not leave a kernel waiting.
func (t *TrialRunner) each(ctx context.Context, step func(*Rank) error) error {
	return t.Agree(ctx, t.eachLocal(step))
}

func (t *TrialRunner) eachLocal(step func(*Rank) error) error {
	for _, r := range t.ranks {
		if err := step(r); err != nil && r.Group.Monitor != nil {
			return err // Gather names the rank.
		} else if err != nil {
			return fmt.Errorf("rank %d: %w", r.Index, err)
		}
	}
	return nil
}

// run queues work on every rank and waits for it. It ignores the end of ctx, since returning early would leave replays
// running beside the caller's next calls; the communicator's timeout bounds the wait.
func (t *TrialRunner) run(ctx context.Context, enqueue func(*Rank) error) error {
	err := t.eachLocal(enqueue)
	if err != nil {
		t.ranks[0].Abort("called Abort", err) // The ranks that have begun would wait for the rest.
	}
	ctx = context.WithoutCancel(ctx)
	return t.Agree(ctx, errors.Join(err, t.eachLocal(func(r *Rank) error { return r.Wait(ctx, (*device.Stream)(r.stream)) })))
}

// Measure is the search's Subject.Measure.
func (t *TrialRunner) Measure(ctx context.Context, trial tuning.Trial) (float64, error) {
	if err := t.prepare(ctx, trial); err != nil {
		return 0, err
	}
	calls, graphs := t.graphCalls(), t.graphs[trial.Choice]
	if graphs == nil {
		err := t.check(ctx)
		if err == nil {
			graphs, err = t.capture(ctx, calls, t.enqueue)
		}
		if err != nil {
			return 0, err
		}
		t.graphs[trial.Choice] = graphs
	}
	err := t.run(ctx, func(r *Rank) error {
		err := t.leadIn[r.slot].Launch(r.stream)
		if err == nil && calls > 1 { // The mailboxes should be in the cache, if they fit.
			err = t.enqueue(r)
		}
		return errors.Join(err, r.stream.Record(r.start), graphs[r.slot].Launch(r.stream), r.stream.Record(r.stop))
	})
	if err != nil {
		return 0, err
	}
	slowest := time.Nanosecond
	err = t.eachLocal(func(r *Rank) error {
		elapsed, err := r.stop.Since(r.start)
		slowest = max(slowest, elapsed)
		return err
	})
	all, err := Gather(ctx, t.ranks[0].Rank, "pooling a timing", slowest, err)
	if err != nil {
		return 0, err
	}
	return slices.Max(all).Seconds() * 1e6 / float64(calls), nil
}

func (t *TrialRunner) graphCalls() int {
	bytes := t.trial.Bytes * int64(t.size)
	if t.gpu {
		return int(min(max(graphBytes/bytes, 1), maxGraphCalls))
	}
	return int(min(max(hostGraphBytes/bytes, 1), maxHostGraphCalls))
}

func (t *TrialRunner) capture(ctx context.Context, calls int, enqueue func(*Rank) error) (graphs []*cftdev.Graph, err error) {
	err = t.each(ctx, func(r *Rank) error {
		g, err := r.stream.Capture(func() (err error) {
			for i := 0; i < calls && err == nil; i++ {
				err = enqueue(r)
			}
			return err
		})
		if err == nil {
			graphs = append(graphs, g)
		}
		return err
	})
	if err != nil {
		return nil, errors.Join(err, closeGraphs(graphs))
	}
	return graphs, nil
}

func (t *TrialRunner) enqueue(r *Rank) error {
	return r.Enqueue(r.stream, t.trial, t.op, r.typed.dst, r.typed.src)
}

// prepare makes and fills the buffers for a trial, unless the previous trial's will do.
func (t *TrialRunner) prepare(ctx context.Context, trial tuning.Trial) error {
	before := t.trial
	if t.trial = trial; trial.Case == before.Case && trial.Bytes == before.Bytes {
		return nil
	}
	if err := t.Agree(ctx, t.dropGraphs()); err != nil {
		return err
	}
	call := engine.Typical(trial.Case, trial.Bytes, t.size, trial.Choice.CTAs)
	if trial.Case != before.Case {
		// One pattern of a whole period serves every size.
		c := reference.Call{Collective: call.Collective, DType: call.DType, Ranks: t.size, Count: reference.ShortPeriod}
		if t.op = call.Op; t.op == engine.Max {
			c.Op = reference.Max
		}
		t.pattern = reference.Draw(c, reference.ShortPeriod, t.random)
		ctx := context.WithoutCancel(ctx) // Every rank must make the same allocations.
		if err := t.each(ctx, func(r *Rank) error { return t.fillArena(ctx, r) }); err != nil {
			return err
		}
	}
	t.pattern.Count = int(call.Count)
	in, out := t.pattern.Counts()
	return t.each(ctx, func(r *Rank) error {
		a := r.arenas[trial.Buffers]
		dst, dstErr := r.Device.WrapBuffer(device.Ptr(a.dst.Ptr()), call.DType, out)
		src, srcErr := r.Device.WrapBuffer(device.Ptr(a.src.Ptr()), call.DType, in)
		r.typed = bufferPair{cftdev.Buffer(dst), cftdev.Buffer(src)}
		return cmp.Or(dstErr, srcErr)
	})
}

func (t *TrialRunner) fillArena(ctx context.Context, r *Rank) (err error) {
	kind := t.trial.Buffers
	a := r.arenas[kind]
	defer func() { r.arenas[kind] = a }()
	for _, b := range []*cftdev.Buffer{&a.dst, &a.src} {
		switch {
		case b.Len() > 0:
			continue
		case kind == tuning.Symmetric:
			*b, err = r.Alloc(ctx, cftdev.Uint8, t.maxBytes)
		default:
			*b, err = (*cftdev.Device)(r.Device).Alloc(cftdev.Uint8, t.maxBytes)
		}
		if err != nil {
			return fmt.Errorf("%w; tune smaller sizes", err)
		}
		t.cleanUps = append(t.cleanUps, b.Free)
	}
	return reference.Fill((*device.Stream)(r.stream), device.Buffer(a.src), t.pattern.Inputs[r.Index])
}
