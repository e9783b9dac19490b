package plan

import (
	"errors"
	"fmt"
	"slices"
)

// MaxRanks is the largest team that New accepts.
const MaxRanks = 1024

// Algorithm is a family of schedules.
type Algorithm uint8

// The algorithms. The zero Algorithm stands for a choice yet to be made, and has no plan.
const (
	// OneShot sends every rank what it needs in one exchange.
	OneShot Algorithm = iota + 1
	// TwoShot is a ReduceScatter and then an AllGather, of one exchange each. For those two
	// collectives it is the same as OneShot. In a Reduce only the root gathers.
	TwoShot
	// Ring passes slices from each rank to the next.
	Ring
	// Tree is a double binary tree, or for AllGather and ReduceScatter a schedule that doubles its stride.
	Tree
	// Multimem multicasts results, and may leave the reduction to the switch.
	Multimem
	// Hierarchical works inside each group, across the groups, and inside again.
	Hierarchical

	// AlgorithmLimit is the length of an array that any Algorithm can index.
	AlgorithmLimit = iota + 1
)

// Algorithms lists the algorithms.
func Algorithms() []Algorithm {
	return []Algorithm{OneShot, TwoShot, Ring, Tree, Multimem, Hierarchical}
}

// Valid reports whether a is one of the algorithms.
func (a Algorithm) Valid() bool { return slices.Contains(Algorithms(), a) }

// IsShot reports whether a is OneShot or TwoShot, which reduce in rank order and round once.
func (a Algorithm) IsShot() bool { return a == OneShot || a == TwoShot }

// String returns "one-shot", "two-shot", "ring", "tree", "multimem" or "hierarchical", or "auto" for zero.
func (a Algorithm) String() string {
	return nameOf(a, 0, "Algorithm", "auto", "one-shot", "two-shot", "ring", "tree", "multimem", "hierarchical")
}

// Reduction is where a plan's arithmetic is done.
type Reduction uint8

// The ways to reduce.
const (
	// InRegisters serves every type and op.
	InRegisters Reduction = iota
	// ByRed reduces into the receiver's memory. It is for a Multimem AllReduce, where contributions arrive
	// in any order, and for a direct Ring AllReduce, which must then be in place.
	ByRed
	// ByPullRed reads through the switch, which reduces on the way. It is for Multimem, also as a level.
	ByPullRed
)

func (r Reduction) String() string {
	return nameOf(r, InRegisters, "Reduction", "registers", "red", "pullRed")
}

// Request says what to plan.
type Request struct {
	Collective Collective
	Algorithm  Algorithm
	Ranks      int
	// Root is the root of a collective that has one.
	Root int
	// Direct asks for a plan that reaches into the peers' own buffers. See [Request.OutOfPlaceOnly].
	Direct    bool
	Reduction Reduction
	// Depth, if not 0, is how many slices a Ring may have in flight on a link, from 2 up. It then reuses that
	// many slots, on credit, where it would otherwise fill each once a round.
	Depth int
	// Inner and Outer are a Hierarchical plan's algorithms inside and across groups. By default Inner is
	// TwoShot, or Multimem if each group has a multicast of its own, and Outer is Ring.
	Inner, Outer Algorithm
	Machine      Machine
}

// InPlaceOnly reports whether the plan needs its output to be its input.
func (r *Request) InPlaceOnly() bool { return r.Algorithm == Ring && r.Reduction == ByRed }

// OutOfPlaceOnly reports whether the plan needs its output to be apart from its input.
func (r *Request) OutOfPlaceOnly() bool {
	return r.Direct && (r.Collective == AllToAll || r.Collective == AllReduce && r.Algorithm == OneShot)
}

// Check says why New would refuse the request. It does not look at a plan's steps: [Verify] does.
func (r *Request) Check() error {
	switch {
	case !r.Collective.Valid():
		return fmt.Errorf("unknown collective %v", r.Collective)
	case !r.Algorithm.Valid():
		return fmt.Errorf("unknown algorithm %v", r.Algorithm)
	case r.Ranks < 1 || r.Ranks > MaxRanks:
		return fmt.Errorf("%d ranks: want 1 to %d", r.Ranks, MaxRanks)
	case r.Root < 0 || r.Root >= r.Ranks:
		return fmt.Errorf("root is %d: want 0 to %d", r.Root, r.Ranks-1)
	case r.Depth < 0 || r.Depth == 1:
		return fmt.Errorf("depth is %d: want 0, or 2 or more", r.Depth)
	case !Serves(r.Algorithm, r.Collective):
		return fmt.Errorf("there is no %v %v: want %s", r.Algorithm, r.Collective, either(r.Collective.traits().algorithms))
	case r.Direct && !CanBeDirect(r.Collective, r.Algorithm):
		return fmt.Errorf("%v %v has no direct form", r.Algorithm, r.Collective)
	case !r.canReduce():
		return fmt.Errorf("this %v %v cannot reduce by %v", r.Algorithm, r.Collective, r.Reduction)
	}
	if err := r.Machine.Check(r.Ranks); err != nil {
		return err
	}
	switch {
	case r.Algorithm == Multimem && r.Machine.GroupMulticast && r.Machine.GroupSize < r.Ranks:
		return errors.New("multicast reaches only one group: use multimem as the inner level of hierarchical")
	case r.Algorithm == Hierarchical && r.Machine.GroupSize == 0:
		return errors.New("hierarchical needs groups, and the ranks form none: give a group size")
	}
	return CheckLevels(r.Inner, r.Outer)
}

// CheckLevels says why two algorithms cannot be the levels of a Hierarchical plan. Zero is the default.
func CheckLevels(inner, outer Algorithm) error {
	switch {
	case inner != 0 && (!inner.Valid() || inner == Hierarchical):
		return fmt.Errorf("the inner algorithm is %v: want one-shot, two-shot, ring, tree or multimem", inner)
	case outer != 0 && !outer.IsShot() && outer != Ring && outer != Tree:
		return fmt.Errorf("the outer algorithm is %v: want one-shot, two-shot, ring or tree", outer)
	}
	return nil
}

func (r *Request) canReduce() bool {
	switch r.Reduction {
	case InRegisters:
		return true
	case ByRed:
		return r.Collective == AllReduce && (r.Algorithm == Ring && r.Direct || r.Algorithm == Multimem && !r.Direct)
	case ByPullRed:
		inner, _ := r.Levels()
		return r.Collective.Reduces() &&
			(r.Algorithm == Multimem || r.Algorithm == Hierarchical && inner == Multimem && r.Machine.GroupMulticast)
	}
	return false
}

// Levels returns Inner and Outer, with the defaults filled in.
func (r *Request) Levels() (inner, outer Algorithm) {
	inner, outer = r.Inner, r.Outer
	if inner == 0 {
		inner = TwoShot
		if r.Machine.GroupMulticast {
			inner = Multimem
		}
	}
	if outer == 0 {
		outer = Ring
	}
	return inner, outer
}

// New makes a plan.
func New(r Request) (*Plan, error) {
	if err := r.Check(); err != nil {
		return nil, fmt.Errorf("plan: %w", err)
	}
	r.Machine = r.Machine.Clone()
	b := newBuilder(r)
	switch {
	case !r.Collective.MovesData():
	case r.Ranks == 1:
		b.step(0, b.copy(0, b.input(0, 0), b.output(0, 0)))
	case r.Collective.Unicast():
		b.deliver()
	case r.Collective.Rooted():
		b.rooted()
	case r.Algorithm == Hierarchical:
		b.hierarchical()
	default:
		b.schedule(r.Collective, r.Algorithm, b.whole())
	}
	return b.finish(), nil
}

// slices returns the number of parts that the plan cuts the message into.
func (r *Request) slices() int {
	switch {
	case r.Ranks == 1 || !r.Collective.MovesData():
		return 1
	case r.Collective.PerRank():
		return r.Ranks
	case r.Algorithm == Tree:
		return 2
	case r.Collective.Rooted() && r.Algorithm != TwoShot, r.Algorithm == OneShot, r.Algorithm == Multimem && r.Reduction == ByRed:
		return 1
	case r.Algorithm == Hierarchical:
		return r.Machine.GroupSize * r.slicesAcross()
	default:
		return r.Ranks
	}
}

// slicesAcross returns the number of slices that each team across a hierarchy's groups carries.
func (r *Request) slicesAcross() int {
	groups := r.Ranks / r.Machine.GroupSize
	switch _, outer := r.Levels(); {
	case r.Collective == AllReduce && outer == OneShot:
		return 1
	case r.Collective == AllReduce && outer == Tree:
		return min(2, groups)
	default:
		return groups
	}
}
