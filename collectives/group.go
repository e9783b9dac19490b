package collectives

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/internal/transport"
)

// watchPeriod is how soon Done learns of a kernel's failure.
const watchPeriod = 2 * time.Millisecond

// group is what a communicator's ranks in this process share, their failure above all.
type group struct {
	team   *engine.Team
	choice transport.Choice
	comms  []*Comm
	ledger ledger
	splits splits
	// settings are what the group was made with, and what its children inherit.
	settings settings

	failure atomic.Pointer[Error]
	// holders counts the ranks whose kernels may still reach the team's memory.
	holders   atomic.Int32
	watchOnce sync.Once

	// mu guards attached, and is held only briefly. A rank's pinned page may be touched while it is attached.
	mu       sync.RWMutex
	attached []bool
}

func newGroup(team *engine.Team, choice transport.Choice, s settings) *group {
	n := len(team.Ranks)
	g := &group{
		team: team, choice: choice, comms: make([]*Comm, n), ledger: newLedger(n), splits: newSplits(n), settings: s,
		attached: make([]bool, n),
	}
	for rank := range g.attached {
		g.attached[rank] = true
	}
	g.holders.Store(int32(n))
	return g
}

// failed returns the group's failure, looking first for one that a kernel has reported.
func (g *group) failed() *Error {
	if failure := g.failure.Load(); failure != nil {
		return failure
	}
	if found := g.violation(); found != nil {
		g.fail(found)
	} else if found := g.readReports(); found != nil {
		g.fail(found)
	}
	return g.failure.Load()
}

func (g *group) readReports() *Error {
	g.mu.RLock()
	defer g.mu.RUnlock()
	found := g.findReport(func(fault engine.Fault) bool { return fault != 0 })
	if found < 0 {
		return nil
	}
	// A kernel reports to the host before it alarms its peers, so by now the first cause can be read.
	if cause := g.findReport(func(fault engine.Fault) bool { return fault != 0 && fault != engine.PeerFailed }); cause >= 0 {
		found = cause
	}
	failure := diagnose(found, g.team.Ranks[found].Report())
	for _, rank := range failure.Ranks {
		if s := g.comms[rank].stream.Load(); rank != found && s != nil && s == g.comms[found].stream.Load() && errors.Is(failure, ErrTimeout) {
			failure.detail += fmt.Sprintf("; ranks %d and %d share a stream, and each needs its own", found, rank)
		}
	}
	return failure
}

func (g *group) findReport(matches func(engine.Fault) bool) int {
	for rank, r := range g.team.Ranks {
		if g.attached[rank] && matches(r.Fault()) {
			return rank
		}
	}
	return -1
}

// fail records the group's first failure, and interrupts every rank's kernels.
func (g *group) fail(failure *Error) {
	if !g.failure.CompareAndSwap(nil, failure) {
		return
	}
	for rank, c := range g.comms {
		g.withPage(rank, (*engine.Rank).Interrupt)
		c.finish()
	}
}

// withPage calls use unless the rank has closed.
func (g *group) withPage(rank int, use func(*engine.Rank)) (attached bool) {
	g.mu.RLock()
	defer g.mu.RUnlock()
	if g.attached[rank] {
		use(g.team.Ranks[rank])
	}
	return g.attached[rank]
}

func (g *group) detach(rank int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.attached[rank] = false
}

// watch looks for failures until every rank is done. Only callers of Done need it.
func (g *group) watch() {
	g.watchOnce.Do(func() {
		go func() {
			ticker := time.NewTicker(watchPeriod)
			defer ticker.Stop()
			for _, c := range g.comms {
				for done := false; !done; {
					select {
					case <-c.done:
						done = true
					case <-ticker.C:
						_ = g.failed() // Finding a failure closes the channels.
					}
				}
			}
		}()
	})
}
