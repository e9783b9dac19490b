package plan_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives/plan"
)

func input(rank, index int) plan.Place { return plan.Place{Area: plan.Input, Rank: rank, Index: index} }
func output(rank int) plan.Place       { return plan.Place{Area: plan.Output, Rank: rank} }
func mailbox(rank, index int) plan.Place {
	return plan.Place{Area: plan.Mailbox, Rank: rank, Index: index}
}

func moveOf(from plan.Place, to ...plan.Place) plan.Move {
	return plan.Move{Sources: []plan.Place{from}, Destinations: to}
}

func stepOf(p *plan.Plan, rank, index int) *plan.Step { return &p.Schedules[rank].Steps[index] }

func appendStep(p *plan.Plan, rank int, moves ...plan.Move) {
	p.Schedules[rank].Steps = append(p.Schedules[rank].Steps, plan.Step{Moves: moves})
}

// dropWaits takes away a step's waits of one kind, with their signals.
func dropWaits(p *plan.Plan, rank, index int, kind plan.SignalKind) {
	for _, wait := range slices.Clone(stepOf(p, rank, index).Waits) {
		if wait.Kind == kind {
			disconnect(p, rank, index, wait)
		}
	}
}

func TestEachRuleNamesTheRankAndStep(t *testing.T) {
	request := func(c plan.Collective, a plan.Algorithm, direct bool, by plan.Reduction) plan.Request {
		return plan.Request{Collective: c, Algorithm: a, Ranks: 4, Direct: direct, Reduction: by}
	}
	var (
		oneShot       = request(plan.AllReduce, plan.OneShot, false, plan.InRegisters)
		twoShot       = request(plan.AllReduce, plan.TwoShot, false, plan.InRegisters)
		directShot    = request(plan.AllReduce, plan.TwoShot, true, plan.InRegisters)
		directScatter = request(plan.ReduceScatter, plan.TwoShot, true, plan.InRegisters)
		gather        = request(plan.AllGather, plan.OneShot, false, plan.InRegisters)
		ring          = request(plan.AllReduce, plan.Ring, false, plan.InRegisters)
		pull          = request(plan.AllReduce, plan.Multimem, true, plan.ByPullRed)
		mirrored      = request(plan.AllReduce, plan.Multimem, false, plan.ByPullRed)
		reds          = request(plan.AllReduce, plan.Multimem, false, plan.ByRed)
		chain         = request(plan.Broadcast, plan.Ring, false, plan.InRegisters)
		reduce        = request(plan.Reduce, plan.OneShot, false, plan.InRegisters)
		allToAll      = request(plan.AllToAll, plan.OneShot, false, plan.InRegisters)
	)
	first := func(p *plan.Plan, rank, index int) *plan.Move { return &stepOf(p, rank, index).Moves[0] }
	for _, c := range []struct {
		want   string
		r      plan.Request
		damage func(*plan.Plan)
	}{
		{"rank 1, step 1: rank 1's output 0 is reduced in another order than rank 0's", oneShot, func(p *plan.Plan) { slices.Reverse(first(p, 1, 1).Sources) }},
		{"rank 1, step 1: leaves rank 1's output 0 without rank 3's", oneShot, func(p *plan.Plan) { first(p, 1, 1).Sources = first(p, 1, 1).Sources[:3] }},
		{"rank 1, step 1: reduces rank 0's contribution twice", oneShot, func(p *plan.Plan) { first(p, 1, 1).Sources[2] = first(p, 1, 1).Sources[0] }},
		{"rank 2, step 0: a move of slice 2 reads rank 0's input 1, which holds slice 1", directShot, func(p *plan.Plan) { first(p, 2, 0).Sources[0].Index = 1 }},
		{"rank 0, step 1: leaves rank 3's data in rank 0's output 0, not rank 0's", allToAll, func(p *plan.Plan) {
			moves := stepOf(p, 0, 1).Moves
			moves[0].Destinations, moves[1].Destinations = moves[1].Destinations, moves[0].Destinations
		}},
		{"rank 1, step 0: move 0 names rank 1's input 0, but in a Broadcast only the root", chain, func(p *plan.Plan) { first(p, 1, 0).Sources[0] = input(1, 0) }},
		{"rank 1, step 1: move 0 names rank 1's output 0, but in a Reduce only the root", reduce, func(p *plan.Plan) { appendStep(p, 1, moveOf(input(1, 0), output(1))) }},
		{"rank 1, step 2: move 0 writes rank 1's input 0", oneShot, func(p *plan.Plan) { appendStep(p, 1, moveOf(output(1), input(1, 0))) }},
		{"rank 0, step 0: move 0 reaches rank 1's input 0, and the plan is not direct", directShot, func(p *plan.Plan) { p.Direct = false }},
		{"rank 0, step 1: has Partial false on rank 1's mailbox 1, which holds 2 of 4", ring, func(p *plan.Plan) { first(p, 0, 1).Destinations[0].Partial = false }},
		{"writes rank 2's slot 0, which is never read", reds, func(p *plan.Plan) {
			// Rank 2 takes its result from a second accumulator, and the first keeps its sum.
			p.Slots++
			for rank := range p.Ranks {
				second := plan.Place{Area: plan.Accumulator, Rank: plan.Everyone, Index: 1}
				first(p, rank, 0).Destinations = append(first(p, rank, 0).Destinations, second)
				if second.Rank = rank; rank == 2 {
					first(p, rank, 1).Sources[0] = second
				} else {
					appendStep(p, rank, moveOf(second, output(rank)))
				}
			}
		}},
		{"rank 2, step 2: reads rank 2's accumulator 0, which may not have been written", reds, func(p *plan.Plan) { appendStep(p, 2, *first(p, 2, 1)) }},
		{"rank 0, step 2: in place, reduces rank 1's contribution twice", oneShot, func(p *plan.Plan) { appendStep(p, 0, *first(p, 0, 1)) }},
		{"rank 0, step 1: has unordered accesses to slice 3 of rank 0's output", gather, func(p *plan.Plan) {
			stepOf(p, 0, 1).Moves = append(stepOf(p, 0, 1).Moves, *first(p, 0, 1))
		}},
		{"rank 3, step 1: may end the call before the access of rank", directScatter, func(p *plan.Plan) { dropWaits(p, 3, 1, plan.Fetched) }},
		{"rank 2, step 0: races with the access of rank 1, step 1 to rank 1's slot 1 in an earlier round", oneShot, func(p *plan.Plan) {
			disconnect(p, 2, 0, plan.Signal{Kind: plan.Released, Peer: 1, Step: 1, Back: 2})
		}},
		{"rank 1, step 1: races with the access of rank 1, step 0 to rank 1's slot 1: it needs a released", mirrored, func(p *plan.Plan) {
			disconnect(p, 1, 1, plan.Signal{Kind: plan.Released, Peer: 1})
		}},
		{"rank 1, step 1: races with the access of rank 0, step 0 to rank 0's slot 1", mirrored, func(p *plan.Plan) {
			// Rank 1 still hears of it through rank 2, which has no fence for it.
			disconnect(p, 1, 1, plan.Signal{Kind: plan.Released, Peer: 0})
			connect(p, 1, 1, plan.Signal{Kind: plan.Released, Peer: 2, Step: 1})
		}},
		{"rank 3, step 1: its transfer and that of rank 1, step 0 meet at rank 2's slot 0", chain, func(p *plan.Plan) {
			appendStep(p, 3, moveOf(mailbox(2, 0), output(3)))
			connect(p, 3, 1, plan.Signal{Kind: plan.Delivered, Peer: 1})
			first(p, 1, 0).Destinations = append(first(p, 1, 0).Destinations, mailbox(3, 1))
			p.Slots++
		}},
		{"rank 3, step 0: in a later round, reuses rank 3's slot 1 before its own step 1 has read it", chain, func(p *plan.Plan) {
			p.Slots++
			first(p, 3, 0).Destinations[0] = mailbox(3, 1)
			appendStep(p, 3, moveOf(mailbox(3, 1), output(3)))
			stepOf(p, 3, 1).Lag = 2
		}},
		{"deadlock in one round", twoShot, func(p *plan.Plan) { connect(p, 0, 0, plan.Signal{Kind: plan.Released, Peer: 1, Step: 1}) }},
		{"deadlock over several rounds", oneShot, func(p *plan.Plan) {
			for rank := range p.Ranks {
				stepOf(p, rank, 1).Lag = 2
			}
		}},
		{"deadlock over many rounds", oneShot, func(p *plan.Plan) {
			for rank := range p.Ranks {
				stepOf(p, rank, 1).Lag = 9
			}
		}},
		{"rank 1, step 2: awaits the delivery of rank 0's step 0 after that of its step 1", ring, func(p *plan.Plan) {
			early := plan.Signal{Kind: plan.Delivered, Peer: 0}
			disconnect(p, 1, 1, early)
			connect(p, 1, 2, early)
		}},
		{"rank 1, step 2: the lags make it await rank 0's deliveries of different rounds out of order", twoShot, func(p *plan.Plan) { stepOf(p, 1, 2).Lag = 1 }},
		{"rank 0, step 0: writes to rank 1 with no delivered signal", chain, func(p *plan.Plan) { dropWaits(p, 1, 0, plan.Delivered) }},
		{"rank 0, step 0: signals delivered to rank 3, and writes nothing to it", chain, func(p *plan.Plan) { connect(p, 3, 0, plan.Signal{Kind: plan.Delivered}) }},
		{"rank 0, step 0: signals delivered to rank 1, which does not wait", chain, func(p *plan.Plan) { stepOf(p, 1, 0).Waits = nil }},
		{"rank 1, step 0: waits for a delivered signal from rank 0, step 0, which has none", chain, func(p *plan.Plan) { stepOf(p, 0, 0).Signals = nil }},
		{"rank 0, step 0: signals delivered to rank 2, and writes nothing to it", pull, func(p *plan.Plan) { p.Machine = plan.Machine{GroupSize: 2, GroupMulticast: true} }},
		{"rank 0, step 0: move 0 has a pullRed that is not its only source", pull, func(p *plan.Plan) { first(p, 0, 0).Sources = append(first(p, 0, 0).Sources, input(0, 0)) }},
		{"rank 0, step 0: move 0 has a red with a local destination", directShot, func(p *plan.Plan) { first(p, 0, 0).Red = true }},
		{"rank 0, step 0: move 0 has a local destination that is not its first", directShot, func(p *plan.Plan) { slices.Reverse(first(p, 0, 0).Destinations) }},
		{"rank 0, step 0: move 0 has more than one source in the rank's own", directShot, func(p *plan.Plan) { first(p, 0, 0).Sources[1] = output(0) }},
		{"rank 0, step 0: 1024 puts and reds of a block may overflow", oneShot, func(p *plan.Plan) {
			first(p, 0, 0).Destinations = slices.Repeat([]plan.Place{mailbox(1, 0)}, 1024)
		}},
		{"rank 2, step 1: the lag is 32: want 0 to 31", oneShot, func(p *plan.Plan) { stepOf(p, 2, 1).Lag = 32 }},
		{"rank 2, step 1: the lag is 0: want 1 to 31", oneShot, func(p *plan.Plan) { stepOf(p, 2, 0).Lag = 1 }},
		{"rank 2, step 0: a wait reaches 3 rounds back", oneShot, func(p *plan.Plan) { stepOf(p, 2, 0).Waits[0].Back = 3 }},
		{"rank 2, step 1: a wait for a delivery reaches into another round", oneShot, func(p *plan.Plan) { stepOf(p, 2, 1).Waits[0].Back = 1 }},
		{"rank 0, step 0: the rank has no steps", oneShot, func(p *plan.Plan) { p.Schedules[0].Steps = nil }},
		{"plan: 3 schedules for 4 ranks", oneShot, func(p *plan.Plan) { p.Schedules = p.Schedules[:3] }},
	} {
		p := newPlan(t, c.r)
		c.damage(p)
		assert.ErrorContains(t, plan.Verify(p), c.want)
	}
	assert.EqualError(t, plan.Verify(nil), "plan: the plan is nil")
}

// A wait for a later pass is no deadlock if the ranks can settle at a distance.
func TestLagsNeedNotRiseAlongAChain(t *testing.T) {
	p := newPlan(t, plan.Request{Collective: plan.Broadcast, Algorithm: plan.Ring, Ranks: 8})
	for rank := range p.Ranks {
		stepOf(p, rank, 0).Lag = 31 - 4*rank
	}
	require.NoError(t, plan.Verify(p))
}

func TestHugePlansAreRefused(t *testing.T) {
	// Shared lists make a plan that is small in memory and vast to walk.
	move := moveOf(plan.Place{Area: plan.Input, Rank: plan.Everyone}, output(0))
	p := &plan.Plan{
		Request: plan.Request{Collective: plan.AllReduce, Ranks: plan.MaxRanks, Direct: true}, Slices: 1, Sets: 1,
		Schedules: slices.Repeat([]plan.Schedule{{Steps: slices.Repeat([]plan.Step{{Moves: slices.Repeat([]plan.Move{move}, 1000)}}, 1000)}}, plan.MaxRanks),
	}
	require.ErrorContains(t, plan.Verify(p), "too large to verify")
}
