package plan

import (
	"errors"
	"fmt"
)

// Error is a fault in a plan.
type Error struct {
	// Rank and Step are where the fault shows. Both are -1 for a fault in the plan's own fields.
	Rank, Step int
	Reason     string
}

func (e *Error) Error() string {
	if e.Rank < 0 {
		return "plan: " + e.Reason
	}
	return fmt.Sprintf("plan: rank %d, step %d: %s", e.Rank, e.Step, e.Reason)
}

// Verify proves that a plan gives every rank the right result, has no race and no deadlock in any number of
// rounds and calls, and keeps within CFT's limits. Otherwise it returns an *Error.
//
// It takes any plan, and trusts nothing that made it. It does not block, and its work is bounded: it refuses
// a plan of more than 2^22 steps, or of more than 2^25 signals, accesses or pairs of conflicting accesses.
func Verify(p *Plan) error {
	g, err := newGraph(p)
	if err != nil {
		return err
	}
	if err := g.checkDeliveries(); err != nil {
		return err
	}
	if err := g.checkProgress(); err != nil {
		return err
	}

	r := newReplay(g)
	if !p.InPlaceOnly() {
		if err := r.run(false); err != nil {
			return err
		}
	}
	if !p.OutOfPlaceOnly() {
		if err := r.run(true); err != nil {
			var fault *Error
			if errors.As(err, &fault) && !p.InPlaceOnly() {
				fault.Reason = "in place, " + fault.Reason
			}
			return err
		}
	}
	return r.checkSlotReuse()
}

func planFault(format string, args ...any) error {
	return &Error{Rank: -1, Step: -1, Reason: fmt.Sprintf(format, args...)}
}

func stepFault(rank, step int, format string, args ...any) error {
	return &Error{Rank: rank, Step: step, Reason: fmt.Sprintf(format, args...)}
}

func describe(p Place) string {
	if p.Rank == Everyone {
		return fmt.Sprintf("everyone's %v %d", p.Area, p.Index)
	}
	return fmt.Sprintf("rank %d's %v %d", p.Rank, p.Area, p.Index)
}
