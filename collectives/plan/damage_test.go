package plan_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives/plan"
)

// victim is a plan, with a step chosen at random and a wait and a move of that step, if it has any.
type victim struct {
	*plan.Plan
	random      *rand.Rand
	rank, index int
	step        *plan.Step
	wait        *plan.Signal
	move        *plan.Move
}

func pick[T any](random *rand.Rand, from []T) *T {
	if len(from) == 0 {
		return nil
	}
	return &from[random.IntN(len(from))]
}

func without[T comparable](list []T, x T) []T {
	i := slices.Index(list, x)
	return slices.Delete(list, i, i+1)
}

// other returns a number below n that is not x.
func (v *victim) other(x, n int) int { return (max(x, 0) + 1 + v.random.IntN(n-1)) % n }

// connect lists a signal at both of its ends.
func connect(p *plan.Plan, rank, step int, wait plan.Signal) {
	receiver, sender := &p.Schedules[rank].Steps[step], &p.Schedules[wait.Peer].Steps[wait.Step]
	receiver.Waits = append(receiver.Waits, wait)
	wait.Peer = rank
	sender.Signals = append(sender.Signals, wait)
}

// disconnect takes it from both.
func disconnect(p *plan.Plan, rank, step int, wait plan.Signal) {
	receiver, sender := &p.Schedules[rank].Steps[step], &p.Schedules[wait.Peer].Steps[wait.Step]
	receiver.Waits = without(receiver.Waits, wait)
	wait.Peer = rank
	sender.Signals = without(sender.Signals, wait)
}

// rewire changes the wait and its signal alike, so that the damage is more than a mismatch.
func (v *victim) rewire(change func(wait *plan.Signal, step *int)) bool {
	wait, step := *v.wait, v.index
	change(&wait, &step)
	if wait.Step < 0 || wait.Step >= len(v.Schedules[wait.Peer].Steps) || step >= len(v.Schedules[v.rank].Steps) {
		return false
	}
	disconnect(v.Plan, v.rank, v.index, *v.wait)
	connect(v.Plan, v.rank, step, wait)
	return true
}

func (v *victim) redirect(place *plan.Place) bool {
	if v.random.IntN(2) == 0 {
		place.Rank = v.other(place.Rank, v.Ranks)
	} else {
		place.Index = v.other(place.Index, max(2, v.Slices))
	}
	return true
}

// swapSteps exchanges the step with the next, and keeps the lags and the signals' numbers in order.
func (v *victim) swapSteps() bool {
	steps, i := v.Schedules[v.rank].Steps, v.index
	if i+1 == len(steps) {
		return false
	}
	steps[i], steps[i+1] = steps[i+1], steps[i]
	steps[i].Lag, steps[i+1].Lag = steps[i+1].Lag, steps[i].Lag
	for rank, schedule := range v.Schedules {
		for at, step := range schedule.Steps {
			for k, wait := range step.Waits {
				if wait.Peer == v.rank && (wait.Step == i || wait.Step == i+1) {
					step.Waits[k].Step = 2*i + 1 - wait.Step
				}
			}
			for k := 0; rank == v.rank && k < len(step.Signals); k++ {
				step.Signals[k].Step = at
			}
		}
	}
	return true
}

func always(harm func(*victim)) func(*victim) bool {
	return func(v *victim) bool { harm(v); return true }
}

func toWait(harm func(*victim) bool) func(*victim) bool {
	return func(v *victim) bool { return v.wait != nil && harm(v) }
}

func toDelivery(harm func(*victim) bool) func(*victim) bool {
	return toWait(func(v *victim) bool { return v.wait.Kind == plan.Delivered && harm(v) })
}

func toCredit(harm func(*victim) bool) func(*victim) bool {
	return toWait(func(v *victim) bool { return v.wait.Kind != plan.Delivered && harm(v) })
}

func toMove(harm func(*victim) bool) func(*victim) bool {
	return func(v *victim) bool { return v.move != nil && harm(v) }
}

func rewiring(change func(v *victim, wait *plan.Signal, step *int)) func(*victim) bool {
	return func(v *victim) bool { return v.rewire(func(w *plan.Signal, step *int) { change(v, w, step) }) }
}

var cut = always(func(v *victim) { disconnect(v.Plan, v.rank, v.index, *v.wait) })

// harms lists ways to damage a plan. Each reports whether it applied. Some can leave the plan right, as when a credit
// is implied by another, and then at least that percentage must be rejected.
var harms = []struct {
	name    string
	percent int
	apply   func(*victim) bool
}{
	{"drop a wait", 100, toWait(always(func(v *victim) { v.step.Waits = without(v.step.Waits, *v.wait) }))},
	{"retarget a wait", 100, toWait(always(func(v *victim) { v.wait.Peer = v.other(v.wait.Peer, v.Ranks) }))},
	{"duplicate a wait", 100, toWait(always(func(v *victim) { connect(v.Plan, v.rank, v.index, *v.wait) }))},
	{"drop a delivery", 100, toDelivery(cut)},
	{"await a delivery later", 90, toDelivery(rewiring(func(_ *victim, _ *plan.Signal, step *int) { *step++ }))},
	{"drop a credit", 90, toCredit(cut)},
	{"retarget a credit", 90, toCredit(rewiring(func(v *victim, w *plan.Signal, _ *int) { w.Peer = v.other(w.Peer, v.Ranks) }))},
	{"await a credit later", 90, toCredit(rewiring(func(_ *victim, _ *plan.Signal, step *int) { *step++ }))},
	{"give a credit sooner", 90, toCredit(rewiring(func(_ *victim, w *plan.Signal, _ *int) { w.Step-- }))},
	{"take an older credit", 90, toCredit(rewiring(func(_ *victim, w *plan.Signal, _ *int) { w.Back++ }))},
	{"change a credit's kind", 90, toCredit(rewiring(func(_ *victim, w *plan.Signal, _ *int) { w.Kind = plan.Fetched + plan.Released - w.Kind }))},
	{"drop a source", 100, toMove(always(func(v *victim) { v.move.Sources = without(v.move.Sources, *pick(v.random, v.move.Sources)) }))},
	{"duplicate a source", 100, toMove(always(func(v *victim) { v.move.Sources = append(v.move.Sources, *pick(v.random, v.move.Sources)) }))},
	{"redirect a source", 95, toMove(func(v *victim) bool { return v.redirect(pick(v.random, v.move.Sources)) })},
	{"drop a destination", 95, toMove(always(func(v *victim) {
		v.move.Destinations = without(v.move.Destinations, *pick(v.random, v.move.Destinations))
	}))},
	{"duplicate a destination", 100, toMove(always(func(v *victim) {
		v.move.Destinations = append(v.move.Destinations, *pick(v.random, v.move.Destinations))
	}))},
	{"redirect a destination", 95, toMove(func(v *victim) bool { return v.redirect(pick(v.random, v.move.Destinations)) })},
	{"duplicate a move", 100, toMove(always(func(v *victim) { v.step.Moves = append(v.step.Moves, *v.move) }))},
	{"mislabel a slice", 100, toMove(always(func(v *victim) { v.move.Slice++ }))},
	{"flip a red", 100, toMove(always(func(v *victim) { v.move.Red = !v.move.Red }))},
	{"flip a partial source", 100, toMove(always(func(v *victim) { v.move.Sources[0].Partial = !v.move.Sources[0].Partial }))},
	{"flip a partial destination", 100, toMove(always(func(v *victim) {
		v.move.Destinations[0].Partial = !v.move.Destinations[0].Partial
	}))},
	{"swap two steps", 55, (*victim).swapSteps},
	{"raise the lags", 50, func(v *victim) bool {
		for i, by := v.index, 1+v.random.IntN(3); i < len(v.Schedules[v.rank].Steps); i++ {
			v.Schedules[v.rank].Steps[i].Lag += by
		}
		return v.index > 0
	}},
	{"use one set", 90, func(v *victim) bool {
		had := v.Sets
		v.Sets = 1
		return had == 2 && v.Slots > 0
	}},
}

// victims returns a source of plans of 2 to 8 ranks, of which about a quarter are hierarchical.
func victims(t *testing.T, random *rand.Rand) func() *victim {
	var forms []plan.Request
	for ranks := 2; ranks <= 8; ranks++ {
		for _, r := range allForms(ranks) {
			if r.Algorithm != plan.Hierarchical || random.IntN(16) == 0 {
				forms = append(forms, r)
			}
		}
	}
	return func() *victim {
		v := &victim{Plan: newPlan(t, *pick(random, forms)), random: random}
		v.rank = random.IntN(v.Ranks)
		v.index = random.IntN(len(v.Schedules[v.rank].Steps))
		v.step = &v.Schedules[v.rank].Steps[v.index]
		v.wait, v.move = pick(random, v.step.Waits), pick(random, v.step.Moves)
		return v
	}
}

func trials(n int) int {
	if testing.Short() {
		return n / 4
	}
	return n
}

func TestProvedPlansRunRight(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	next := victims(t, random)
	for range trials(600) {
		v := next()
		require.NoError(t, executeOften(v.Plan, random), nameOf(v.Request))
	}
}

func TestDamagedPlansAreRejected(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	next := victims(t, random)
	for _, harm := range harms {
		t.Run(harm.name, func(t *testing.T) {
			rejected, seenToFail := 0, false
			for done := 0; done < trials(400); {
				v := next()
				if !harm.apply(v) {
					continue
				}
				done++
				err := plan.Verify(v.Plan)
				if err == nil {
					require.NoError(t, executeOften(v.Plan, random), "accepted %s, damaged at rank %d, step %d", nameOf(v.Request), v.rank, v.index)
					continue
				}
				rejected++
				var fault *plan.Error
				require.ErrorAs(t, err, &fault)
				require.True(t, fault.Rank >= 0 && fault.Rank < v.Ranks, err)
				require.True(t, fault.Step >= 0 && fault.Step < len(v.Schedules[fault.Rank].Steps), err)
				seenToFail = seenToFail || harm.percent == 100 || executeOften(v.Plan, random) != nil
			}
			require.GreaterOrEqual(t, 100*rejected, harm.percent*trials(400))
			// Execution has no fences, so to it every kind of signal is the same.
			require.True(t, seenToFail || harm.name == "change a credit's kind", "execution cannot see this damage")
		})
	}
}

func TestNonsenseNeverPanics(t *testing.T) {
	random := rand.New(rand.NewPCG(7, 8))
	next := victims(t, random)
	for range trials(8000) {
		v := next()
		fields := []*int{&v.Ranks, &v.Root, &v.Slices, &v.Slots, &v.Sets, &v.Machine.GroupSize, &v.step.Lag}
		for _, s := range []*plan.Signal{v.wait, pick(random, v.step.Signals)} {
			if s != nil {
				fields = append(fields, &s.Peer, &s.Step, &s.Back)
				s.Kind += plan.SignalKind(random.IntN(20) / 19 * random.IntN(256))
			}
		}
		if v.move != nil {
			for _, p := range []*plan.Place{pick(random, v.move.Sources), pick(random, v.move.Destinations)} {
				fields = append(fields, &v.move.Slice, &p.Rank, &p.Index)
				p.Area += plan.Area(random.IntN(10) / 9 * (random.IntN(7) - 3))
			}
		}
		v.Collective += plan.Collective(random.IntN(10) / 9 * (random.IntN(7) - 3))
		**pick(random, fields) = *pick(random, []int{math.MinInt, -2, -1, 0, 1, 2, 3, 8, 32, 1024, 1 << 32, math.MaxInt})
		if err := plan.Verify(v.Plan); err != nil {
			require.ErrorAs(t, err, new(*plan.Error))
		} else if v.Slices < 32 {
			require.NoError(t, execute(v.Plan, 3, v.InPlaceOnly(), random), nameOf(v.Request))
		}
		if _, err := plan.Measure(v.Plan); err == nil {
			require.LessOrEqual(t, v.Counters(), v.Ranks)
		}
	}
}
