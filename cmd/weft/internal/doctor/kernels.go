package doctor

import (
	"context"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/cmd/weft/internal/words"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/compile/kernelcache"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/device/gpu"
	"github.com/weft-gpu/weft/internal/selftest/exercise"
	"github.com/weft-gpu/weft/kernels"
)

// warming is a worker that fills the kernel cache, which takes no GPU, while the lower layers are examined.
type warming struct {
	transport device.Transport
	cancel    context.CancelFunc
	done      chan struct{}
	built     bool
}

// startBuilding does nothing where the kernels would not reach the other workers.
func (e *exam) startBuilding(ctx context.Context, t device.Transport) {
	e.warming.stop()
	e.warming = nil
	needless := slices.Contains(e.Skip, string(Operations)) && slices.Contains(e.Skip, string(Algorithms))
	if needless || e.obstacle != "" || e.nvrtc.Cache == "" || e.nvrtc.CacheProblem != "" || e.report.Environment["WEFT_MAPPED_PATH"] != "" {
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	w, r := &warming{transport: t, cancel: cancel, done: make(chan struct{})}, request{Probe: probeBuild, Archs: archsOf(e.gpus)}
	e.warming, r.Mode.Transport, r.Exercises = w, t, !slices.Contains(e.Skip, string(Operations))
	go func() {
		defer close(w.done)
		// Whatever goes wrong here is met again, and reported, when the kernels are loaded.
		a := e.ask(ctx, &e.compiler, r)
		w.built = a.ended()
	}()
}

func (w *warming) stop() {
	if w != nil {
		w.cancel()
		<-w.done
	}
}

// connected makes the communicator that operations and algorithms share, and reports on it the first time.
// If there is none, it adds an unknown check.
func (e *exam) connected(ctx context.Context, name string) bool {
	if !e.commMade && e.obstacle == "" {
		e.commMade = true
		e.add(e.makeCommunicator(ctx))
	}
	return !e.obstructed(name)
}

func (e *exam) makeCommunicator(ctx context.Context) Check {
	const name = "communicator"
	if e.warming != nil && e.warming.transport != e.team.Mode.Transport {
		e.startBuilding(ctx, e.team.Mode.Transport)
	}
	if e.warming != nil {
		<-e.warming.done
	}
	e.team.Built = e.warming != nil && e.warming.built || e.nvrtc.Known && e.nvrtc.Major == 0
	a := e.onDevices(ctx, request{Probe: probeCommunicator})
	if a.stopped != nil && e.warming != nil && !e.warming.built {
		a.during = "the compiling of the kernels"
	}
	if !a.ended() {
		e.obstacle = "there is no communicator"
		return a.setback(name, fixBug)
	}
	return Check{Name: name, Status: Pass, Summary: fmt.Sprintf("the kernels are loaded for %s on %v", words.Count(a.Ranks, "rank"), e.team.Mode)}
}

func (w *worker) build(ctx context.Context, r request, _ *outcome) error {
	w.begin(unhurried, "the compiling of the kernels")
	sources := kernels.Domain(r.Mode.Transport).Sources(0, 0) // A launch's shape is no part of the source.
	if r.Exercises {
		sources = append(exercise.Sources(), sources...) // The slowest to compile are among them.
	}
	for _, arch := range r.Archs {
		b := gpu.BuildFor(arch, r.Mode.Transport, gpu.Path{})
		if _, err := kernelcache.Build(ctx, b.Target, b.Kernels(sources)); err != nil {
			return err
		}
	}
	return nil
}

// loadingPace allows for compiling, unless there is none to do.
func (w *worker) loadingPace(t team) pace {
	if t.Built || !w.ranks[0].Info().GPU {
		return slow
	}
	return unhurried
}

// connect makes the communicator, unless this worker has it already.
func (w *worker) connect(ctx context.Context, r request, o *outcome) (err error) {
	if err := w.takeOver(ctx, r, o); err != nil || w.comms != nil {
		return err
	}
	w.begin(w.loadingPace(r.Team), "the making of a communicator")
	// A kernel gives up, and names the rank that it waited for, before the parent takes it for hung.
	w.comms, err = collectives.NewLocal(ctx, w.ranks, collectives.WithTransport(collectives.Transport(r.Team.Mode.Transport)),
		collectives.WithTimeout(r.Stall/2), collectives.WithGroupSize(exercise.SmallestGroup(len(w.ranks))))
	if err != nil {
		return err
	}
	info := w.comms[0].TransportInfo()
	got := device.Mode{Transport: device.Transport(info.Transport), Multicast: info.HardwareMulticast, Counted: info.HardwareCounting}
	if got != r.Team.Mode {
		return fmt.Errorf("it got %v, and the choice was %v a moment ago: %q", got, r.Team.Mode, info.Skipped)
	}
	for _, d := range w.ranks {
		s, err := d.NewStream()
		if err != nil {
			return err
		}
		w.streams = append(w.streams, s)
	}
	return nil
}
