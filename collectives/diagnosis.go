package collectives

import (
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/collectives/internal/multinode"
	"github.com/weft-gpu/weft/internal/device"
)

const (
	progressTopic, tallyTopic = "progress", "tally"
	// stallGrace is how long a collective runs before its rank tells the others what it is, in case they disagree.
	stallGrace = 250 * time.Millisecond
	// diagnosisGrace is how long a rank that has failed waits to hear of the others' progress.
	diagnosisGrace = time.Second
)

// progress is the latest collective that a rank's stream has begun.
type progress struct {
	Call      uint64
	Arguments engine.Descriptor
	// Failed says that the rank knows of a failure, and will post every change.
	Failed bool
}

// diagnosis finds out why a call across domains failed. No kernel sees every rank's version of a call that
// hangs, so a rank first fails with a guess, which is provisional, and then the hosts compare their progress.
type diagnosis struct {
	mu         sync.Mutex
	progresses []*progress // by rank
	anyFailed  bool
	// closed has the final tally of each rank that has closed.
	closed map[int]*multinode.Counts

	// The rest belongs to the watchdog.
	posted        progress
	serial        uint64
	since, opened time.Time
}

func (q *diagnosis) hear(rank int, data []byte) {
	var s progress
	if json.Unmarshal(data, &s) != nil {
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.progresses[rank], q.anyFailed = &s, q.anyFailed || s.Failed
}

func (q *diagnosis) hearTally(rank int, data []byte) {
	var tally multinode.Counts
	if json.Unmarshal(data, &tally) != nil {
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed[rank] = &tally
}

// closedPeer returns the failure of a call that needs a rank which has closed, or nil.
func (sp *span) closedPeer(status *multinode.Status) *Error {
	q := &sp.diagnosis
	q.mu.Lock()
	defer q.mu.Unlock()
	for rank, tally := range q.closed {
		switch {
		case !tally.Lacks(status, sp.comm.rank, rank):
		case status.InCollective():
			return closedBefore(rank, status.Arguments.String())
		default:
			return closedBefore(rank, fmt.Sprint("a call of rank ", sp.comm.rank))
		}
	}
	return nil
}

// watch applies the timeout, which NCCL's kernels lack, until the rank is done.
func (sp *span) watch() {
	ticker := time.NewTicker(watchPeriod)
	defer ticker.Stop()
	for {
		select {
		case <-sp.comm.done:
			return
		case <-ticker.C:
			sp.look()
		}
	}
}

func (sp *span) look() {
	c, q := sp.comm, &sp.diagnosis
	failure := c.group.failed()
	var status multinode.Status
	var steady bool
	if c.group.withPage(c.rank, func(*engine.Rank) { status, steady = sp.Status() }); !steady {
		return
	}
	if status.Serial != q.serial {
		q.serial, q.since = status.Serial, time.Now()
	}
	progresses := sp.exchangeProgress(&status, failure != nil)
	var found *Error
	if status.Busy {
		found = sp.closedPeer(&status)
	}
	switch {
	case !status.Busy || found != nil:
	case failure == nil:
		found = sp.suspect(&status, progresses)
	case failure.provisional && status.InCollective():
		if q.opened.IsZero() {
			q.opened = time.Now()
		}
		found = sp.conclude(&status, progresses, failure.timedOut())
	}
	if found != nil {
		if status.InCollective() {
			found.Call = status.Call
		}
		c.group.fail(found)
	}
}

// exchangeProgress posts the rank's progress if others may need it.
// It returns every rank's, or nil if there is no cause for concern.
func (sp *span) exchangeProgress(status *multinode.Status, failed bool) []*progress {
	q := &sp.diagnosis
	q.mu.Lock()
	defer q.mu.Unlock()
	own := progress{status.Call, status.Arguments, failed || q.anyFailed}
	if !own.Failed && (!status.InCollective() || time.Since(q.since) < stallGrace) {
		return nil
	}
	if own != q.posted {
		text, _ := json.Marshal(own) // It cannot fail.
		sp.link.Post(progressTopic, text)
		q.posted, q.progresses[sp.comm.rank] = own, &own
	}
	return slices.Clone(q.progresses)
}

// suspect returns a reason to give up on the call under way, or nil.
func (sp *span) suspect(status *multinode.Status, progresses []*progress) *Error {
	if e := disagreementIn(status.Call, progresses); e != nil && status.InCollective() {
		e.provisional = true // More ranks may yet be heard from.
		return e
	}
	if err := sp.Net.Err(); err != nil {
		// NCCL also fails when a peer has died, aborted or disagreed.
		e := abortedBy(sp.comm.rank, "got an error from NCCL", err)
		e.provisional = true
		return e
	}
	if time.Since(sp.diagnosis.since) < time.Duration(sp.comm.timeout.Load()) {
		return nil
	}
	if status.InCollective() {
		return &Error{kind: ErrTimeout, provisional: true, detail: fmt.Sprintf("%v never completed", status.Arguments)}
	}
	first, last := status.Sides[0], status.Sides[len(status.Sides)-1]
	if first.Peer != last.Peer { // One NCCL kernel waits for both.
		return &Error{kind: ErrTimeout, detail: fmt.Sprintf("rank %d's SendRecv to rank %d and from rank %d never completed", sp.comm.rank, first.Peer, last.Peer)}
	}
	detail := fmt.Sprintf("rank %d never completed its side of rank %d's transfer of %v", first.Peer, sp.comm.rank, first.Own)
	return &Error{Ranks: []int{first.Peer}, kind: ErrTimeout, detail: detail}
}

func disagreementIn(call uint64, progresses []*progress) *Error {
	versions := make([]*engine.Descriptor, len(progresses))
	for rank, s := range progresses {
		if s != nil && s.Call == call {
			versions[rank] = &s.Arguments
		}
	}
	return disagreement(versions, "called")
}

// conclude returns a mismatch or a timeout once enough ranks have answered. Any other guess is left to the rank
// that caused it to correct.
func (sp *span) conclude(status *multinode.Status, progresses []*progress, timedOut bool) *Error {
	var behind, silent []int
	for rank, s := range progresses {
		answered := s != nil && s.Failed
		switch {
		case !answered && !sp.link.hasGone(rank):
			silent = append(silent, rank)
		case s == nil || s.Call < status.Call:
			behind = append(behind, rank)
		}
	}
	overdue := time.Since(sp.diagnosis.opened) > diagnosisGrace
	if !overdue && (len(silent) > 0 || len(behind) > 0 && !timedOut) {
		return nil
	}
	if e := disagreementIn(status.Call, progresses); e != nil || !timedOut {
		return e
	}
	call := status.Arguments
	switch {
	case len(behind) > 0:
		return &Error{Ranks: behind, kind: ErrTimeout, detail: fmt.Sprintf("%s never began %v", rankList(behind), call)}
	case len(silent) > 0:
		return &Error{Ranks: silent, kind: ErrTimeout, detail: fmt.Sprintf("%s stopped answering in %v", rankList(silent), call)}
	default:
		return &Error{kind: ErrTimeout, detail: fmt.Sprintf("every rank began %v, but it did not complete in time", call)}
	}
}

// report returns what the rank's kernels have found, or nil. The rank must be attached.
func (sp *span) report() *Error {
	if sp.Engine.Fault() == 0 {
		return nil
	}
	e := sp.explain(sp.Engine.Report())
	e.Call = sp.failedCall()
	return e
}

// failedCall is the number of the collective that the rank was in when it failed, or 0.
func (sp *span) failedCall() uint64 {
	if status, steady := sp.Status(); steady && status.InCollective() {
		return status.Call
	}
	return 0
}

// explain speaks of the communicator's ranks, and not of the arguments of a stage inside the domain, which are not the caller's.
func (sp *span) explain(report engine.Report) *Error {
	rank, members := sp.comm.rank, sp.link.domain.ranks
	switch byTrailer := report.CTA == device.NoCTA; {
	case byTrailer && report.Fault == device.FaultPeerFailed:
		e := abortedBy(report.Detail, fmt.Sprintf("gave up, or its call trailer reached rank %d damaged", rank), nil)
		e.provisional = true
		return e
	case byTrailer:
		return diagnose(rank, report)
	case report.Fault == device.FaultMismatch:
		return &Error{kind: ErrMismatch, provisional: true, detail: rankList(members) + " did not all make the same call"}
	}
	namesRank := report.Fault == device.FaultTimeout || report.Fault == device.FaultPeerFailed || report.Fault == device.FaultPeerClosed
	if namesRank && report.Detail >= 0 && report.Detail < len(members) {
		report.Detail = members[report.Detail]
	}
	report.Headers, report.Sides = make([]*engine.Descriptor, sp.comm.Size()), nil
	e := diagnose(sp.comm.rank, report)
	e.provisional = e.provisional || report.Fault == device.FaultTimeout
	return e
}
