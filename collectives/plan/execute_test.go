package plan_test

import (
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/weft-gpu/weft/collectives/plan"
)

// execution runs a plan on numbers, a move at a time in a random order. It is the verifier's second opinion:
// it finds only the faults that one interleaving shows, but by other means.
type execution struct {
	*plan.Plan
	rounds  int
	inPlace bool
	memory  map[address]uint64
	given   map[mark]bool
	// todo holds each rank's remaining steps, and moves what is left of the one that it has begun.
	todo  [][]turn
	moves [][]int
	// results holds the outputs as they were when their rank ended.
	results map[address]uint64
}

// address has a round for a buffer, and a set for a slot.
type address struct {
	area               plan.Area
	rank, index, round int
}

type mark struct {
	kind                        plan.SignalKind
	from, to, step, round, back int
}

type turn struct{ step, round int }

func datum(rank, slice, round int) uint64 {
	return rand.NewPCG(uint64(rank+1), uint64(slice<<8|round)).Uint64()
}

// isOwnSlice reports whether a buffer holds only its rank's slice of the message.
func (e *execution) isOwnSlice(b plan.Buffer) bool { return e.Collective.PerRank() && !b.PerRank }

func (e *execution) locate(area plan.Area, rank, index, round int) address {
	switch {
	case area >= plan.Mailbox:
		return address{area, rank, index, round % e.Sets}
	case area == plan.Input && e.isOwnSlice(e.Collective.Input()), area == plan.Output && e.isOwnSlice(e.Collective.Output()):
		index = rank
	}
	if e.inPlace {
		area = plan.Input
	}
	return address{area, rank, index, round}
}

func (e *execution) eachPiece(visit func(slice, round int)) {
	for slice := range e.Slices {
		for round := range e.rounds {
			visit(slice, round)
		}
	}
}

func execute(p *plan.Plan, rounds int, inPlace bool, random *rand.Rand) error {
	e := &execution{
		Plan: p, rounds: rounds, inPlace: inPlace, memory: map[address]uint64{}, given: map[mark]bool{},
		todo: make([][]turn, p.Ranks), moves: make([][]int, p.Ranks), results: map[address]uint64{},
	}
	for rank, schedule := range p.Schedules {
		e.eachPiece(func(slice, round int) {
			if !e.isOwnSlice(p.Collective.Input()) || slice == rank {
				e.memory[address{plan.Input, rank, slice, round}] = datum(rank, slice, round)
			}
		})
		for pass := range rounds + schedule.Steps[len(schedule.Steps)-1].Lag {
			for i, step := range schedule.Steps {
				if round := pass - step.Lag; round >= 0 && round < rounds {
					e.todo[rank] = append(e.todo[rank], turn{i, round})
				}
			}
		}
	}
	// Fixed priorities, seldom shuffled, let some ranks run as far ahead as their waits allow.
	for priorities, moved := random.Perm(p.Ranks), true; moved; {
		if moved = false; random.IntN(50) == 0 {
			priorities = random.Perm(p.Ranks)
		}
		for _, rank := range priorities {
			moved = moved || e.advance(rank, random)
		}
	}
	return e.judge()
}

func (e *execution) advance(rank int, random *rand.Rand) bool {
	if len(e.todo[rank]) == 0 {
		return false
	}
	now := e.todo[rank][0]
	step := &e.Schedules[rank].Steps[now.step]
	if len(e.moves[rank]) == 0 {
		for _, w := range step.Waits {
			if w.Back <= now.round && !e.given[mark{w.Kind, w.Peer, rank, w.Step, now.round - w.Back, w.Back}] {
				return false
			}
		}
		e.moves[rank] = random.Perm(len(step.Moves))
	}
	if len(e.moves[rank]) > 0 {
		e.carry(rank, now.round, step.Moves[e.moves[rank][0]])
		if e.moves[rank] = e.moves[rank][1:]; len(e.moves[rank]) > 0 {
			return true
		}
	}
	for _, s := range step.Signals {
		e.given[mark{s.Kind, rank, s.Peer, s.Step, now.round, s.Back}] = true
	}
	if e.todo[rank] = e.todo[rank][1:]; len(e.todo[rank]) == 0 {
		// The caller takes its result, and reuses its buffers.
		e.eachPiece(func(slice, round int) {
			e.results[address{plan.Output, rank, slice, round}] = e.memory[e.locate(plan.Output, rank, slice, round)]
		})
		e.eachPiece(func(slice, round int) {
			e.memory[address{plan.Input, rank, slice, round}], e.memory[address{plan.Output, rank, slice, round}] = 1, 1
		})
	}
	return true
}

func (e *execution) carry(rank, round int, move plan.Move) {
	var sum uint64
	for _, from := range move.Sources {
		first, count := e.Reach(rank, from)
		for owner := first; owner < first+count; owner++ {
			at := e.locate(from.Area, owner, from.Index, round)
			if sum += e.memory[at]; from.Area == plan.Accumulator {
				delete(e.memory, at)
			}
		}
	}
	for _, to := range move.Destinations {
		first, count := e.Reach(rank, to)
		for owner := first; owner < first+count; owner++ {
			if at := e.locate(to.Area, owner, to.Index, round); move.Red {
				e.memory[at] += sum
			} else {
				e.memory[at] = sum
			}
		}
	}
}

func (e *execution) judge() (err error) {
	for rank := range e.Ranks {
		if len(e.todo[rank]) > 0 {
			return errors.New("deadlock")
		}
		if !e.Collective.MovesData() || !e.Collective.Output().On(rank, e.Root) {
			continue
		}
		e.eachPiece(func(index, round int) {
			// A slice is a part of a buffer that has one per rank, and is otherwise a share of the only part.
			origin, slice := e.Collective.Source(rank, e.Root, index)
			if !e.Collective.Input().PerRank {
				slice = index
			} else if !e.Collective.Output().PerRank && index != rank {
				return
			}
			var want uint64
			for from := range e.Ranks {
				if origin == from || origin == plan.Everyone {
					want += datum(from, slice, round)
				}
			}
			if e.results[address{plan.Output, rank, index, round}] != want {
				err = fmt.Errorf("rank %d's output %d is wrong in round %d", rank, index, round)
			}
		})
	}
	return err
}

// executeOften tries each placement that the plan allows, for one round, two and several.
func executeOften(p *plan.Plan, random *rand.Rand) error {
	for _, rounds := range []int{1, 2, 5} {
		for _, inPlace := range []bool{false, true} {
			if inPlace && p.OutOfPlaceOnly() || !inPlace && p.InPlaceOnly() {
				continue
			}
			if err := execute(p, rounds, inPlace, random); err != nil {
				return fmt.Errorf("%d rounds, in place %t: %w", rounds, inPlace, err)
			}
		}
	}
	return nil
}
