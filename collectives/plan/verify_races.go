package plan

import (
	"errors"
	"fmt"
)

// conflict is an access that a step must be ordered after.
type conflict struct{ earlier, cell, next int32 }

func (r *replay) forgetConflicts() {
	r.conflicts, r.pairs = append(r.conflicts[:0], conflict{}), 0
	clear(r.conflictsOf)
}

func (r *replay) addConflict(at int, earlier, cell int32) {
	r.conflicts = append(r.conflicts, conflict{earlier, cell, r.conflictsOf[at]})
	r.conflictsOf[at] = int32(len(r.conflicts) - 1)
}

// follow notes that an access must come after each of a list, and refuses the pairs that no signal could order.
func (r *replay) follow(list, this, cell int32, sameRound bool) error {
	later := r.uses[this]
	rank := r.rankOf[later.node]
	for i := list; i != 0; i = r.uses[i].next {
		if r.pairs++; r.pairs > maxItems {
			return fmt.Errorf("the plan is too large to verify: the limit is %d pairs of conflicting accesses", maxItems)
		}
		earlier := &r.uses[i]
		switch own := r.rankOf[earlier.node] == rank; {
		case sameRound && earlier.node == later.node:
			// A move reads before it writes. Nothing else in a step is in order.
			if earlier.move != later.move || earlier.writes {
				return errors.New("has unordered accesses to " + r.describeCell(cell))
			}
		case !own && earlier.kind != Released && later.kind != Released:
			return r.unfenced(i, cell)
		case own && (earlier.kind == Released) == (later.kind == Released):
			// The rank's steps order these, unless a lag holds the earlier round back.
			if !sameRound && r.timeOf(earlier.node, 0) >= r.timeOf(later.node, r.Sets) {
				return fmt.Errorf("reuses %s before its own step %d has read it", r.describeCell(cell), earlier.node-r.firstOf[rank])
			}
		default:
			r.addConflict(int(later.node), i, cell)
		}
	}
	return nil
}

// unfenced reports two ranks' transfers to one place. Delivered and Fetched speak only to the owner's pointer.
func (r *replay) unfenced(earlier, cell int32) error {
	rank, index := r.position(r.uses[earlier].node)
	return fmt.Errorf("its transfer and that of rank %d, step %d meet at %s, and no signal orders two transfers",
		rank, index, r.describeCell(cell))
}

// checkSlotReuse proves that the rounds do not race.
//
// Each round has its own piece of the input and output, so rounds meet only in slots, and a round meets only the one
// that had its set last. Every round ends with each slot read, so its first writes must follow that round's last reads.
// It is enough to check rounds 0 and Sets in a run of just Sets+1 rounds. The waits that order those two lie in the
// rounds from one to the other. So any two rounds that far apart, in any longer run, have the same waits in the same
// order, and a shorter run reuses no slot. The conflicts within a round were checked in a run of one, likewise.
func (r *replay) checkSlotReuse() error {
	r.forgetConflicts()
	for _, o := range r.openings {
		if err := r.follow(r.cells[o.cell].reads, o.use, o.cell, false); err != nil {
			return r.fault(r.uses[o.use].node, "in a later round, %v", err)
		}
	}
	return r.checkConflicts(r.Sets)
}

// timeOf places a step of a round among all that its rank does. It counts from 1.
func (g *graph) timeOf(n node, round int) int {
	rank, index := g.position(n)
	steps := g.Schedules[rank].Steps
	return (round+steps[index].Lag)*len(steps) + index + 1
}

// checkConflicts takes each rank through rounds 0 to last. Its steps of the last must have heard directly of the
// accesses of round 0 that they conflict with: fences go with signals, so hearing through a third rank is not enough.
func (r *replay) checkConflicts(last int) error {
	// heard holds the time of each sender's latest signal of each kind.
	heard := make([][Released]int, r.Ranks)
	for rank, schedule := range r.Schedules {
		clear(heard)
		steps := schedule.Steps
		// The steps of one pass are those from begin to end, as lags never fall.
		for pass, begin, end := 0, 0, 0; begin < len(steps); pass++ {
			for end < len(steps) && steps[end].Lag <= pass {
				end++
			}
			for i := begin; i < end; i++ {
				round, n := pass-steps[i].Lag, r.firstOf[rank]+node(i)
				for _, wait := range steps[i].Waits {
					if latest := &heard[wait.Peer][wait.Kind-1]; wait.Back <= round {
						*latest = max(*latest, r.timeOf(r.sender(wait), round-wait.Back))
					}
				}
				if round == last {
					if c := r.firstUnheard(int(n), heard); c != nil {
						return r.race(n, "races with", c, last)
					}
					begin++
				}
			}
		}
		if c := r.firstUnheard(len(r.rankOf)+rank, heard); c != nil {
			return r.race(r.firstOf[rank+1]-1, "may end the call before", c, last)
		}
	}
	return nil
}

func (r *replay) firstUnheard(at int, heard [][Released]int) *conflict {
	for i := r.conflictsOf[at]; i != 0; i = r.conflicts[i].next {
		if u := &r.uses[r.conflicts[i].earlier]; heard[r.rankOf[u.node]][u.kind-1] < r.timeOf(u.node, 0) {
			return &r.conflicts[i]
		}
	}
	return nil
}

func (r *replay) race(n node, verb string, c *conflict, back int) error {
	u := r.uses[c.earlier]
	rank, index := r.position(u.node)
	when := ""
	if back > 0 {
		when = " in an earlier round"
	}
	return r.fault(n, "%s the access of rank %d, step %d to %s%s: it needs a %v signal", verb, rank, index, r.describeCell(c.cell), when, u.kind)
}
