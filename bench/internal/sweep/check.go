package sweep

import (
	"context"
	"errors"

	"github.com/weft-gpu/weft/bench/internal/probes"
	"github.com/weft-gpu/weft/bench/internal/report"
	"github.com/weft-gpu/weft/bench/internal/rig"
	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/procgroup"
	"github.com/weft-gpu/weft/internal/selftest/reference"
)

// chunkBytes bounds the host memory that a rank checks with.
const chunkBytes = 4 << 20

// check makes one call per round on fresh data, in the launch mode that is
// timed, and counts the wrong elements of all ranks. It makes a single call
// because a second one could repair the first one's output.
func (d *driver) check(ctx context.Context, m report.Mode) (wrong int, err error) {
	once := &loop{mode: m, calls: 1}
	defer func() { err = errors.Join(err, once.close()) }()
	if err := d.capture(ctx, once); err != nil {
		return 0, err
	}
	for range d.w.Checks {
		d.rounds++
		n, err := d.checkRound(ctx, once, d.trial(m, d.rounds))
		if err != nil {
			return 0, err
		}
		wrong += n
	}
	return wrong, nil
}

// trial is the data of one checked call, on a rank's raw arena.
type trial interface {
	// stage writes the inputs and poisons the output.
	stage(r *rig.Rank, raw bufferPair, m report.Mode) error
	verify(ctx context.Context, r *rig.Rank, raw bufferPair, m report.Mode) (wrong int, err error)
}

// pattern is the trial of a plain collective.
type pattern struct {
	*reference.Pattern
	w       *workload
	repeats []*repeatCounter
}

func (d *driver) trial(m report.Mode, round uint64) trial {
	if d.w.Norm != "" {
		return d.normPattern(round)
	}
	call := d.w.Call
	call.InPlace = m == report.InPlace
	return pattern{d.team.patterns.Get(call, d.w.Seed, round), d.w, d.team.repeats}
}

func (p pattern) stage(r *rig.Rank, raw bufferPair, m report.Mode) error {
	dst, src := raw.place(p.w, r.Index, m, 0)
	return errors.Join(fill(r, dst, reference.Poison()), fill(r, src, p.Inputs[r.Index]))
}

func (p pattern) verify(ctx context.Context, r *rig.Rank, raw bufferPair, m report.Mode) (wrong int, err error) {
	dst, _ := raw.place(p.w, r.Index, m, 0)
	for part, size := 0, p.Count*p.DType.Size(); part*size < dst.Len(); part++ {
		n, err := p.countWrong(ctx, r, dst.Slice(part*size, (part+1)*size), p.Tile(r.Index, part))
		if err != nil {
			return 0, err
		}
		wrong += n
	}
	return wrong, nil
}

func (d *driver) checkRound(ctx context.Context, once *loop, p trial) (int, error) {
	ctx, cancel := procgroup.WithTimeout(ctx, d.w.Timeout)
	defer cancel()
	wrong := make([]int, len(d.team.Ranks))
	for _, step := range []func(context.Context, *rig.Rank) error{
		func(ctx context.Context, r *rig.Rank) error {
			if err := p.stage(r, d.arenas[r.Slot].raw, once.mode); err != nil {
				return err
			}
			return r.Stream.Sync(ctx)
		},
		func(ctx context.Context, r *rig.Rank) error {
			if err := d.launch(ctx, r, once); err != nil {
				return err
			}
			return d.library.wait(ctx, r)
		},
		func(ctx context.Context, r *rig.Rank) (err error) {
			wrong[r.Slot], err = p.verify(ctx, r, d.arenas[r.Slot].raw, once.mode)
			return err
		},
	} {
		if err := d.team.Each(ctx, step); err != nil {
			return 0, err
		}
	}
	total := 0
	for _, n := range wrong {
		total += n
	}
	totals, err := pool(ctx, d.team, []int{total}, plus)
	if err != nil {
		return 0, err
	}
	return totals[0], nil
}

func fill(r *rig.Rank, dst cftdev.Buffer, tile []byte) error {
	return reference.Fill((*device.Stream)(r.Stream), device.Buffer(dst), tile)
}

// countWrong counts the elements of data that differ from a repeating tile.
func (p pattern) countWrong(ctx context.Context, r *rig.Rank, data cftdev.Buffer, tile []byte) (int, error) {
	count := func(chunk []byte, _ int) int { return p.CountWrong(chunk, tile) }
	// Data that repeats itself exactly is right if its first tile is, so the rest need not cross the bus.
	if p.repeats != nil && data.Len() > chunkBytes {
		periodic, err := p.repeats[r.Slot].holds(r, data, len(tile))
		if err != nil {
			return 0, err
		}
		if n, err := countOnHost(ctx, r, data.Slice(0, len(tile)), len(tile), count); err != nil || periodic && n == 0 {
			return 0, err
		}
	}
	return countOnHost(ctx, r, data, len(tile), count)
}

// countOnHost downloads data in chunks that are whole multiples of a unit, and adds up their counts.
func countOnHost(ctx context.Context, r *rig.Rank, data cftdev.Buffer, unit int, count func(chunk []byte, at int) int) (wrong int, err error) {
	step := chunkBytes / unit * unit
	if need := min(step, data.Len()); len(r.Host) < need {
		r.Host = make([]byte, need)
	}
	for at := 0; at < data.Len(); at += step {
		if ctx.Err() != nil {
			return 0, context.Cause(ctx)
		}
		chunk := r.Host[:min(step, data.Len()-at)]
		if err := cftdev.Download(r.Stream, chunk, data.Slice(at, at+len(chunk))); err != nil {
			return 0, err
		}
		wrong += count(chunk, at)
	}
	return wrong, nil
}

// repeatCounter finds out on the device whether a buffer repeats itself.
type repeatCounter struct {
	kernel  *device.Kernel
	matches cftdev.Buffer
}

func (t *team) addRepeatCounters(ctx context.Context) error {
	kernels, err := t.load(ctx, "repeat counter", probes.Repeats())
	if err != nil {
		return err
	}
	for i, r := range t.Ranks {
		matches, err := r.Device.Alloc(cftdev.Int64, 1)
		if err != nil {
			return err
		}
		t.repeats = append(t.repeats, &repeatCounter{kernels[i], matches})
	}
	return nil
}

// holds says whether every byte of data equals the one a period before.
func (c *repeatCounter) holds(r *rig.Rank, data cftdev.Buffer, period int) (bool, error) {
	args := probes.RepeatsArgs{
		Data: device.Ptr(data.Ptr()), Matches: device.Ptr(c.matches.Ptr()), Bytes: uint64(data.Len()), Period: uint64(period),
	}
	launch := device.Launch{Kernel: c.kernel, CTAs: 1, Threads: 1, Args: probes.Bytes(&args)}
	if info := r.Device.Info(); info.GPU {
		launch.CTAs, launch.Threads = 4*info.Multiprocessors, probes.RepeatsThreads
	}
	matches := []int64{0}
	err := errors.Join(cftdev.Upload(r.Stream, c.matches, matches), (*device.Stream)(r.Stream).Launch(&launch),
		cftdev.Download(r.Stream, matches, c.matches))
	return matches[0] == int64(data.Len()-period), err
}
