package collectives

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/transport"
)

// watchPeriod is how soon Done learns of a kernel's failure.
const watchPeriod = 2 * time.Millisecond

// group is what a communicator's ranks in this process share, their failure above all.
type group struct {
	// team covers only the domain of the local ranks.
	team    *engine.Team
	choice  transport.Choice
	members []engine.Member
	// comms holds nil for the ranks of other processes, which local leaves out.
	comms, local []*Comm
	// link reaches the other processes. It is nil in a group from NewLocal.
	link *link
	// parentRanks is what the ranks were called in the communicator that this one came from, if any.
	parentRanks []int
	warnings    []string

	pendingAllocs   pendingAllocs
	splits, shrinks splits
	survivors       func() []int
	// localEnded waits a while for the local ranks' kernels after a failure, and reports whether they have ended.
	localEnded func() bool
	// settings are what the group was made with, and what its children inherit.
	settings settings

	failure atomic.Pointer[Error]
	// told is set once the program has caused the failure, has been given it, or watches Done.
	told atomic.Bool
	// holders counts the local ranks whose kernels may still reach the team's memory.
	holders   atomic.Int32
	watchOnce sync.Once

	// mu guards attached, and is held only briefly. A rank's pinned page may be touched while it is attached.
	mu       sync.RWMutex
	attached []bool
}

// newGroup settles the cap on CTAs, reserves that many, and sets up the local members, whose domain has the given ranks.
// It takes over the heap, even if it fails.
func (s *settings) newGroup(members []engine.Member, domain, resident []int, heap *device.Heap, choice transport.Choice, bootstrap engine.Bootstrap) (*group, error) {
	if s.defaults.Channels == 0 {
		s.defaults.Channels = defaultCTAs(members, resident)
	}
	s.Channels = s.defaults.Channels
	releases, err := reserveCTAs(members, s.Channels)
	if err != nil {
		return nil, errors.Join(err, heap.Close())
	}
	config := s.Config
	if len(domain) < len(members) {
		config.Machine = plan.Machine{} // It describes all of the ranks.
	}
	team, err := engine.NewTeam(heap, pick(members, domain), bootstrap, config, s.defaults)
	if err != nil {
		callAll(releases)
		return nil, err
	}
	n := len(members)
	g := &group{
		team: team, choice: choice, members: members, comms: make([]*Comm, n), parentRanks: s.parentRanks,
		pendingAllocs: newPendingAllocs(n), splits: newSplits(n), shrinks: newSplits(n), settings: *s, attached: make([]bool, n),
	}
	g.survivors = sync.OnceValue(g.localSurvivors)
	g.localEnded = sync.OnceValue(func() bool {
		return !slices.ContainsFunc(g.local, func(c *Comm) bool { return !waitFor(returnGrace, c.kernelsEnded()) })
	})
	for teamRank, rank := range domain {
		m := members[rank]
		if m.Device == nil {
			continue
		}
		c := &Comm{
			group: g, rank: rank, device: m.Device, engine: team.Ranks[teamRank], teamRank: teamRank, defaults: s.defaults,
			releaseCTAs: releases[rank], done: make(chan struct{}), recorder: recorder{nextCall: s.FirstCall},
		}
		c.timeout.Store(int64(s.Timeout))
		c.name.Store(new(s.name))
		c.engine.Order().Serve(owner{c})
		g.comms[rank], g.local, g.attached[rank] = c, append(g.local, c), true
	}
	g.holders.Store(int32(len(g.local)))
	return g, nil
}

// open ends the set-up.
func (g *group) open() {
	for _, c := range g.local {
		c.logOpened()
		c.closeWithDevice()
	}
}

// failed returns the group's failure, looking first for one that a kernel has reported.
func (g *group) failed() *Error {
	found := g.failure.Load()
	if found != nil && (!found.follows || !found.provisional) {
		return found
	}
	if found == nil {
		if found = g.violation(); found == nil {
			found = g.readReports()
		}
	}
	if found == nil || found.follows {
		if followed := g.followedFailure(found != nil); followed != nil {
			if found != nil {
				followed.Call = found.Call
			}
			found = followed
		}
	}
	if found != nil {
		g.fail(found)
	}
	return g.failure.Load()
}

func (g *group) readReports() *Error {
	g.mu.RLock()
	defer g.mu.RUnlock()
	if c := g.local[0]; c.span != nil && g.attached[c.rank] {
		return c.span.report()
	}
	found := g.findReport(func(fault device.Fault) bool { return fault != 0 })
	if found < 0 {
		return nil
	}
	// A kernel reports to the host before it tells its peers, so by now the first cause can be read.
	if cause := g.findReport(func(fault device.Fault) bool { return fault != 0 && fault != device.FaultPeerFailed }); cause >= 0 {
		found = cause
	}
	failure := diagnose(found, g.comms[found].engine.Report())
	for _, rank := range failure.Ranks {
		peer := g.comms[rank]
		if peer == nil || rank == found || !failure.timedOut() {
			continue
		}
		if s := peer.stream.Load(); s != nil && s == g.comms[found].stream.Load() {
			failure.detail += fmt.Sprintf("; ranks %d and %d share a stream, and each needs its own", found, rank)
		}
		failure.detail += "; " + peer.finalStatus()
	}
	return failure
}

func (g *group) findReport(matches func(device.Fault) bool) int {
	for _, c := range g.local {
		if g.attached[c.rank] && matches(c.engine.Fault()) {
			return c.rank
		}
	}
	return -1
}

// fail records the group's first failure, or the reason for one that was provisional, and interrupts every rank's kernels.
func (g *group) fail(failure *Error) {
	if g.link != nil {
		g.link.fail(g, failure)
		return
	}
	for before := g.failure.Load(); failure.replaces(before); before = g.failure.Load() {
		if !g.failure.CompareAndSwap(before, failure) {
			continue
		}
		if g.interrupt(); failure.provisional {
			go g.awaitReason(returnGrace)
		} else {
			g.announce()
		}
		return
	}
}

// awaitReason waits for the reason for a failure that is provisional, and then makes do without it.
func (g *group) awaitReason(grace time.Duration) {
	if !waitFor(grace, func() bool { return !g.failed().provisional }) {
		final := *g.failure.Load()
		final.provisional = false
		g.fail(&final)
	}
}

// stop makes the local ranks' queued kernels do nothing. It blocks for a small copy to each.
func (g *group) stop() {
	for _, c := range g.local {
		// Should this fail, queued kernels still give up at their first wait.
		_ = c.engine.Stop()
	}
}

// noteClosed fails the calls that wait for a rank which has closed, now and later.
func (g *group) noteClosed(rank int) {
	if g.link != nil {
		rank = slices.Index(g.link.domain.ranks, rank)
	}
	if rank < 0 { // It is in another domain.
		return
	}
	for _, c := range g.local {
		g.withPage(c.rank, func(r *engine.Rank) { r.NoteClosed(rank) })
	}
}

func (g *group) interrupt() {
	for _, c := range g.local {
		g.withPage(c.rank, (*engine.Rank).Interrupt)
		if c.span != nil {
			c.span.Net.Abort() // Second, so that no trailer vouches for what that leaves.
		}
	}
}

// announce tells the group's callers of its failure.
func (g *group) announce() {
	for _, c := range g.local {
		c.logFailure(g.failure.Load())
		c.finish()
	}
}

// withPage calls use unless the rank has closed.
func (g *group) withPage(rank int, use func(*engine.Rank)) (attached bool) {
	g.mu.RLock()
	defer g.mu.RUnlock()
	if g.attached[rank] {
		use(g.comms[rank].engine)
	}
	return g.attached[rank]
}

func (g *group) detach(rank int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.attached[rank] = false
}

// watch looks for failures until every rank is done. Only callers of Done and other processes need it.
func (g *group) watch() {
	g.watchOnce.Do(func() {
		go func() {
			ticker := time.NewTicker(watchPeriod)
			defer ticker.Stop()
			for _, c := range g.local {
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
