package plan_test

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/weft-gpu/weft/collectives/plan"
)

// value is what a place holds: one slice of the message, reduced over some ranks in that order.
type value struct {
	slice int
	ranks []int
}

// moment is a step of one rank.
type moment struct{ rank, step int }

// clock holds, per rank, how many of its steps are known to have ended.
type clock []int

func (c clock) follows(m moment) bool { return c[m.rank] > m.step }

type letter struct {
	from, to, step, slice int
}

// simulation runs a plan on symbols. Clocks make its findings hold for every order in which ranks might run.
type simulation struct {
	*plan.Plan
	inPlace bool

	clocks  []clock
	letters map[letter]clock // signals that nobody has waited for yet
	values  map[plan.Place]value
	writes  map[plan.Place]moment
	reads   map[plan.Place][]moment
}

// simulate returns every rank's output, or the first rule that the plan breaks.
func simulate(p *plan.Plan, inPlace bool) (map[plan.Place]value, error) {
	s := &simulation{
		Plan: p, inPlace: inPlace, letters: map[letter]clock{},
		values: map[plan.Place]value{}, writes: map[plan.Place]moment{}, reads: map[plan.Place][]moment{},
	}
	if len(p.Schedules) != p.Ranks {
		return nil, fmt.Errorf("%d schedules for %d ranks", len(p.Schedules), p.Ranks)
	}
	for range p.Ranks {
		s.clocks = append(s.clocks, make(clock, p.Ranks))
	}
	for progress := true; progress; {
		progress = false
		for rank := range p.Ranks {
			for s.canStep(rank) {
				if err := s.step(rank); err != nil {
					return nil, fmt.Errorf("rank %d, step %d: %w", rank, s.clocks[rank][rank], err)
				}
				progress = true
			}
		}
	}
	if err := s.checkEnd(); err != nil {
		return nil, err
	}
	maps.DeleteFunc(s.values, func(at plan.Place, _ value) bool { return at.Area != plan.Output })
	return s.values, s.checkOutputs()
}

func (s *simulation) canStep(rank int) bool {
	steps, next := s.Schedules[rank].Steps, s.clocks[rank][rank]
	return next < len(steps) && !slices.ContainsFunc(steps[next].Waits, func(w plan.Signal) bool {
		return s.letters[letter{w.Peer, rank, w.Step, w.Slice}] == nil
	})
}

func (s *simulation) step(rank int) error {
	own := s.clocks[rank]
	now := moment{rank, own[rank]}
	step := s.Schedules[rank].Steps[now.step]
	for _, w := range step.Waits {
		awaited := letter{w.Peer, rank, w.Step, w.Slice}
		for peer, ended := range s.letters[awaited] {
			own[peer] = max(own[peer], ended)
		}
		delete(s.letters, awaited)
	}
	for _, move := range step.Moves {
		if first := step.Moves[0]; len(move.Sources) != len(first.Sources) || len(move.Destinations) != len(first.Destinations) {
			return errors.New("moves differ in shape")
		}
		if err := s.move(now, move); err != nil {
			return err
		}
	}
	own[rank]++
	sent := slices.Clone(own)
	for _, signal := range step.Signals {
		l := letter{rank, signal.Peer, signal.Step, signal.Slice}
		if signal.Step != now.step || signal.Peer == rank || s.letters[l] != nil {
			return fmt.Errorf("signal %+v is misnumbered, repeated or to itself", signal)
		}
		s.letters[l] = sent
	}
	return nil
}

func (s *simulation) move(now moment, move plan.Move) error {
	if len(move.Sources) == 0 || len(move.Destinations) == 0 {
		return errors.New("a move lacks a source or a destination")
	}
	result := value{slice: move.Slice}
	for _, from := range move.Sources {
		v, err := s.read(now, from)
		if err != nil {
			return fmt.Errorf("source %+v %w", from, err)
		}
		if v.slice != move.Slice {
			return fmt.Errorf("source %+v holds slice %d, not %d", from, v.slice, move.Slice)
		}
		result.ranks = append(result.ranks, v.ranks...)
	}
	for i, to := range move.Destinations {
		if i > 0 && to.Rank == now.rank {
			return errors.New("a local destination is not the first")
		}
		if err := s.write(now, to, result); err != nil {
			return fmt.Errorf("destination %+v %w", to, err)
		}
	}
	// A move reads its sources before it writes, so it may overwrite them.
	for _, from := range move.Sources {
		s.reads[s.memory(from)] = append(s.reads[s.memory(from)], now)
	}
	return nil
}

// sliceAt returns the slice of the message that a place in an input or output stands for.
func (s *simulation) sliceAt(at plan.Place) int {
	if at.Area == plan.Input && s.Collective == plan.AllGather || at.Area == plan.Output && s.Collective == plan.ReduceScatter {
		return at.Rank + at.Index*s.Slices // out of range unless Index is 0
	}
	return at.Index
}

// memory gives the same name to places that share memory in place.
func (s *simulation) memory(at plan.Place) plan.Place {
	if s.inPlace && at.Area != plan.Mailbox {
		return plan.Place{Area: plan.Output, Rank: at.Rank, Index: s.sliceAt(at)}
	}
	return at
}

func (s *simulation) read(now moment, from plan.Place) (value, error) {
	written, isWritten := s.writes[s.memory(from)]
	switch {
	case from.Rank != now.rank && (!s.Direct || from.Area != plan.Input):
		return value{}, errors.New("is out of reach")
	case from.Area == plan.Input && isWritten:
		return value{}, errors.New("was overwritten")
	case from.Area == plan.Input:
		return value{s.sliceAt(from), []int{from.Rank}}, nil
	case !isWritten || !s.clocks[now.rank].follows(written):
		return value{}, errors.New("may be read before it is written")
	}
	return s.values[from], nil
}

func (s *simulation) write(now moment, to plan.Place, v value) error {
	_, isWritten := s.writes[s.memory(to)]
	switch {
	case isWritten:
		return errors.New("is written twice")
	case slices.ContainsFunc(s.reads[s.memory(to)], func(read moment) bool { return !s.clocks[now.rank].follows(read) }):
		return errors.New("may be overwritten before it is read")
	case to.Area == plan.Input, to.Area == plan.Output && to.Rank != now.rank && !s.Direct:
		return errors.New("is out of reach")
	case to.Area == plan.Mailbox:
		want := plan.Slot{Sender: now.rank, Partial: len(v.ranks) > 1 && len(v.ranks) < s.Ranks}
		if slots := s.Schedules[to.Rank].Slots; to.Index >= len(slots) || slots[to.Index] != want {
			return fmt.Errorf("is not declared as %+v", want)
		}
	}
	s.writes[s.memory(to)], s.values[to] = now, v
	return nil
}

func (s *simulation) checkEnd() error {
	for rank, schedule := range s.Schedules {
		if s.clocks[rank][rank] < len(schedule.Steps) {
			return fmt.Errorf("deadlock: rank %d waits at step %d", rank, s.clocks[rank][rank])
		}
	}
	if len(s.letters) > 0 {
		return fmt.Errorf("nobody waits for %d signals", len(s.letters))
	}
	for rank, schedule := range s.Schedules {
		for index := range schedule.Slots {
			if n := len(s.reads[plan.Place{Area: plan.Mailbox, Rank: rank, Index: index}]); n != 1 {
				return fmt.Errorf("slot %d of rank %d is read %d times", index, rank, n)
			}
		}
	}
	for at, written := range s.writes {
		s.reads[at] = append(s.reads[at], written)
	}
	for at, uses := range s.reads {
		if slices.ContainsFunc(uses, func(use moment) bool { return !s.clocks[at.Rank].follows(use) }) {
			return fmt.Errorf("rank %d may end while a peer still uses %+v", at.Rank, at)
		}
	}
	return nil
}

func (s *simulation) checkOutputs() error {
	perRank := s.Slices
	if s.Collective == plan.ReduceScatter {
		perRank = 1
	}
	if s.Collective != plan.AllReduce && s.Slices != s.Ranks || len(s.values) != s.Ranks*perRank {
		return fmt.Errorf("%d outputs are written, of %d slices", len(s.values), s.Slices)
	}
	everyone := make([]int, s.Ranks)
	for rank := range everyone {
		everyone[rank] = rank
	}
	for at, v := range s.values {
		want := everyone
		if s.Collective == plan.AllGather {
			want = []int{at.Index}
		}
		if v.slice != s.sliceAt(at) || v.slice >= s.Slices || !slices.Equal(slices.Sorted(slices.Values(v.ranks)), want) {
			return fmt.Errorf("output %+v holds slice %d of ranks %v", at, v.slice, v.ranks)
		}
		if first := s.values[plan.Place{Area: plan.Output, Index: at.Index}]; s.Collective == plan.AllReduce && !slices.Equal(v.ranks, first.ranks) {
			return fmt.Errorf("output %+v is reduced in another order than rank 0's", at)
		}
	}
	return nil
}
