package engine

import (
	"hash/maphash"
	"math/bits"
	"sync"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/tuning"
	"github.com/weft-gpu/weft/tuning/search"
)

// The cost model is worked out over these sizes, and its ends hold beyond them.
const smallestModelled, largestModelled = 64, 1 << 30

// byCase has ranges for each collective, group of elements and kind of buffer.
type byCase [plan.CollectiveLimit][tuning.General64 + 1][tuning.Plain + 1][]tuning.Range

// selector makes the automatic choices. It is made once for all ranks.
type selector struct {
	estimator *Estimator
	// channels is the cap that the model's ranges are for.
	channels     int
	table, model byCase

	mu     sync.Mutex
	seed   maphash.Seed
	capped [256]cappedAnswer
}

// newSelector takes a table that suits the team, or nil.
func newSelector(e *Estimator, channels int, table *tuning.Table) *selector {
	s, ranks := &selector{estimator: e, channels: channels, seed: maphash.MakeSeed()}, e.team.machine.Ranks
	var workers sync.WaitGroup
	for _, c := range tuning.Cases() {
		if len(e.routes[c.Collective]) == 0 || c.Elements == tuning.Sum16 {
			continue
		}
		workers.Go(func() {
			d, model := Typical(c, 0, ranks, channels), &s.model[c.Collective]
			model[c.Elements][c.Buffers] = search.Divide(smallestModelled, largestModelled, func(bytes int64) tuning.Range {
				return e.best(d.Resized(bytes, ranks))
			})
			if c.Elements == tuning.Sum32 { // The model does not tell the two apart.
				model[tuning.Sum16][c.Buffers] = model[c.Elements][c.Buffers]
			}
		})
	}
	workers.Wait()
	if table != nil {
		s.adopt(table)
	}
	return s
}

// adopt copies a table, without the choices that the team cannot serve as they were measured.
func (s *selector) adopt(table *tuning.Table) {
	e := s.estimator
	for _, entry := range table.Clone().Entries {
		for i := range entry.Ranges {
			for _, c := range [...]*tuning.Choice{&entry.Ranges[i].Choice, &entry.Ranges[i].Fallback} {
				otherGroups := c.Algorithm == plan.Hierarchical && table.GroupSize != e.team.machine.GroupSize
				if otherGroups || !e.serves(entry.Collective, c.Algorithm, Protocol(c.Protocol)) {
					*c = tuning.Choice{}
				}
			}
		}
		s.table[entry.Collective][entry.Elements][entry.Buffers] = entry.Ranges
	}
}

// pick gives a call the first choice that it may have: the table's, its fallback, the model's, its fallback.
// It may leave the call to the size rule.
func (s *selector) pick(d *Descriptor, m *Machine, table bool) {
	elements, buffers, bytes := d.elements(), d.buffers(m), d.Bytes(m.Ranks)
	if ranges := s.table[d.Collective][elements][buffers]; table && ranges != nil && d.take(m, tuning.RangeOf(ranges, bytes)) {
		return
	}
	if d.Channels == s.channels {
		d.take(m, tuning.RangeOf(s.model[d.Collective][elements][buffers], bytes))
	} else {
		s.pickCapped(d, tuning.Case{Collective: d.Collective, Elements: elements, Buffers: buffers}, bytes)
	}
}

// cappedKey is all that the model's answer for a call with a lower cap depends on.
type cappedKey struct {
	tuning.Case
	bytes                      int64
	channels                   int
	mayHop, maySwitch, mayPull bool
}

type cappedAnswer struct {
	key    cappedKey
	choice tuning.Choice
}

// pickCapped asks the model about a call that lowers the cap. That takes microseconds, so the answer is kept.
// It depends only on its key, so ranks agree whether or not they find it.
func (s *selector) pickCapped(d *Descriptor, c tuning.Case, bytes int64) {
	const sizeBits = 6
	bytes = min(max(bytes, smallestModelled), largestModelled)
	shift := bits.Len64(uint64(bytes)) - sizeBits
	m := &s.estimator.team.machine
	key := cappedKey{c, bytes >> shift << shift, d.Channels, d.mayChoose(m, plan.Ring), d.mayChoose(m, plan.Multimem), d.canGoDirect(m, plan.OneShot, Bulk)}
	s.mu.Lock()
	defer s.mu.Unlock()
	kept := &s.capped[maphash.Comparable(s.seed, key)%uint64(len(s.capped))]
	if kept.key != key {
		asked := *d
		asked.Tile = 0
		best := s.estimator.best(Typical(c, key.bytes, m.Ranks, d.Channels))
		asked.take(m, &best)
		*kept = cappedAnswer{key, asked.Public()}
	}
	d.Force(kept.choice)
}

func (d *Descriptor) take(m *Machine, r *tuning.Range) bool {
	for _, c := range [...]*tuning.Choice{&r.Choice, &r.Fallback} {
		// Choices are made for calls out of place, whose direct one-shot is nothing like one through mailboxes.
		lostPull := c.Algorithm == plan.OneShot && Protocol(c.Protocol) == Bulk && d.buffers(m) == tuning.Symmetric && !d.canGoDirect(m, plan.OneShot, Bulk)
		if c.Algorithm != 0 && !lostPull && c.CTAs <= d.Channels && d.mayChoose(m, c.Algorithm) {
			d.Force(*c)
			return true
		}
	}
	return false
}

// mayChoose reports whether a call may get an algorithm that it did not force.
func (d *Descriptor) mayChoose(m *Machine, a plan.Algorithm) bool {
	switch {
	case (tuning.Choice{Algorithm: a}).RoundsOnce():
		return true
	case d.Fusion != 0, d.Deterministic && d.orderShows():
		return false
	case m.Flushed.Has(d.DType) && m.multicastsIn(a) && d.offload().pull:
		return false
	case d.ComputesWide():
		// A partial result would be rounded to the dtype. A ring of two has none, nor has a switch that adds wide.
		return d.Op == Sum && (a == plan.Ring && m.Ranks == 2 || a == plan.Multimem && m.WideSums && d.offload().pull)
	default:
		// A mean's partial results take slower kernels than the sums that were timed. A root's link is worth that.
		return d.Op != Avg || d.Collective.Rooted()
	}
}

// WithSelector returns the estimator's machine, with automatic choices that follow the cost model.
func (e *Estimator) WithSelector(channels int) Machine {
	m := e.team.machine
	m.selector = newSelector(e, channels, nil)
	return m
}

// Untuned returns the choice that a call gets without a table.
func (m *Machine) Untuned(d Descriptor) tuning.Choice {
	d.fillIn(m, false)
	return d.Public()
}
