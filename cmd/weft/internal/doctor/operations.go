package doctor

import (
	"context"
	"errors"

	"github.com/weft-gpu/weft/internal/selftest/exercise"
)

// A handoff or a barrier repeats this often. A GPU needs more rounds, since a missing fence rarely shows.
const gpuRounds, cpuRounds = 100, 5

const noOwnAccess = "not run: it needs access to a rank's own endpoint, which these GPUs lack"

func (e *exam) operations(ctx context.Context) {
	if !e.connected(ctx, string(Operations)) {
		return
	}
	if e.choice.Mode.Host {
		e.add(Check{Name: string(Operations), Status: Unknown, Summary: "not run: they need windows, and the ranks meet in host memory"})
		return
	}
	if !e.choice.OwnAccess {
		e.add(Check{Name: string(Operations), Status: Unknown, Summary: noOwnAccess})
		return
	}
	for i, suite := range exercise.Suites {
		a := e.onDevices(ctx, request{Probe: probeOperations, Suite: i})
		if a.NoCompiler {
			// Bundles leave these kernels out, because they would add over half to every program's bundle.
			e.add(Check{
				Name: string(Operations), Status: Unknown, Fix: "Install NVRTC, or name it with WEFT_NVRTC_LIB.",
				Summary: "not run: a bundle holds only the kernels that programs use, and there is no NVRTC to build these",
			})
			return
		}
		e.add(a.judgeCases(suite.Name, "operation"))
	}
}

func (w *worker) runSuite(ctx context.Context, r request, o *outcome) error {
	if err := w.connect(ctx, r, o); err != nil {
		return err
	}
	rounds := cpuRounds
	if w.ranks[0].Info().GPU {
		rounds = gpuRounds
	}
	w.begin(w.loadingPace(r.State), "the loading of the operations' kernels")
	rig, err := exercise.NewRig(ctx, w.comms, w.streams, rounds)
	if err != nil {
		return err
	}
	return errors.Join(w.runCases(ctx, exercise.Suites[r.Suite].Cases(rig)), rig.Close())
}
