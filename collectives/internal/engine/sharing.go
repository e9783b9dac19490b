package engine

import (
	"slices"

	"github.com/weft-gpu/weft/collectives/plan"
)

// This file says which plans let a rank's CTAs share signals or counters, so that those do not grow as ranks times CTAs.

func signalsOnce(p *plan.Plan) bool {
	for _, schedule := range p.Schedules {
		for i, step := range schedule.Steps {
			if slices.ContainsFunc(step.Signals, func(s plan.Signal) bool { return i > 0 || s.Kind == plan.Released }) {
				return false
			}
		}
	}
	return p.Direct
}

// isLate reports whether a step's deliveries follow earlier ones of its rank, and so belong to the second exchange.
func isLate(steps []plan.Step, index int) bool { return deliveriesIn(steps[:index]) > 0 }

func deliveriesIn(steps []plan.Step) (count int) {
	for _, step := range steps {
		if slices.ContainsFunc(step.Signals, func(s plan.Signal) bool { return s.Kind == plan.Delivered }) {
			count++
		}
	}
	return count
}

func sharesCounters(p *plan.Plan) bool {
	// A multicast would count its sender's own copy, for which no rank waits.
	if !p.Algorithm.IsShot() || p.Sets != 2 {
		return false
	}
	for rank, schedule := range p.Schedules {
		var awaitedIn [2]int // for each exchange, one more than the step that awaits it
		for i, step := range schedule.Steps {
			for _, wait := range step.Waits {
				if wait.Kind != plan.Delivered || wait.Peer == rank {
					continue
				}
				exchange := 0
				if isLate(p.Schedules[wait.Peer].Steps, wait.Step) {
					exchange = 1
				}
				if earlier := awaitedIn[exchange]; awaitedIn[1-exchange] == i+1 || earlier != 0 && earlier != i+1 {
					return false
				}
				awaitedIn[exchange] = i + 1
			}
		}
		if deliveriesIn(schedule.Steps) > 2 {
			return false
		}
	}
	return true
}
