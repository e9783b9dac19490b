package sweep

import (
	"context"
	"errors"

	"github.com/weft-gpu/weft/bench/internal/params"
	"github.com/weft-gpu/weft/bench/internal/probes"
	"github.com/weft-gpu/weft/bench/internal/rig"
	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/device"
)

// touchCTAsPerSM leave room for the calls of ranks that share the GPU.
const touchCTAsPerSM = 2

func (d *driver) loadBetween(ctx context.Context) (err error) {
	switch d.w.Between {
	case params.BetweenEmpty:
		d.between, err = d.team.load(ctx, "empty kernel", probes.Empty())
	case params.BetweenOverlap:
		for _, r := range d.team.Ranks {
			err = errors.Join(err, r.Stream.SetOverlap(true))
		}
		if err == nil {
			d.between, err = d.team.load(ctx, "overlapping kernel", probes.Overlapping())
		}
	case params.BetweenData:
		d.between, err = d.team.load(ctx, "kernel between calls", probes.Touch())
	}
	return err
}

// enqueueBetween launches the kernel that comes before a call, if any.
func (d *driver) enqueueBetween(r *rig.Rank, dst, src cftdev.Buffer) error {
	if d.w.Between == "" {
		return nil
	}
	launch := device.Launch{Kernel: d.between[r.Slot], CTAs: 1, Threads: 1, Args: make([]byte, 8), Overlap: d.w.Between == params.BetweenOverlap}
	if d.w.Between == params.BetweenData {
		var args probes.TouchArgs
		args.Input, args.InputUnits = wholeUnits(src)
		args.Output, args.OutputUnits = wholeUnits(dst)
		launch.Args = probes.Bytes(&args)
		if info := r.Device.Info(); info.GPU {
			most := touchCTAsPerSM * info.Multiprocessors / len(d.team.ranksOn(r.Device))
			wanted := divideUp(int(max(args.InputUnits, args.OutputUnits)), probes.TouchThreads)
			launch.CTAs, launch.Threads = max(1, min(most, wanted)), probes.TouchThreads
		}
	}
	return (*device.Stream)(r.Stream).Launch(&launch)
}

// wholeUnits returns the aligned units that lie within a buffer.
func wholeUnits(b cftdev.Buffer) (first device.Ptr, units uint64) {
	start := divideUp(int(b.Ptr()), probes.UnitBytes)
	end := (int(b.Ptr()) + b.Len()*b.DType().Size()) / probes.UnitBytes
	return device.Ptr(start * probes.UnitBytes), uint64(max(0, end-start))
}
