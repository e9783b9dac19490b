package collectives

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/job/agree"
	"github.com/weft-gpu/weft/internal/job/peers"
	"github.com/weft-gpu/weft/internal/job/rendezvous"
)

// stepTimeouts is how many set-up timeouts a step may take once every rank has come to it.
const stepTimeouts = 6

var errTooLong = errors.New("the time was up")

// together runs a step of the host's once every process has come to it. request is what they must agree on.
func (c *Comm) together(ctx context.Context, request string, step func(context.Context) error) error {
	l := c.group.link
	patience, err := device.SetupTimeout()
	if err != nil {
		return err
	}
	ctx, done := bind(ctx, l.ctx)
	defer done()
	select {
	case l.turn <- struct{}{}:
		defer func() { <-l.turn }()
	case <-ctx.Done():
		return cmp.Or(c.Err(), ctx.Err())
	}
	err = within(ctx, time.Duration(c.timeout.Load()), func(ctx context.Context) error {
		_, err := l.Exchange(ctx, request, peers.Message{})
		return err
	})
	if err == nil {
		err = within(ctx, stepTimeouts*patience, step)
	}
	if topics, ok := errors.AsType[*peers.TopicError](err); ok {
		return c.describeFailure(differing(topics.Topics, "called"))
	}
	if !isAbsence(err) {
		return err
	}
	// Some ranks may have gone on as if the step had succeeded.
	if !c.closing.Load() {
		c.abort(l.explain(request, err))
	}
	return cmp.Or(c.Err(), err)
}

func within(ctx context.Context, limit time.Duration, step func(context.Context) error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, limit, errTooLong)
	defer cancel()
	return step(ctx)
}

func isAbsence(err error) bool {
	_, ok := errors.AsType[*peers.AbsentError](err)
	return ok
}

// explain turns the error of a step that some ranks took no part in into a failure.
func (l *link) explain(step string, err error) *Error {
	if failure := l.news(); failure != nil {
		return failure
	}
	absent, _ := errors.AsType[*peers.AbsentError](err)
	detail := fmt.Sprintf("%s never came to %s", rankList(absent.Ranks), step)
	switch cause := absent.Cause; {
	case errors.Is(cause, errTooLong):
		return &Error{Ranks: absent.Ranks, kind: ErrTimeout, detail: detail}
	case errors.Is(cause, context.DeadlineExceeded):
		return &Error{Ranks: absent.Ranks, kind: ErrTimeout, cause: cause, detail: detail}
	case errors.Is(cause, rendezvous.ErrLost):
		return &Error{Ranks: absent.Ranks, kind: ErrLost, detail: detail + ": " + cause.Error()}
	case errors.Is(cause, rendezvous.ErrGone):
		return &Error{Ranks: absent.Ranks, kind: ErrAborted, detail: detail + ": " + cause.Error()}
	default:
		return abortedBy(l.Rank(), "stopped waiting in "+step, cause)
	}
}

func (c *Comm) splitJoined(ctx context.Context, s settings) (child *Comm, err error) {
	l, ranks := c.group.link, s.parentRanks
	var name string
	var interrupted bool
	err = c.together(ctx, "Split", func(ctx context.Context) error {
		l.splits++
		name = fmt.Sprint("split ", l.splits)
		asked, err := agree.Gather(ctx, l, "the members of a Split", splitTerms{ranks, s.fields()}, nil)
		if interrupted = isAbsence(err); err != nil {
			return err
		}
		for rank, terms := range asked {
			for _, member := range terms.Ranks {
				if member >= 0 && member < len(asked) && !terms.agrees(asked[member]) {
					return c.describeFailure(terms.mismatch(rank, member, asked[member]))
				}
			}
		}
		return nil
	})
	if err != nil && !interrupted || len(ranks) == 0 {
		return nil, err
	}
	processes := l.Sub(name, ranks)
	if interrupted {
		// Members that heard from every rank are setting the child up, and would wait for this one.
		if failure := c.group.failure.Load(); failure != nil {
			processes.Post(failureTopic, encodeFailure(failure.inChild(ranks)))
		}
		return nil, errors.Join(err, processes.Close())
	}
	if child, err = c.formChild(ctx, s, processes); err != nil {
		return nil, errors.Join(err, processes.Close())
	}
	return child, nil
}

// formChild is form for processes that have all begun it.
func (c *Comm) formChild(ctx context.Context, s settings, processes *rendezvous.Group) (child *Comm, err error) {
	patience, err := device.SetupTimeout()
	if err != nil {
		return nil, err
	}
	inherited := &c.group.choice
	if c.span != nil { // Each domain has made a choice of its own.
		inherited, s.transport = nil, c.group.settings.transport
	}
	ctx, done := bind(ctx, c.group.link.life)
	defer done()
	err = within(ctx, stepTimeouts*patience, func(ctx context.Context) (err error) {
		child, err = s.form(ctx, processes, c.device, inherited)
		return err
	})
	return child, err
}
