package doctor

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	jobworker "github.com/weft-gpu/weft/internal/job/worker"
)

var errHung = errors.New("the worker process hung")

// child is a worker process with a role. It is started on demand, and again after a probe that goes wrong.
type child struct {
	role    string
	process *jobworker.Process[request, message] // nil until the next probe
	began   time.Time
	probes  []string
	records []WorkerRecord // of the processes that have ended
}

// ask runs a probe. If that goes wrong it stops the worker, whose contexts may be dead or busy.
func (c *child) ask(ctx context.Context, arguments []string, r request) (a answer) {
	if a.stopped = context.Cause(ctx); a.stopped != nil {
		return a
	}
	if c.process == nil {
		command := jobworker.Self(arguments...)
		command.Env = workerEnvironment()
		process, err := jobworker.Start[request, message](command)
		if err != nil {
			a.stopped = fmt.Errorf("a worker process cannot be started: %w", err)
			return a
		}
		c.process, c.began, c.probes = process, time.Now(), nil
	}
	c.probes = append(c.probes, string(r.Probe))
	c.process.Send(r)

	for limit := r.Stall * time.Duration(slow); ; {
		m, err := c.receive(ctx, limit)
		switch {
		case err != nil:
			if _, crashed := errors.AsType[*jobworker.CrashError](err); crashed || errors.Is(err, errHung) {
				a.crash = err.Error()
			} else {
				a.stopped = err
			}
			c.stop()
			return a
		case m.Done != nil:
			if a.outcome = *m.Done; a.Error != "" {
				c.stop()
			}
			return a
		case m.Doing != "":
			limit = r.Stall * time.Duration(m.Pace)
		}
		a.note(m)
	}
}

// receive kills a worker that is silent for limit, unless that is 0.
func (c *child) receive(ctx context.Context, limit time.Duration) (message, error) {
	if limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, limit, fmt.Errorf("%w, and was killed after %v", errHung, limit))
		defer cancel()
	}
	return c.process.Receive(ctx)
}

// stop ends the process, if there is one, and records it for the report.
func (c *child) stop() {
	if c.process == nil {
		return
	}
	exit := c.process.Stop(context.Background(), jobworker.Grace)
	lines := strings.FieldsFunc(strings.ReplaceAll(exit.Output, "\t", "    "), func(r rune) bool { return r == '\n' })
	c.process, c.records = nil, append(c.records, WorkerRecord{
		Role: c.role, Probes: c.probes, Exit: exit.Status, Seconds: seconds(time.Since(c.began)), Output: escapeAll(lines),
	})
}
