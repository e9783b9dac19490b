// Package procgroup keeps the processes of "weft bench" and "weft tune" in step under a launcher. It has connections of
// its own, so it works before there is a communicator and after one has failed.
package procgroup

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/weft-gpu/weft/internal/job/agree"
	"github.com/weft-gpu/weft/internal/job/launch"
	"github.com/weft-gpu/weft/internal/job/rendezvous"
	"github.com/weft-gpu/weft/internal/sys/version"
)

const (
	// patience bounds the wait for a process that is alive but does not come.
	patience = 5 * time.Minute
	// refusalPatience is shorter, since the user is waiting to correct a command line.
	refusalPatience = 30 * time.Second

	failureTopic    = "failure"
	maxFailureRunes = 4000
)

// Group is this process's connection to the others of its job. A nil Group is a process that works alone.
type Group struct {
	group *rendezvous.Group
	job   launch.Job
}

type contextKey struct{}

// peerError is another process's failure, which names that process.
type peerError string

func (e peerError) Error() string { return string(e) }

// reportedError is an error that the other processes already know of, or cannot be sent.
type reportedError struct{ error }

func (e reportedError) Unwrap() error { return e.error }

// Run calls work, with a Group if a launcher started several processes. If one of them fails or dies, the others'
// contexts end with that cause, and Run returns an error in all. A Run inside work gets the same Group.
func Run(ctx context.Context, work func(context.Context, *Group) error) error {
	if c, inside := ctx.Value(contextKey{}).(*Group); inside {
		return work(ctx, c)
	}
	job, err := launch.FromEnv(os.Getenv)
	if errors.Is(err, launch.ErrNoLauncher) || err == nil && job.Size == 1 {
		return work(ctx, nil)
	}
	if err == nil {
		err = runIn(ctx, job, work)
	}
	if err != nil {
		return reportedError{err}
	}
	return nil
}

// Refuse passes on an error that came before Run, so that the other processes do not wait for this one.
func Refuse(ctx context.Context, reason error) {
	if _, reported := errors.AsType[reportedError](reason); reported {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, refusalPatience)
	defer cancel()
	_ = Run(ctx, func(context.Context, *Group) error { return reason }) // The caller reports reason.
}

func runIn(ctx context.Context, job launch.Job, work func(context.Context, *Group) error) error {
	ctx = rendezvous.WarnOfWaits(ctx, nil)
	joinCtx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	config := job.Rendezvous()
	config.Settings = []rendezvous.Setting{{Name: "Weft's version", Value: version.Module()}}
	group, err := rendezvous.Join(joinCtx, config)
	if err != nil {
		return fmt.Errorf("joining the job of %s: %w", job.Launcher, err)
	}
	defer func() { _ = group.Close() }() // It cannot fail.

	c := &Group{group: group, job: job}
	ctx, fail := context.WithCancelCause(context.WithValue(ctx, contextKey{}, c))
	defer fail(nil)
	group.Listen(failureTopic, func(_ int, text []byte) { fail(peerError(text)) })
	group.Watch(func(rank int, lost error) {
		if lost != nil {
			fail(peerError(fmt.Sprintf("rank %d is gone: %v", rank, lost)))
		}
	})
	// After this rank 0 has stopped listening, so a communicator can be joined at the same address.
	if err = c.Meet(ctx, 0, "the start"); err == nil {
		err = work(ctx, c)
	}
	if err == nil {
		err = c.Meet(ctx, 0, "the end")
	}
	if err == nil {
		return nil
	}
	text := fmt.Sprintf("rank %d stopped: %.*s", job.Rank, maxFailureRunes, err)
	if remote, ok := errors.AsType[peerError](context.Cause(ctx)); ok {
		text = string(remote) // A third process may see this one leave before the first one's error reaches it.
		if errors.Is(err, context.Canceled) || errors.Is(err, remote) {
			err = remote
		}
	}
	group.Post(failureTopic, []byte(text))
	return err
}

// Leads says whether this is the process that prints and writes files.
func (c *Group) Leads() bool { return c == nil || c.job.Rank == 0 }

// Rank returns this process's rank. Like the methods down to Host, it needs a Group that is not nil.
func (c *Group) Rank() int { return c.job.Rank }

// Size returns the number of processes.
func (c *Group) Size() int { return c.job.Size }

// Launcher names what started the processes.
func (c *Group) Launcher() string { return c.job.Launcher }

// Deal returns this process's device, of a list that goes round the processes of each host.
func (c *Group) Deal(devices []string) string { return devices[c.job.LocalRank%len(devices)] }

// Host returns the lowest rank on the same host as a rank.
func (c *Group) Host(rank int) int { return c.group.Host(rank) }

// Meet returns when every process has come to it. timeout is as in [WithTimeout].
func (c *Group) Meet(ctx context.Context, timeout time.Duration, topic string) error {
	ctx, cancel := WithTimeout(ctx, timeout)
	defer cancel()
	_, err := Gather(ctx, c, topic, true)
	return err
}

// Gather returns every process's value, by rank.
func Gather[T any](ctx context.Context, c *Group, topic string, own T) ([]T, error) {
	if c == nil {
		return []T{own}, nil
	}
	bounded, cancel := context.WithTimeoutCause(ctx, patience, fmt.Errorf("waited for %s", patience))
	defer cancel()
	all, err := agree.Gather(bounded, c.group, topic, own, nil)
	if remote, ok := errors.AsType[peerError](context.Cause(ctx)); ok && err != nil {
		return nil, remote
	}
	return all, err
}

// Compare returns an error in every process, with both values, unless all have the same settings.
func (c *Group) Compare(ctx context.Context, settings map[string]string) error {
	all, err := Gather(ctx, c, "comparing settings", settings)
	for rank, theirs := range all {
		names := slices.Concat(slices.Sorted(maps.Keys(all[0])), slices.Sorted(maps.Keys(theirs)))
		if i := slices.IndexFunc(names, func(name string) bool { return all[0][name] != theirs[name] }); i >= 0 {
			return fmt.Errorf("the ranks differ in %.64s: rank 0 has %.200q, but rank %d has %.200q", names[i], all[0][names[i]], rank, theirs[names[i]])
		}
	}
	return err
}

// Overdue is the error of a step that has outlasted --timeout.
func Overdue(timeout time.Duration) error {
	return fmt.Errorf("not done within --timeout (%s)", timeout)
}

// WithTimeout bounds a step by --timeout. Zero sets no bound.
func WithTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if timeout == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeoutCause(ctx, timeout, Overdue(timeout))
}
