package sweep

import (
	"context"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/bench/internal/params"
	"github.com/weft-gpu/weft/bench/internal/probes"
	"github.com/weft-gpu/weft/bench/internal/report"
	"github.com/weft-gpu/weft/bench/internal/rig"
	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/device"
)

// floorShape returns how many ranks a rank of the floor reads and writes. With no destinations it writes what it read
// side by side in its own output.
func floorShape(c plan.Collective, ranks int) (sources, destinations int) {
	in, out := c.Input(), c.Output()
	if in.PerRank && out.PerRank {
		return ranks, 0
	}
	sources, destinations = 1, ranks
	if c.Reduces() {
		sources = ranks
	}
	if in.PerRank || out.RootOnly {
		destinations = 1
	}
	return sources, destinations
}

// openFloor adds the bounds: the floor, on a GPU at two widths, and on one device a copy.
func (s *sweep) openFloor(ctx context.Context, arenaBytes int) (err error) {
	if s.Collective == params.RMSNorm {
		s.openNormBounds()
		return nil
	}
	if s.results.Transport.HostMemory {
		return s.openHostCopies(arenaBytes)
	}
	f := floor{threads: probes.FloorThreads}
	for _, benchmark := range s.Names {
		c, name := params.CollectiveOf(benchmark), fmt.Sprintf("floor of %s on %d ranks", benchmark, s.Ranks)
		if f.kernels[c], err = s.team.load(ctx, name, probes.Floor(floorShape(c, s.Ranks))); err != nil {
			return err
		}
	}
	// On one device the bounds borrow Weft's buffers, which every check fills anew.
	arenas, oneDevice := s.drivers[0].arenas, len(s.machine.Devices) == 1
	if oneDevice {
		for _, a := range arenas {
			f.send, f.receive = append(f.send, device.Ptr(a.raw.send.Ptr())), append(f.receive, device.Ptr(a.raw.receive.Ptr()))
		}
	} else if arenas, err = s.mapFloor(ctx, &f, arenaBytes); err != nil {
		return fmt.Errorf("allocating the floor's buffers: %w", err)
	}
	add := func(name string, l library) {
		s.addDriver(name, &driver{team: s.team, library: l, arenas: slices.Clone(arenas), independent: true})
	}
	if s.machine.GPU() {
		add(report.SubjectFloor+"1x", f.withCTAs(s.MaxCTAs))
		add(report.SubjectFloor+"2x", f.withCTAs(2*s.MaxCTAs))
	} else {
		f.threads = 1
		add(report.SubjectFloor+"1x", f.withCTAs(1))
	}
	if oneDevice { // between GPUs the floor crosses links, and a copy does not
		add(report.SubjectCopy, deviceCopy{arenas: arenas})
	}
	return nil
}

// mapFloor gives f buffers that every GPU can reach.
func (s *sweep) mapFloor(ctx context.Context, f *floor, arenaBytes int) (_ []arena, err error) {
	var devices []*device.Device
	for _, dev := range s.machine.Ranks {
		devices = append(devices, (*device.Device)(dev))
	}
	if s.floorHeap, err = device.NewHeap(ctx, devices, device.Mode{Transport: device.Mapped}); err != nil {
		return nil, err
	}
	var buffers [2][]device.Buffer
	for i := range buffers {
		if buffers[i], err = s.floorHeap.Alloc(device.Uint8, arenaBytes); err != nil {
			return nil, err
		}
	}
	endpoints, arenas := s.floorHeap.Endpoints(), make([]arena, s.Ranks)
	for rank := range arenas {
		address := func(b device.Buffer) device.Ptr {
			_, offset, _ := s.floorHeap.Locate(b, rank)
			return device.Ptr(endpoints.Base + uint64(rank)<<endpoints.Shift + uint64(offset))
		}
		send, receive := buffers[0][rank], buffers[1][rank]
		arenas[rank].raw = bufferPair{send: cftdev.Buffer(send), receive: cftdev.Buffer(receive)}
		f.send, f.receive = append(f.send, address(send)), append(f.receive, address(receive))
	}
	return arenas, nil
}

// floor launches floor.cu. It is a bound on a collective's time, not a collective.
type floor struct {
	kernels       [plan.CollectiveLimit][]*device.Kernel // by collective and rank
	send, receive []device.Ptr                           // each rank's arena, as every rank reaches it
	ctas, threads int
}

func (f floor) withCTAs(ctas int) *floor {
	f.ctas = ctas
	return &f
}

// enqueue runs only out of place and aligned, where each buffer is at the start of its arena.
func (f *floor) enqueue(r *rig.Rank, w *workload, _, _ cftdev.Buffer) error {
	args := f.share(w, r.Index)
	return (*device.Stream)(r.Stream).Launch(&device.Launch{
		Kernel: f.kernels[w.Collective][r.Slot], Threads: f.threads, Args: probes.Bytes(&args),
		CTAs: min(f.ctas, max(1, divideUp(int(args.Units), f.threads))),
		// Beside a long kernel, the next one's early CTAs would only occupy SMs.
		Overlap: w.bytes() < params.LargeBytes,
	})
}

// share returns a rank's arguments. It rounds a ragged end up to a unit, which the slot has room for.
func (f *floor) share(w *workload, rank int) probes.FloorArgs {
	units := divideUp(w.bytes(), probes.UnitBytes)
	first, end := units*rank/w.Ranks, units*(rank+1)/w.Ranks
	sources, destinations := floorShape(w.Collective, w.Ranks)
	args := probes.FloorArgs{Units: uint64(end - first), SourceCount: uint32(sources), DestinationCount: uint32(destinations)}
	share := device.Ptr(first * probes.UnitBytes)
	for peer := range w.Ranks {
		args.Sources[peer], args.Destinations[peer] = f.send[peer]+share, f.receive[peer]+share
	}
	in, out := w.Collective.Input(), w.Collective.Output()
	if in.RootOnly {
		args.Sources[0] = args.Sources[w.Root]
	} else if out.PerRank && !in.PerRank { // The share is the rank's whole input.
		args.Sources[0] = f.send[rank]
	}
	if out.RootOnly {
		args.Destinations[0] = args.Destinations[w.Root]
	} else if in.PerRank {
		args.Destinations[0] = f.receive[rank]
	}
	return args
}

func (*floor) wait(ctx context.Context, r *rig.Rank) error { return r.Stream.Sync(ctx) }

// deviceCopy has the driver move a rank's share of the collective's traffic.
type deviceCopy struct{ arenas []arena }

func (c deviceCopy) enqueue(r *rig.Rank, w *workload, _, _ cftdev.Buffer) error {
	bytes, raw := w.traffic()/w.Ranks/2, c.arenas[r.Slot].raw
	return cftdev.Copy(r.Stream, raw.receive.Slice(0, bytes), raw.send.Slice(0, bytes))
}

func (deviceCopy) wait(ctx context.Context, r *rig.Rank) error { return r.Stream.Sync(ctx) }
