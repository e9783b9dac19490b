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

// prebuild fills the kernel cache in the background while the lower layers are examined. It needs no GPU.
type prebuild struct {
	mode   device.Mode // only what the kernels depend on
	cancel context.CancelFunc
	done   chan struct{}
	built  bool
}

// startBuilding starts a prebuild, unless no layer needs the kernels or other workers would not find them in the cache.
func (e *exam) startBuilding(ctx context.Context, mode device.Mode) {
	e.prebuild.stop()
	e.prebuild = nil
	needless := slices.Contains(e.Skip, string(Operations)) && slices.Contains(e.Skip, string(Algorithms))
	if needless || e.blocker != "" || e.nvrtc.Cache == "" || e.nvrtc.CacheProblem != "" || e.report.Environment["WEFT_MAPPED_PATH"] != "" {
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	w, r := &prebuild{mode: mode, cancel: cancel, done: make(chan struct{})}, request{Probe: probeBuild, Archs: archsOf(e.gpus)}
	e.prebuild, r.Mode, r.Exercises = w, mode, !slices.Contains(e.Skip, string(Operations))
	go func() {
		defer close(w.done)
		// Any error here happens again when the kernels are loaded, and is reported then.
		a := e.ask(ctx, &e.compiler, r)
		w.built = a.ended()
	}()
}

func (w *prebuild) stop() {
	if w != nil {
		w.cancel()
		<-w.done
	}
}

// connected makes the communicator that operations and algorithms share, and reports on it the first time.
// If there is none, it adds an unknown check.
func (e *exam) connected(ctx context.Context, name string) bool {
	if !e.commMade && e.blocker == "" {
		e.commMade = true
		e.add(e.makeCommunicator(ctx))
	}
	return !e.reportBlocked(name)
}

func (e *exam) makeCommunicator(ctx context.Context) Check {
	const name = "communicator"
	if mode := (device.Mode{Transport: e.state.Mode.Transport, PCIe: e.state.Mode.PCIe}); e.prebuild != nil && e.prebuild.mode != mode {
		e.startBuilding(ctx, mode)
	}
	if e.prebuild != nil {
		<-e.prebuild.done
	}
	e.state.Built = e.prebuild != nil && e.prebuild.built || e.nvrtc.Known && e.nvrtc.Major == 0
	a := e.onDevices(ctx, request{Probe: probeCommunicator})
	if a.stopped != nil && e.prebuild != nil && !e.prebuild.built {
		a.during = "the compiling of the kernels"
	}
	if !a.ended() {
		e.blocker = "there is no communicator"
		return a.incompleteCheck(name, fixBug)
	}
	return Check{Name: name, Status: Pass, Summary: fmt.Sprintf("the kernels are loaded for %s on %v", words.Count(a.Ranks, "rank"), e.state.Mode)}
}

func (w *worker) build(ctx context.Context, r request, _ *outcome) error {
	w.begin(unlimited, "the compiling of the kernels")
	sources := device.InMode(r.Mode, kernels.Domain(r.Mode.Transport).Sources(0, 0)) // A launch's shape is no part of the source.
	if r.Exercises {
		sources = append(exercise.Sources(), sources...) // Start these first, since they include the slowest.
	}
	for _, arch := range r.Archs {
		b := gpu.BuildFor(arch, r.Mode.Transport, gpu.Path{})
		if _, err := kernelcache.Build(ctx, b.Target, b.Kernels(sources)); err != nil {
			return err
		}
	}
	return nil
}

// loadingPace sets no time limit if loading may have to compile.
func (w *worker) loadingPace(t rankState) pace {
	if t.Built || !w.ranks[0].Info().GPU {
		return slow
	}
	return unlimited
}

// connect makes the communicator, unless this worker has it already.
func (w *worker) connect(ctx context.Context, r request, o *outcome) error {
	if err := w.prepare(ctx, r, o); err != nil || w.comms != nil {
		return err
	}
	if err := w.open(ctx, r, collectives.WithGroupSize(exercise.SmallestGroup(len(w.ranks)))); err != nil {
		return err
	}
	info := w.comms[0].TransportInfo()
	got := device.Mode{
		Transport: device.Transport(info.Transport), Multicast: info.HardwareMulticast, Counted: info.HardwareCounting,
		Host: info.HostMemory, PCIe: info.PCIe,
	}
	if got != r.State.Mode {
		return fmt.Errorf("it got %v, and the choice was %v a moment ago: %q", got, r.State.Mode, info.Skipped)
	}
	return nil
}

// open makes a communicator of the worker's ranks, and a stream for each.
func (w *worker) open(ctx context.Context, r request, options ...collectives.Option) (err error) {
	w.begin(w.loadingPace(r.State), "the making of a communicator")
	// A kernel must time out, and name the rank that it waited for, before the parent kills the worker as hung.
	options = append(options, collectives.WithTransport(collectives.Transport(r.State.Mode.Transport)), collectives.WithTimeout(r.Stall/2))
	if w.comms, err = collectives.NewLocal(ctx, w.ranks, options...); err != nil {
		return err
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
