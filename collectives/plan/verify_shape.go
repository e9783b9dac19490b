package plan

import (
	"errors"
	"fmt"
)

// The verifier's limits. The largest plans for MaxRanks take about half of each.
const (
	maxSteps = 1 << 22
	maxItems = 1 << 25
	maxSlots = 8 * MaxRanks
)

// The kernels' limits.
const (
	maxLag  = 31
	maxBack = 2
	// An mbarrier phase counts up to 2^20-1 written units of 16 bytes, and a block is at most 16 KiB. A multicast
	// counts once. Gets and pullReds do not add up: a kernel fetches one buffer's worth in a phase of its own.
	maxPutsPerStep = (1<<20 - 1) / (16 << 10 / 16)
)

// shape checks what can be seen one step at a time, so that later passes may index by any field.
type shape struct {
	*Plan
	steps, items int
	// slotArea is Mailbox or Accumulator, once the plan has named a slot.
	slotArea Area
}

func checkShape(p *Plan) error {
	if err := checkFields(p); err != nil {
		return err
	}
	s := shape{Plan: p}
	for rank, schedule := range p.Schedules {
		if len(schedule.Steps) == 0 {
			return stepFault(rank, 0, "the rank has no steps")
		}
		lag := 0
		for i := range schedule.Steps {
			if err := s.checkStep(rank, i, &schedule.Steps[i], lag); err != nil {
				return stepFault(rank, i, "%v", err)
			}
			lag = schedule.Steps[i].Lag
		}
	}
	return nil
}

func checkFields(p *Plan) error {
	switch {
	case p == nil:
		return planFault("the plan is nil")
	case !p.Collective.Valid():
		return planFault("unknown collective %v", p.Collective)
	case p.Ranks < 1 || p.Ranks > MaxRanks:
		return planFault("%d ranks: want 1 to %d", p.Ranks, MaxRanks)
	case len(p.Schedules) != p.Ranks:
		return planFault("%d schedules for %d ranks", len(p.Schedules), p.Ranks)
	case p.Root < 0 || p.Root >= p.Ranks:
		return planFault("root is %d: want 0 to %d", p.Root, p.Ranks-1)
	case p.Slices < 1 || p.Slices > MaxRanks:
		return planFault("%d slices: want 1 to %d", p.Slices, MaxRanks)
	case p.Slices != p.Ranks && p.Collective.PerRank():
		return planFault("%d slices: %v has one for each of its %d ranks", p.Slices, p.Collective, p.Ranks)
	case p.Slots < 0 || p.Slots > maxSlots:
		return planFault("%d slots: want 0 to %d", p.Slots, maxSlots)
	case p.Sets != 1 && p.Sets != 2:
		return planFault("%d sets of slots: want 1 or 2", p.Sets)
	case p.InPlaceOnly() && p.OutOfPlaceOnly():
		return planFault("the plan can run neither in place nor out of place")
	}
	if err := p.Machine.Check(p.Ranks); err != nil {
		return planFault("%v", err)
	}
	return nil
}

func (s *shape) spend(items int) error {
	if s.items += items; s.items > maxItems || s.steps > maxSteps {
		return fmt.Errorf("the plan is too large to verify: the limits are %d steps, and %d signals and accesses", maxSteps, maxItems)
	}
	return nil
}

func (s *shape) checkStep(rank, index int, step *Step, earlierLag int) error {
	s.steps++
	if err := s.spend(len(step.Waits) + len(step.Signals)); err != nil {
		return err
	}
	if step.Lag < earlierLag || step.Lag > maxLag {
		return fmt.Errorf("the lag is %d: want %d to %d", step.Lag, earlierLag, maxLag)
	}
	for _, wait := range step.Waits {
		if err := s.checkSignal(wait); err != nil {
			return fmt.Errorf("a wait %w", err)
		}
		if wait.Step < 0 || wait.Step >= len(s.Schedules[wait.Peer].Steps) {
			return fmt.Errorf("waits for step %d of rank %d, which has no such step", wait.Step, wait.Peer)
		}
	}
	for _, signal := range step.Signals {
		if err := s.checkSignal(signal); err != nil {
			return fmt.Errorf("a signal %w", err)
		}
		if signal.Step != index {
			return fmt.Errorf("its signal to rank %d says that it is from step %d", signal.Peer, signal.Step)
		}
	}
	puts := 0
	for i := range step.Moves {
		move := &step.Moves[i]
		if err := s.checkMove(rank, move); err != nil {
			return fmt.Errorf("move %d %w", i, err)
		}
		if puts += len(move.Destinations); move.Destinations[0].Rank == rank {
			puts--
		}
	}
	if puts > maxPutsPerStep {
		return fmt.Errorf("%d puts and reds of a block may overflow an mbarrier phase, which holds %d", puts, maxPutsPerStep)
	}
	return nil
}

func (s *shape) checkSignal(signal Signal) error {
	switch {
	case signal.Kind < Delivered || signal.Kind > Released:
		return fmt.Errorf("is of unknown kind %v", signal.Kind)
	case signal.Peer < 0 || signal.Peer >= s.Ranks:
		return fmt.Errorf("names rank %d: want 0 to %d", signal.Peer, s.Ranks-1)
	case signal.Back < 0 || signal.Back > maxBack:
		return fmt.Errorf("reaches %d rounds back: want 0 to %d", signal.Back, maxBack)
	case signal.Kind == Delivered && signal.Back != 0:
		return errors.New("for a delivery reaches into another round")
	}
	return nil
}

func (s *shape) checkMove(rank int, move *Move) error {
	switch {
	case !s.Collective.MovesData():
		return errors.New("is in a Barrier, which has no data")
	case len(move.Sources) == 0:
		return errors.New("has no source")
	case len(move.Destinations) == 0:
		return errors.New("has no destination")
	case move.Slice < 0 || move.Slice >= s.Slices:
		return fmt.Errorf("is of slice %d: want 0 to %d", move.Slice, s.Slices-1)
	case !s.Collective.Reduces() && (move.Red || len(move.Sources) > 1 || move.Sources[0].Rank == Everyone):
		return fmt.Errorf("reduces, which %v does not", s.Collective)
	}
	ownBuffers := 0
	for _, from := range move.Sources {
		if from.Rank == rank && from.Area < Mailbox {
			ownBuffers++
		}
		switch err := s.checkPlace(rank, from); {
		case err != nil:
			return err
		case from.Rank == Everyone && len(move.Sources) > 1:
			return errors.New("has a pullRed that is not its only source")
		case ownBuffers > 1:
			return errors.New("has more than one source in the rank's own input and output")
		case from.Area == Accumulator && from.Rank != rank:
			return fmt.Errorf("reads %s, which only its owner can empty", describe(from))
		}
	}
	for i, to := range move.Destinations {
		switch err := s.checkPlace(rank, to); {
		case err != nil:
			return err
		case to.Rank == rank && move.Red:
			return errors.New("has a red with a local destination")
		case to.Rank == rank && i > 0:
			return errors.New("has a local destination that is not its first")
		case to.Area == Accumulator && !move.Red:
			return fmt.Errorf("overwrites %s, which takes only reds", describe(to))
		case to.Area == Input && !s.InPlaceOnly():
			return fmt.Errorf("writes %s", describe(to))
		}
	}
	return nil
}

func (s *shape) checkPlace(rank int, place Place) error {
	if place.Area > Accumulator || place.Rank < Everyone || place.Rank >= s.Ranks ||
		place.Index < 0 || place.Index >= s.lengthOf(place.Area) {
		return fmt.Errorf("names %s, which does not exist", describe(place))
	}
	first, count := s.Reach(rank, place)
	switch {
	case place.Area >= Mailbox && s.slotArea != 0 && s.slotArea != place.Area:
		return errors.New("mixes mailboxes and accumulators, which share the slots' numbers")
	case place.Area >= Mailbox:
		s.slotArea = place.Area
	case place.Rank != rank && !s.Direct:
		return fmt.Errorf("reaches %s, and the plan is not direct", describe(place))
	case (count > 1 || first != s.Root) && s.onlyAtRoot(place.Area):
		return fmt.Errorf("names %s, but in a %v only the root has one", describe(place), s.Collective)
	}
	return s.spend(count)
}

// lengthOf returns the number of places in a rank's area.
func (p *Plan) lengthOf(area Area) int {
	switch {
	case area >= Mailbox:
		return p.Slots
	case !p.Collective.MovesData():
		return 0
	case p.isShare(area):
		return 1
	}
	return p.Slices
}

// isShare reports whether an area holds only the rank's own slice.
func (p *Plan) isShare(area Area) bool {
	c := p.Collective
	return c.PerRank() && (area == Input && !c.Input().PerRank || area == Output && !c.Output().PerRank)
}

func (p *Plan) onlyAtRoot(area Area) bool {
	return area == Input && p.Collective.Input().RootOnly || area == Output && p.Collective.Output().RootOnly
}
