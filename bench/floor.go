package bench

import (
	"context"
	_ "embed" // for floor.cu
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/device"
)

//go:embed floor.cu
var floorText string

const (
	floorThreads   = 512
	floorUnitBytes = 16
)

// floorArguments is floor.cu's Arguments.
type floorArguments struct{ Source, Destination, RankStride, Units uint64 }

func floorSource(c collective, ranks int) device.KernelSource {
	sources, destinations := ranks, ranks
	switch c {
	case allGather, broadcast:
		sources = 1
	case reduceScatter, reduce:
		destinations = 1
	case allToAll:
		destinations = 0
	case allReduce:
	}
	text := fmt.Sprintf("#define SOURCES %d\n#define DESTINATIONS %d\n%s", sources, destinations, floorText)
	return device.KernelSource{Name: "floor_traffic", Text: text, Threads: floorThreads}
}

// openFloor adds the bounds: the floor at two widths, and on one GPU a copy.
func (s *sweep) openFloor(ctx context.Context, arenaBytes int) (err error) {
	c := collective(s.Collective)
	var devices []*device.Device
	var kernels []*device.Kernel
	for _, dev := range s.machine.ranks {
		loaded, err := (*device.Device)(dev).Load(ctx, device.Mapped, fmt.Sprintf("floor of %s on %d ranks", c, s.Ranks),
			func() []device.KernelSource { return []device.KernelSource{floorSource(c, s.Ranks)} })
		if err != nil {
			return fmt.Errorf("loading the floor kernel: %w", err)
		}
		devices, kernels = append(devices, (*device.Device)(dev)), append(kernels, loaded[0])
	}
	if s.floorHeap, err = device.NewHeap(ctx, devices, device.Mode{Transport: device.Mapped}); err != nil {
		return err
	}
	var buffers [2][]device.Buffer
	for i := range buffers {
		if buffers[i], err = s.floorHeap.Alloc(device.Uint8, arenaBytes); err != nil {
			return fmt.Errorf("allocating the floor's buffers: %w", err)
		}
	}
	arenas := make([]arena, s.Ranks)
	for rank := range arenas {
		arenas[rank].raw = bufferPair{send: cftdev.Buffer(buffers[0][rank]), receive: cftdev.Buffer(buffers[1][rank])}
	}
	add := func(name string, l library) {
		s.addDriver(name, &driver{team: s.team, library: l, arenas: slices.Clone(arenas), independent: true})
	}
	add(subjectFloor+"1x", floor{heap: s.floorHeap, kernels: kernels, ctas: s.MaxCTAs})
	add(subjectFloor+"2x", floor{heap: s.floorHeap, kernels: kernels, ctas: 2 * s.MaxCTAs})
	if len(s.machine.devices) == 1 { // between GPUs the floor crosses links, and a copy does not
		add(subjectCopy, deviceCopy{arenas: arenas})
	}
	return nil
}

// floor launches floor.cu. It is a bound on a collective's time, not a collective.
type floor struct {
	heap    *device.Heap
	kernels []*device.Kernel // by rank
	ctas    int
}

func (f floor) enqueue(r *rank, w *workload, dst, src cftdev.Buffer) error {
	_, from, srcFound := f.heap.Locate(device.Buffer(src), r.index)
	_, to, dstFound := f.heap.Locate(device.Buffer(dst), r.index)
	if !srcFound || !dstFound {
		return errors.New("the floor's buffers are not in its heap")
	}
	endpoints := f.heap.Endpoints()
	args := floorShare(w, r.index, floorArguments{
		Source: endpoints.Base + uint64(from), Destination: endpoints.Base + uint64(to), RankStride: 1 << endpoints.Shift,
	})
	encoded, err := binary.Append(nil, binary.LittleEndian, args)
	if err != nil {
		return err
	}
	return (*device.Stream)(r.stream).Launch(&device.Launch{
		Kernel: f.kernels[r.index], Threads: floorThreads, Args: encoded,
		CTAs: min(f.ctas, max(1, divideUp(int(args.Units), floorThreads))),
		// In a long kernel the early CTAs of the next one would only take room.
		Overlap: w.bytes() < largeBytes,
	})
}

// floorShare turns the addresses of rank 0's buffers into a rank's arguments. It
// rounds a ragged end up to a unit, which the slot has room for.
func floorShare(w *workload, rank int, args floorArguments) floorArguments {
	units := divideUp(w.bytes(), floorUnitBytes)
	first, end := units*rank/w.Ranks, units*(rank+1)/w.Ranks
	fromShare, toShare := uint64(first*floorUnitBytes), uint64(first*floorUnitBytes)
	switch own := uint64(rank) * args.RankStride; w.Collective {
	case allGather:
		fromShare = own
	case reduceScatter, allToAll:
		toShare = own
	case broadcast:
		fromShare += uint64(w.Root) * args.RankStride
	case reduce:
		toShare += uint64(w.Root) * args.RankStride
	case allReduce:
	}
	args.Source += fromShare
	args.Destination += toShare
	args.Units = uint64(end - first)
	return args
}

func (floor) wait(ctx context.Context, r *rank) error { return r.stream.Sync(ctx) }

// deviceCopy has the driver move a rank's share of the collective's traffic.
type deviceCopy struct{ arenas []arena }

func (c deviceCopy) enqueue(r *rank, w *workload, _, _ cftdev.Buffer) error {
	bytes, raw := w.traffic()/w.Ranks/2, c.arenas[r.index].raw
	return cftdev.Copy(r.stream, raw.receive.Slice(0, bytes), raw.send.Slice(0, bytes))
}

func (deviceCopy) wait(ctx context.Context, r *rank) error { return r.stream.Sync(ctx) }
