package bench

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/procgroup"
)

// maxSingleCalls bounds the events that a rank holds.
const maxSingleCalls = 200

func (d *driver) time(ctx context.Context, m mode) (times []float64, err error) {
	ctx, cancel := procgroup.WithTimeout(ctx, d.w.Timeout)
	defer cancel()
	if m == rotating {
		if err := d.team.each(ctx, d.evict); err != nil {
			return nil, err
		}
	}
	err = d.team.besideCompute(ctx, cmp.Or(d.w.Timeout, computeLimit), func() (err error) {
		switch {
		case m == single:
			times, err = d.timeSingles(ctx)
		case m == onHost:
			times = make([]float64, 1)
			times[0], err = d.timeHost(ctx)
		case d.w.Blocking > 0:
			times, err = d.timeBlocking(ctx, m)
		default:
			times, err = d.timeLoop(ctx, m)
		}
		return err
	})
	switch {
	case err != nil:
		return nil, err
	case m == onHost:
		return pool(ctx, d.team, times, plus)
	case m == single:
		return pool(ctx, d.team, times, math.Max)
	}
	if times, err = pool(ctx, d.team, times, plus); err != nil {
		return nil, err
	}
	return []float64{d.w.average(times)}, nil
}

// average makes one time of every rank's. A thread of nccl-tests waits for all of its ranks.
func (w *workload) average(byRank []float64) float64 {
	var times []float64
	total := 0.0
	for ranks := range slices.Chunk(byRank, len(byRank)/max(w.Threads, 1)) {
		times, total = append(times, slices.Max(ranks)), total+slices.Max(ranks)
	}
	switch w.Average {
	case "first":
		return times[0]
	case "mean":
		return total / float64(len(times))
	case "min":
		return slices.Min(times)
	default:
		return slices.Max(times)
	}
}

// timeBlocking is timeLoop for a host that waits for each call.
func (d *driver) timeBlocking(ctx context.Context, m mode) ([]float64, error) {
	call := func(ctx context.Context, r *rank, m mode, first int) error {
		if err := d.enqueue(ctx, r, &loop{mode: m, calls: 1, first: first}); err != nil {
			return err
		}
		return d.library.wait(ctx, r)
	}
	if err := d.team.each(ctx, func(ctx context.Context, r *rank) error { return call(ctx, r, outOfPlace, 0) }); err != nil {
		return nil, err
	}
	stride := 1 // calls between two meetings
	if d.w.Blocking == meetNever {
		stride = d.w.Calls
	}
	times, resumed := make([]float64, d.w.Ranks), make([]time.Time, d.w.Ranks)
	for first := 0; first < d.w.Calls; first += stride {
		err := d.team.each(ctx, func(ctx context.Context, r *rank) (err error) {
			if first == 0 || d.w.Blocking != meetTimed {
				resumed[r.index] = time.Now()
			}
			for i := 0; i < stride && err == nil; i++ {
				err = call(ctx, r, m, first+i)
			}
			now := time.Now()
			times[r.index] += microseconds(now.Sub(resumed[r.index])) / float64(d.w.Calls)
			resumed[r.index] = now
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	return times, nil
}

// timeLoop returns each rank's microseconds per call, and 0 for those of other processes.
func (d *driver) timeLoop(ctx context.Context, m mode) ([]float64, error) {
	timed, leadIn, passes := d.loops[m], d.leadIns[m], max(d.w.Replays, 1)
	if m == rotating {
		// A second pass would find a small rotation in L2.
		leadIn, passes = d.leadIns[outOfPlace], 1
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
			return nil, err
		}
		begin = d.awaitNeighbours
	}
	times := make([]float64, d.w.Ranks)
	err := d.team.each(ctx, func(ctx context.Context, r *rank) error {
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
		elapsed, err := r.stop.Since(r.start)
		times[r.index] = microseconds(elapsed) / float64(passes*timed.calls)
		return err
	})
	return times, err
}

// timeSingles launches calls one by one with an event between them, and returns each call's
// microseconds on its slowest rank.
func (d *driver) timeSingles(ctx context.Context) ([]float64, error) {
	calls := min(d.w.Calls, maxSingleCalls)
	if err := d.team.each(ctx, func(_ context.Context, r *rank) error { return r.makeMarks(calls + 1) }); err != nil {
		return nil, err
	}
	err := d.team.each(ctx, func(ctx context.Context, r *rank) error {
		for _, mark := range r.marks[:calls+1] { // the first call is the lead-in
			if err := errors.Join(d.launch(ctx, r, d.loops[single]), r.stream.Record(mark)); err != nil {
				return err
			}
		}
		return d.library.wait(ctx, r)
	})
	if err != nil {
		return nil, err
	}
	times := make([]float64, calls)
	for _, r := range d.team.ranks {
		for call := range times {
			elapsed, err := r.marks[call+1].Since(r.marks[call])
			if err != nil {
				return nil, err
			}
			times[call] = max(times[call], microseconds(elapsed))
		}
	}
	return times, nil
}

func (d *driver) awaitNeighbours(_ context.Context, r *rank) error {
	for _, other := range d.team.ranksOn(r.device) {
		if other != r {
			if err := r.stream.WaitEvent(other.ready); err != nil {
				return err
			}
		}
	}
	return nil
}

// evict has the first rank of each device empty its L2.
func (d *driver) evict(ctx context.Context, r *rank) (err error) {
	if d.team.ranksOn(r.device)[0] != r {
		return nil
	}
	a, half := &d.arenas[r.slot], d.w.RotationBytes
	if a.eviction.Len() == 0 {
		if a.eviction, err = r.device.Alloc(cftdev.Uint8, 2*half); err != nil {
			return err
		}
	}
	return errors.Join(cftdev.Copy(r.stream, a.eviction.Slice(0, half), a.eviction.Slice(half, 2*half)), r.stream.Sync(ctx))
}
