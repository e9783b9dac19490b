package collectives_test

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// playedMark tells a child that has played its rank from one that was skipped.
const playedMark = "played to the end"

// process is a child's side of a job.
type process struct {
	collectives.Job
	t       *testing.T
	answers *json.Decoder
}

// playIfChild plays this process's rank and ends the test, unless this is the parent.
func playIfChild(t *testing.T, play func(*process)) {
	t.Helper()
	if !isChild() {
		return
	}
	p := &process{Job: collectives.FromEnv(), t: t, answers: json.NewDecoder(os.Stdin)}
	require.NoError(t, p.Err())
	play(p)
	t.Skipf("%v %s", p.Job, playedMark)
}

// run is t.Run for a part that the rest depends on.
func (p *process) run(name string, part func(*process)) {
	if !p.t.Run(name, func(t *testing.T) { part(&process{p.Job, t, p.answers}) }) {
		p.t.FailNow()
	}
}

// gather returns every process's line, by way of the parent, so it owes nothing to Weft.
func (p *process) gather(line string) (all []string) {
	p.t.Helper()
	made(fmt.Fprintln(os.Stdout, gatherPrefix+line))(p.t)
	require.NoError(p.t, p.answers.Decode(&all))
	return all
}

// meet waits for the other processes.
func (p *process) meet() { p.gather("") }

func (p *process) requireAlike(what, own string) {
	p.t.Helper()
	all := p.gather(own)
	require.Equal(p.t, slices.Repeat([]string{own}, len(all)), all, "the processes differ in %s", what)
}

// note leaves a line for runProcesses to return.
func (*process) note(line string) { _, _ = fmt.Fprintln(os.Stdout, notePrefix+line) }

// another returns a part in a further job, which has a name.
func (*process) another(name string, rank, size int) collectives.Job {
	return collectives.AtAddress(rank, size, os.Getenv("WEFT_ADDR")+"-"+name, "")
}

func (p *process) tryJoin(ctx context.Context, job collectives.Job, options ...collectives.Option) (*collectives.Comm, error) {
	return collectives.Join(ctx, testdev.Shared(p.t), job, teamOptions(job.Size(), options...)...)
}

func (p *process) join(job collectives.Job, options ...collectives.Option) *team {
	p.t.Helper()
	return p.teamOf(made(p.tryJoin(p.t.Context(), job, options...))(p.t))
}

// teamOf returns a team whose other ranks are in other processes.
func (p *process) teamOf(c *collectives.Comm) *team {
	p.t.Helper()
	comms := make([]*collectives.Comm, c.Size())
	comms[c.Rank()] = c
	tm := teamOf(p.t, comms)
	tm.process = p
	return tm
}

// rank returns the first rank that is in this process.
func (tm *team) rank() int {
	return slices.IndexFunc(tm.comms, func(c *collectives.Comm) bool { return c != nil })
}

func (tm *team) comm() *collectives.Comm { return tm.comms[tm.rank()] }

// verify is trial.verify for a process that has only its own output, in a team of all processes.
func (p *process) verify(tr trial, outputs, inputs [][]byte) error {
	if tr.collective == plan.AllReduce {
		p.requireAlike(fmt.Sprint("the bits of ", tr), fmt.Sprintf("%x", sha256.Sum256(outputs[p.Rank()])))
		if p.Rank() > 0 {
			return nil
		}
	}
	return tr.verify(outputs, inputs)
}

func requirePrompt(t *testing.T, what string, do func()) {
	t.Helper()
	began := time.Now()
	do()
	require.Less(t, time.Since(began), patience/2, what)
}

// meeting learns from Join's log that the ranks have found each other and proved themselves.
type meeting struct {
	over atomic.Bool
	// then, if set, is called at that moment.
	then func()
}

func (m *meeting) Write(line []byte) (int, error) {
	if strings.Contains(string(line), "msg=joined") {
		m.over.Store(true)
		if m.then != nil {
			m.then()
		}
	}
	return len(line), nil
}

func (m *meeting) option() collectives.Option {
	return collectives.WithLogger(slog.New(slog.NewTextHandler(m, &slog.HandlerOptions{Level: slog.LevelDebug})))
}
