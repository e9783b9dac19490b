package engine

import (
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/tuning"
)

// The cost model is worked out over these sizes, and its ends hold beyond them.
const smallestModelled, largestModelled = 64, 1 << 30

// byCase has ranges for each collective, group of elements and kind of buffer.
type byCase [plan.Barrier][tuning.General64 + 1][tuning.Plain + 1][]tuning.Range

// steering makes the automatic choices. It is made once for all ranks, and never changed.
type steering struct {
	estimator *Estimator
	// channels is the cap that the model's ranges are for.
	channels     int
	table, model byCase
}

// newSteering takes a table that suits the team, or nil.
func newSteering(e *Estimator, channels int, table *tuning.Table) *steering {
	s, ranks := &steering{estimator: e, channels: channels}, e.team.machine.Ranks
	for _, c := range tuning.Cases() {
		model := &s.model[c.Collective]
		switch {
		case len(e.routes[c.Collective]) == 0:
		case ranks == 1:
			model[c.Elements][c.Buffers] = []tuning.Range{{}}
		case c.Elements == tuning.Sum16: // The model does not tell the two apart.
			model[c.Elements][c.Buffers] = model[tuning.Sum32][c.Buffers]
		default:
			d := Typical(c, 0, ranks, channels)
			model[c.Elements][c.Buffers] = tuning.Divide(smallestModelled, largestModelled, func(bytes int64) tuning.Range {
				return e.best(d.Resized(bytes, ranks))
			})
		}
	}
	if table != nil {
		s.adopt(table)
	}
	return s
}

// adopt copies a table, without the choices that the team cannot serve as they were measured.
func (s *steering) adopt(table *tuning.Table) {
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

// steer gives a call the first choice that it may have: the table's, its fallback, the model's, its fallback.
// It may leave the call to the size rule.
func (s *steering) steer(d *Descriptor, m *Machine, table bool) {
	elements, buffers, bytes := d.elements(), d.buffers(m), d.countBytes()*Parts(d.Collective, m.Ranks)
	if ranges := s.table[d.Collective][elements][buffers]; table && ranges != nil && d.take(tuning.RangeOf(ranges, bytes)) {
		return
	}
	if d.Channels == s.channels {
		d.take(tuning.RangeOf(s.model[d.Collective][elements][buffers], bytes))
	} else if m.Ranks > 1 {
		best := s.estimator.best(d.Resized(bytes, m.Ranks))
		d.take(&best)
	}
}

func (d *Descriptor) take(r *tuning.Range) bool {
	for _, c := range [...]*tuning.Choice{&r.Choice, &r.Fallback} {
		if c.Algorithm != 0 && c.CTAs <= d.Channels && (c.RoundsOnce() || !d.mustRoundOnce()) {
			d.Force(*c)
			return true
		}
	}
	return false
}

// mustRoundOnce keeps an automatic choice to one-shot and two-shot. A mean could mostly have the others, but only
// in slower kernels than the sums that were timed. A root's link is worth sparing even so.
func (d *Descriptor) mustRoundOnce() bool {
	return d.Deterministic && d.orderShows() || !d.survivesHops() || d.Op == Avg && !d.Collective.Rooted()
}

// Steered returns the estimator's machine, with automatic choices that follow the cost model.
func (e *Estimator) Steered(channels int) Machine {
	m := e.team.machine
	m.steering = newSteering(e, channels, nil)
	return m
}

// Untuned returns the choice that a call gets without a table.
func (m *Machine) Untuned(d Descriptor) tuning.Choice {
	d.fillIn(m, false)
	return d.Public()
}
