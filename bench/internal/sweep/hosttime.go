package sweep

import (
	"context"
	"slices"
	"time"

	"github.com/weft-gpu/weft/bench/internal/probes"
	"github.com/weft-gpu/weft/bench/internal/report"
	"github.com/weft-gpu/weft/bench/internal/rig"
	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/device"
)

const (
	// maxHostCalls is far below the length of a stream's queue, so no call waits for room.
	maxHostCalls = 32
	// turnPatience ends a rank's wait for its turn, in case a library blocks until its peers call too.
	turnPatience = 200 * time.Millisecond
)

// timeHost returns this process's share of the mean of the host's microseconds in one enqueueing call. Its ranks
// take turns, since threads that enqueue together would time the driver's locks.
func (d *driver) timeHost(ctx context.Context) (float64, error) {
	ranks := len(d.team.Ranks)
	leadIn, timed := &loop{mode: report.OutOfPlace, calls: 1}, &loop{mode: report.OutOfPlace, calls: min(d.w.Calls, maxHostCalls)}
	turns := make([]chan struct{}, ranks+1)
	for i := range turns {
		turns[i] = make(chan struct{})
	}
	close(turns[0])
	elapsed := make([]time.Duration, ranks)
	err := d.team.Each(ctx, func(ctx context.Context, r *rig.Rank) error {
		defer close(turns[r.Slot+1])
		select {
		case <-turns[r.Slot]:
		case <-time.After(time.Duration(r.Slot) * turnPatience):
		}
		if err := d.enqueue(ctx, r, leadIn); err != nil {
			return err
		}
		began := time.Now()
		err := d.enqueue(ctx, r, timed)
		elapsed[r.Slot] = time.Since(began)
		if err == nil && d.team.Processes != nil { // Its message for the next step must not disturb a rank that is being timed.
			err = d.library.wait(ctx, r)
		}
		return err
	})
	if err != nil {
		return 0, err
	}
	var total time.Duration
	for _, spent := range elapsed {
		total += spent
	}
	return report.Microseconds(total) / float64(d.w.Ranks*timed.calls), d.team.Each(ctx, d.library.wait)
}

// bareLaunch queues an empty kernel through the binding that Weft uses, and does nothing else.
type bareLaunch []func() error // by slot

func (s *sweep) openBareLaunch(ctx context.Context) error {
	kernels, err := s.team.load(ctx, "empty kernel", probes.Empty())
	if err != nil {
		return err
	}
	launches := make(bareLaunch, len(s.team.Ranks))
	for i, r := range s.team.Ranks {
		if launches[i], err = (*device.Stream)(r.Stream).BareLaunch(kernels[i], make([]byte, 8)); err != nil {
			return err
		}
	}
	s.addDriver(report.SubjectLaunch, &driver{team: s.team, library: launches, arenas: slices.Clone(s.drivers[0].arenas)})
	return nil
}

func (l bareLaunch) enqueue(r *rig.Rank, _ *workload, _, _ cftdev.Buffer) error { return l[r.Slot]() }

func (bareLaunch) wait(ctx context.Context, r *rig.Rank) error { return r.Stream.Sync(ctx) }
