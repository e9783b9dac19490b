package doctor

import (
	"context"
	"errors"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/compile/kernelcache"
	jobworker "github.com/weft-gpu/weft/internal/job/worker"
	"github.com/weft-gpu/weft/internal/selftest/exercise"
	"github.com/weft-gpu/weft/internal/sys/cuda"
	"github.com/weft-gpu/weft/topology"
)

// worker runs probes in a child process. It frees nothing: closing a device waits for kernels that may never end.
type worker struct {
	send     func(message)
	discover func(visible []string) (*topology.Snapshot, error)

	ranks   []*cftdev.Device
	comms   []*collectives.Comm
	streams []*cftdev.Stream
	arenas  []arena
}

// Serve runs probes for the [Run] that started this process. It returns when that Run ends or dies, even if
// a probe hangs. The process must then exit, which releases the GPUs.
func Serve() error { return serve(topology.Discover) }

func serve(discover func([]string) (*topology.Snapshot, error)) error {
	w := &worker{discover: discover}
	return jobworker.Serve(func(r request, send func(message)) {
		w.send = send
		send(message{Done: w.handle(context.Background(), r)})
	})
}

func (w *worker) handle(ctx context.Context, r request) *outcome {
	run := map[probe]func(context.Context, request, *outcome) error{
		probeDriver: w.readDriver, probeCompiler: w.readCompiler, probeNCCL: w.readNCCL, probeTopology: w.readTopology,
		probeDevices: w.openDevices, probeIMEX: w.tryIMEX, probeMode: w.tryMode, probeChoice: w.choose, probeP2P: w.measureP2P,
		probeBuild: w.build, probeCommunicator: w.connect, probeOperations: w.runSuite, probeAlgorithm: w.runAlgorithm,
		probeHelper: w.tryHelper, probeGroups: w.runGroups, probeLargeTeam: w.runLargeTeam,
	}[r.Probe]
	o := &outcome{}
	if err := run(ctx, r, o); err != nil {
		o.Error, o.NoCompiler = err.Error(), errors.Is(err, kernelcache.ErrNoCompiler)
		if failure, ok := errors.AsType[*cuda.Error](err); ok {
			o.Status = failure.Status
		}
	}
	return o
}

// begin tells the parent of an operation before it can crash or hang.
func (w *worker) begin(p pace, operation string) { w.send(message{Doing: operation, Pace: p}) }

func (w *worker) beginCase(name string) { w.send(message{Doing: name, Pace: quick, Case: true}) }

// runCases goes on past a wrong result, since the pattern of them says most about the cause.
func (w *worker) runCases(ctx context.Context, cases []exercise.Case) error {
	for _, c := range cases {
		w.beginCase(c.Name)
		if err := c.Run(ctx); errors.Is(err, exercise.ErrWrong) {
			w.send(message{Wrong: err.Error()})
		} else if err != nil {
			return err
		}
	}
	return nil
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}
