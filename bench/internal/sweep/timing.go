package sweep

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/weft-gpu/weft/bench/internal/params"
	"github.com/weft-gpu/weft/bench/internal/report"
	"github.com/weft-gpu/weft/bench/internal/rig"
	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/procgroup"
)

// maxSingleCalls bounds the events that a rank holds.
const maxSingleCalls = 200

func (d *driver) time(ctx context.Context, m report.Mode) (times []float64, err error) {
	ctx, cancel := procgroup.WithTimeout(ctx, d.w.Timeout)
	defer cancel()
	if m == report.Rotating {
		if err := d.team.Each(ctx, d.evict); err != nil {
			return nil, err
		}
	}
	err = d.team.besideCompute(ctx, cmp.Or(d.w.Timeout, computeLimit), func() (err error) {
		switch {
		case m == report.Single:
			times, err = d.timeSingles(ctx)
		case m == report.OnHost:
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
	case m == report.OnHost:
		return pool(ctx, d.team, times, plus)
	case m == report.Single:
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
func (d *driver) timeBlocking(ctx context.Context, m report.Mode) ([]float64, error) {
	call := func(ctx context.Context, r *rig.Rank, m report.Mode, first int) error {
		if err := d.enqueue(ctx, r, &loop{mode: m, calls: 1, first: first}); err != nil {
			return err
		}
		return d.library.wait(ctx, r)
	}
	if err := d.team.Each(ctx, func(ctx context.Context, r *rig.Rank) error { return call(ctx, r, report.OutOfPlace, 0) }); err != nil {
		return nil, err
	}
	stride := 1 // calls between two meetings
	if d.w.Blocking == params.MeetNever {
		stride = d.w.Calls
	}
	times, resumed := make([]float64, d.w.Ranks), make([]time.Time, d.w.Ranks)
	for first := 0; first < d.w.Calls; first += stride {
		err := d.team.Each(ctx, func(ctx context.Context, r *rig.Rank) (err error) {
			if first == 0 || d.w.Blocking != params.MeetTimed {
				resumed[r.Index] = time.Now()
			}
			for i := 0; i < stride && err == nil; i++ {
				err = call(ctx, r, m, first+i)
			}
			now := time.Now()
			times[r.Index] += report.Microseconds(now.Sub(resumed[r.Index])) / float64(d.w.Calls)
			resumed[r.Index] = now
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	return times, nil
}

// timeLoop returns each rank's microseconds per call, and 0 for those of other processes.
func (d *driver) timeLoop(ctx context.Context, m report.Mode) ([]float64, error) {
	timed, leadIn, passes := d.loops[m], d.leadIns[m], max(d.w.Replays, 1)
	if m == report.Rotating {
		// A second pass would find a small rotation in L2.
		leadIn, passes = d.leadIns[report.OutOfPlace], 1
	}

	// The untimed lead-in brings the ranks into step on the device, so that the
	// host's skew falls before the start event.
	begin := func(ctx context.Context, r *rig.Rank) error { return d.launch(ctx, r, leadIn) }
	if d.independent && d.w.bytes() >= params.LargeBytes {
		// A rank that started late would have the memory system to itself for a while.
		err := d.team.Each(ctx, func(ctx context.Context, r *rig.Rank) error {
			return errors.Join(d.launch(ctx, r, leadIn), r.Stream.Record(r.Ready))
		})
		if err != nil {
			return nil, err
		}
		begin = d.awaitNeighbours
	}
	times := make([]float64, d.w.Ranks)
	err := d.team.Each(ctx, func(ctx context.Context, r *rig.Rank) error {
		if err := errors.Join(begin(ctx, r), r.Stream.Record(r.Start)); err != nil {
			return err
		}
		for range passes {
			if err := d.launch(ctx, r, timed); err != nil {
				return err
			}
		}
		if err := errors.Join(r.Stream.Record(r.Stop), d.library.wait(ctx, r)); err != nil {
			return err
		}
		elapsed, err := r.Stop.Since(r.Start)
		times[r.Index] = report.Microseconds(elapsed) / float64(passes*timed.calls)
		return err
	})
	return times, err
}

// timeSingles launches calls one by one with an event between them, and returns each call's
// microseconds on its slowest rank.
func (d *driver) timeSingles(ctx context.Context) ([]float64, error) {
	calls := min(d.w.Calls, maxSingleCalls)
	if err := d.team.Each(ctx, func(_ context.Context, r *rig.Rank) error { return r.MakeMarks(calls + 1) }); err != nil {
		return nil, err
	}
	err := d.team.Each(ctx, func(ctx context.Context, r *rig.Rank) error {
		for _, mark := range r.Marks[:calls+1] { // the first call is the lead-in
			if err := errors.Join(d.launch(ctx, r, d.loops[report.Single]), r.Stream.Record(mark)); err != nil {
				return err
			}
		}
		return d.library.wait(ctx, r)
	})
	if err != nil {
		return nil, err
	}
	times := make([]float64, calls)
	for _, r := range d.team.Ranks {
		for call := range times {
			elapsed, err := r.Marks[call+1].Since(r.Marks[call])
			if err != nil {
				return nil, err
			}
			times[call] = max(times[call], report.Microseconds(elapsed))
		}
	}
	return times, nil
}

func (d *driver) awaitNeighbours(_ context.Context, r *rig.Rank) error {
	for _, other := range d.team.ranksOn(r.Device) {
		if other != r {
			if err := r.Stream.WaitEvent(other.Ready); err != nil {
				return err
			}
		}
	}
	return nil
}

// evict has the first rank of each device empty its L2.
func (d *driver) evict(ctx context.Context, r *rig.Rank) (err error) {
	if d.team.ranksOn(r.Device)[0] != r {
		return nil
	}
	a, half := &d.arenas[r.Slot], d.w.RotationBytes
	if a.eviction.Len() == 0 {
		if a.eviction, err = r.Device.Alloc(cftdev.Uint8, 2*half); err != nil {
			return err
		}
	}
	return errors.Join(cftdev.Copy(r.Stream, a.eviction.Slice(0, half), a.eviction.Slice(half, 2*half)), r.Stream.Sync(ctx))
}
