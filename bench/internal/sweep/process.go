package sweep

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"time"

	"github.com/weft-gpu/weft/bench/internal/report"
	"github.com/weft-gpu/weft/internal/job/worker"
)

// exitGrace is how long a worker may take to exit when it is told to.
const exitGrace = 10 * time.Second

// process is the parent's end of a worker. Any failure ends the worker, so that
// a hung kernel does not slow down what is measured next.
type process struct {
	*worker.Process[request, reply]
}

func startProcess(commandLine, environment []string) (*process, error) {
	command := exec.Command(commandLine[0], commandLine[1:]...)
	command.Env, command.Stdout, command.Stderr = environment, os.Stderr, os.Stderr
	p, err := worker.Start[request, reply](command)
	return &process{p}, err
}

func (p *process) prepare(ctx context.Context, w workload) (map[report.Mode]int, error) {
	answer, err := p.ask(ctx, request{Prepare: &w})
	return answer.Wrong, err
}

func (p *process) time(ctx context.Context, m report.Mode) ([]float64, error) {
	answer, err := p.ask(ctx, request{Time: m})
	return answer.Microseconds, err
}

func (p *process) ask(ctx context.Context, next request) (reply, error) {
	p.Send(next)
	answer, err := p.Receive(ctx)
	if crash, ok := errors.AsType[*worker.CrashError](err); ok {
		err = fmt.Errorf("the worker process died (%s)", crash.Status)
	} else if answer.Error != "" {
		err = errors.New(answer.Error)
	}
	if err != nil {
		p.end(0)
	}
	return answer, err
}

// end kills the worker after grace, and returns when it has released the GPU.
func (p *process) end(grace time.Duration) {
	p.Stop(context.Background(), grace)
	p.Wait()
}
