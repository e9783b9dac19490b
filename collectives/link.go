package collectives

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/job/agree"
	"github.com/weft-gpu/weft/internal/job/rendezvous"
)

const (
	// causeGrace is how long the reason for a peer's abort flag is waited for.
	causeGrace = 250 * time.Millisecond
	// quietGrace is how long after a failure the peers are waited for, to say that their kernels have returned.
	quietGrace = 500 * time.Millisecond

	maxDetailRunes = 4000

	failureTopic, quietTopic = "failure", "quiet"
)

// link is a rank's tie to the other processes of its communicator. Every rank passes on the first failure
// that it learns of, so one that reached any survivor reaches all.
type link struct {
	*rendezvous.Group
	// life ends when the communicator closes, and ctx also when it fails.
	life, ctx   context.Context
	end, cancel context.CancelCauseFunc
	// turn is held during a step that the processes take together, and guards splits.
	turn   chan struct{}
	splits int
	// domains lists the ranks of each, and domain is this rank's. They are set early in the set-up.
	domains [][]int
	domain  *domain
	// deferredFree is nil unless the rank's memory must outlast its peers' kernels.
	deferredFree *deferredFree

	draining     sync.WaitGroup
	announceOnce sync.Once

	mu sync.Mutex
	// group is nil until the communicator is made, and early is the first failure before that.
	group  *group
	early  *Error
	closed bool
	// failedAt is zero until the communicator fails.
	failedAt time.Time
	// By rank: gone has closed or been lost, and quiet has no kernel running after the failure.
	gone, quiet []bool
	finalStatus []finalStatus
}

// finalStatus is what a rank says once its kernels have returned from a failure.
type finalStatus struct {
	Text string
	// Waited says that a kernel of its own was waiting, so that it had not stalled.
	Waited bool
	// Ended says that none of its kernels will write to a peer again.
	Ended bool
}

func newLink(processes *rendezvous.Group) *link {
	n := processes.Size()
	l := &link{Group: processes, turn: make(chan struct{}, 1), gone: make([]bool, n), quiet: make([]bool, n), finalStatus: make([]finalStatus, n)}
	l.life, l.end = context.WithCancelCause(context.Background())
	l.ctx, l.cancel = context.WithCancelCause(l.life)
	l.Listen(failureTopic, func(rank int, data []byte) { l.learn(decodeFailure(rank, n, data)) })
	l.Listen(quietTopic, func(rank int, data []byte) {
		var words finalStatus
		_ = json.Unmarshal(data, &words) // That the rank is quiet matters more.
		l.noteQuiet(rank, words)
	})
	l.Watch(l.noteGone)
	return l
}

// bind returns a context that also ends with another.
func bind(ctx, other context.Context) (_ context.Context, done func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// serve hands the link to the communicator that has been made.
func (l *link) serve(g *group) {
	g.link = l
	// Memory that a peer on this host has mapped lasts as long as the mapping. Nothing says that of the rest.
	oneHost := !slices.ContainsFunc(l.domain.ranks, func(rank int) bool { return l.Host(rank) != l.Host(l.Rank()) })
	if mode := g.choice.Mode; mode.Transport == device.Fabric || mode.Transport == device.Mapped && (mode.Multicast || !oneHost) {
		l.deferredFree = newDeferredFree(l.domain.Group)
	}
	l.mu.Lock()
	l.group = g
	early, gone := l.early, slices.Clone(l.gone)
	l.mu.Unlock()
	for rank := range gone {
		if gone[rank] && early == nil {
			g.noteClosed(rank)
		}
	}
	if early != nil {
		l.fail(g, early)
	}
	g.watch()
	if sp := g.local[0].span; sp != nil {
		go sp.watch()
	}
}

// abandon tells the others that the communicator cannot be made, and returns the best account of why.
func (l *link) abandon(ctx context.Context, s *settings, err error) error {
	failure, told := errors.AsType[*Error](err)
	switch news := l.news(); {
	case isAbsence(err):
		failure = l.explain("the set-up", err)
		err = s.describeFailure(failure, l.Rank())
	case news != nil && (errors.Is(err, context.Canceled) || errors.Is(err, news)):
		failure, err = news, s.describeFailure(news, l.Rank())
	case !told:
		err = agree.WithCause(ctx, err)
		failure = abortedBy(l.Rank(), "could not set up", err)
	}
	// The news may be a peer's echo of why this rank stopped, which its caller must still be able to match.
	if cause := context.Cause(ctx); failure == l.news() && cause != nil && !errors.Is(cause, failure) {
		err = fmt.Errorf("%w (%w)", err, cause)
	}
	l.Post(failureTopic, encodeFailure(failure))
	l.cancel(err)
	return err
}

// news returns the failure that the link knows of, or nil.
func (l *link) news() *Error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.group != nil {
		return l.group.failure.Load()
	}
	return l.early
}

func (l *link) learn(failure *Error) {
	l.mu.Lock()
	g := l.group
	if g == nil && l.early == nil {
		l.early = failure
	}
	l.mu.Unlock()
	if g == nil {
		l.cancel(failure)
		return
	}
	_ = g.failed() // What this rank's own kernel found says more.
	l.fail(g, failure)
}

func (l *link) noteGone(rank int, lost error) {
	l.mu.Lock()
	l.gone[rank] = true
	g := l.group
	l.mu.Unlock()
	if failure := absenceFromJoin(rendezvous.Told(lost), false); failure != nil {
		l.learn(failure) // The rank is only the messenger.
	} else if lost != nil {
		l.learn(&Error{Ranks: []int{rank}, kind: ErrLost, detail: fmt.Sprintf("rank %d is gone: %v", rank, lost)})
	} else if g != nil {
		g.noteClosed(rank)
	}
}

func (l *link) hasGone(rank int) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.gone[rank]
}

// fail records the first failure, or the reason for one that was provisional.
func (l *link) fail(g *group, failure *Error) {
	l.mu.Lock()
	before := g.failure.Load()
	if l.closed || !failure.replaces(before) {
		l.mu.Unlock()
		return
	}
	failure = l.withFinalStatus(failure, failure.Ranks...)
	g.failure.Store(failure)
	if !failure.provisional {
		l.Post(failureTopic, encodeFailure(failure)) // Before the abort flag that interrupting will set.
	}
	if before == nil {
		l.failedAt = time.Now()
		l.draining.Go(func() { l.drain(g) })
	}
	l.mu.Unlock()
	g.interrupt()
	l.cancel(failure)
	if !failure.provisional {
		l.announceOnce.Do(g.announce)
	}
}

// drain stops the rank's kernels after a failure, and tells the peers once they have returned.
func (l *link) drain(g *group) {
	c := g.local[0]
	stopErr := c.engine.Stop() // Should this fail, queued kernels still give up at their first wait.
	ended := waitFor(returnGrace, c.kernelsEnded()) && stopErr == nil
	grace := causeGrace
	if c.span != nil {
		grace += diagnosisGrace
	}
	g.awaitReason(grace)
	words := finalStatus{c.finalStatus(), c.engine.Fault() != 0, ended}
	text, _ := json.Marshal(words) // It cannot fail.
	l.Post(quietTopic, text)
	l.mu.Lock()
	defer l.mu.Unlock()
	if failure := *g.failure.Load(); failure.Call == 0 {
		if c.span != nil {
			failure.Call = c.span.failedCall()
		} else if c.engine.Fault() != 0 {
			failure.Call = c.engine.Report().Call
		}
		g.failure.Store(&failure)
	}
	l.noteQuietLocked(c.rank, words)
}

func (l *link) noteQuiet(rank int, words finalStatus) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.noteQuietLocked(rank, words)
}

func (l *link) noteQuietLocked(rank int, words finalStatus) {
	words.Text = fmt.Sprintf("%.*s", maxDetailRunes, words.Text)
	l.quiet[rank], l.finalStatus[rank] = true, words
	if g := l.group; g != nil && g.failure.Load() != nil {
		g.failure.Store(l.withFinalStatus(g.failure.Load(), rank))
	}
}

// withFinalStatus adds some ranks' latest calls to a timeout that blames them. It needs l.mu.
func (l *link) withFinalStatus(failure *Error, ranks ...int) *Error {
	told := *failure
	for _, rank := range ranks {
		switch {
		case !failure.timedOut() || !slices.Contains(failure.Ranks, rank):
		case l.quiet[rank]:
			told.notes += "; " + l.finalStatus[rank].Text
		case l.gone[rank]:
			told.notes += fmt.Sprintf("; rank %d has closed", rank)
		}
	}
	return &told
}

func (l *link) waited(rank int) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.finalStatus[rank].Waited
}

// settled reports whether, after a failure, this rank is quiet, and every other is too or has had its time.
func (l *link) settled() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed || l.failedAt.IsZero() {
		return true
	}
	for rank, quiet := range l.quiet {
		if !quiet && !l.gone[rank] && (rank == l.Rank() || time.Since(l.failedAt) < quietGrace) {
			return false
		}
	}
	return true
}

// peersEnded reports whether, after a failure, no other rank of the domain can write to this one's memory.
func (l *link) peersEnded() bool {
	return !slices.ContainsFunc(l.domain.ranks, func(rank int) bool {
		l.mu.Lock()
		quiet, ended := l.quiet[rank], l.finalStatus[rank].Ended
		l.mu.Unlock()
		return rank != l.Rank() && !ended && (quiet || !l.Exited(rank))
	})
}

// close returns when nothing of the link will touch the rank's device state again.
func (l *link) close() error {
	l.mu.Lock()
	l.closed = true
	l.mu.Unlock()
	l.draining.Wait()
	l.turn <- struct{}{}
	defer func() { <-l.turn }()
	return errors.Join(l.leaveDomain(), l.Close())
}

// wireKinds are the kinds of failure that pass between processes, by index.
var wireKinds = []error{ErrAborted, ErrTimeout, ErrMismatch, ErrLost, ErrFabric}

type wireFailure struct {
	// FirstKind counts from 1.
	Kind, FirstKind int
	Ranks           []int
	Call            uint64
	FabricReport    uint8
	Detail          string
}

func encodeFailure(e *Error) []byte {
	kind := max(0, slices.Index(wireKinds, e.kind))
	text, _ := json.Marshal(wireFailure{kind, 1 + slices.Index(wireKinds, e.firstKind), e.Ranks, e.Call, e.FabricReport, fmt.Sprintf("%.*s", maxDetailRunes, e.detail)}) // It cannot fail.
	return text
}

func decodeFailure(sender, ranks int, data []byte) *Error {
	var w wireFailure
	outside := func(rank int) bool { return rank < 0 || rank >= ranks }
	if json.Unmarshal(data, &w) != nil || w.Kind < 0 || w.Kind >= len(wireKinds) || w.FirstKind < 0 || w.FirstKind > len(wireKinds) ||
		slices.ContainsFunc(w.Ranks, outside) {
		return abortedBy(sender, "reported a failure that cannot be read", nil)
	}
	e := &Error{Ranks: w.Ranks, Call: w.Call, FabricReport: w.FabricReport, kind: wireKinds[w.Kind], detail: w.Detail}
	if w.FirstKind > 0 {
		e.firstKind = wireKinds[w.FirstKind-1]
	}
	return e
}
