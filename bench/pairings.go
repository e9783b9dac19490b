package bench

import (
	"errors"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
)

// pairing is a dtype and an op that go together.
type pairing struct {
	elementType
	reduction
}

// pairings leaves out what cannot go together if either list holds "all", and otherwise refuses it.
func (c *Config) pairings() ([]pairing, error) {
	knownTypes, knownOps := elementTypes, reductions
	if c.isNorm() {
		knownOps = knownOps[:1]
		knownTypes = slices.DeleteFunc(slices.Clone(knownTypes), func(t elementType) bool {
			return t.dtype != cftdev.Float32 && t.dtype != cftdev.Float16 && t.dtype != cftdev.BFloat16
		})
	}
	types, typeErr := choose("--datatype", knownTypes, knownTypes, c.DTypes)
	ncclOps := slices.DeleteFunc(slices.Clone(knownOps), func(r reduction) bool { return r.bitwise })
	ops, opErr := choose("--op", knownOps, ncclOps, c.Ops)
	if err := errors.Join(typeErr, opErr); err != nil {
		return nil, err
	}
	if !collectiveOf(c.Collective).Reduces() {
		ops = reductions[:1] // more ops would repeat the rows
	}
	var pairings []pairing
	for _, t := range types {
		for _, r := range ops {
			switch {
			case !r.bitwise || !t.dtype.IsFloat():
				pairings = append(pairings, pairing{t, r})
			case !c.sweepsAll():
				return nil, fmt.Errorf("--op: %s needs an integer type, and --datatype has %s", r.name, t.name)
			}
		}
	}
	return pairings, nil
}

func (c *Config) sweepsAll() bool {
	return slices.ContainsFunc(c.DTypes, isAll) || slices.ContainsFunc(c.Ops, isAll)
}

// dropUnserved does the same for the pairings that a forced algorithm refuses, once the ranks are known.
// It returns why each was left out.
func (s *settings) dropUnserved() (reasons []string, err error) {
	refusal := func(dtype cftdev.DType, op collectives.Op) error {
		_, err := collectives.Preview(collectives.Scenario{
			Collective: collectiveOf(s.Collective), Ranks: s.Ranks, DType: dtype, Op: op, Count: 1,
		}, s.choices()...)
		return err
	}
	// What is refused whatever the type is the communicator's to report, since only it knows the hardware's groups.
	if serves := refusal(cftdev.Int32, collectives.Sum) == nil; !serves {
		return nil, nil
	}
	var served []pairing
	for _, p := range s.pairings {
		if err := refusal(p.dtype, p.op); err != nil {
			reasons = append(reasons, fmt.Sprintf("%s %s: %v", p.elementType.name, p.reduction.name, err))
		} else {
			served = append(served, p)
		}
	}
	if len(reasons) > 0 && (!s.sweepsAll() || len(served) == 0) {
		return nil, fmt.Errorf("--algo: %s", reasons[0])
	}
	s.pairings = served
	return reasons, nil
}

// shape is a row's size. Only rmsnorm has a hidden size.
type shape struct{ bytes, hidden int }

// shapes lists the sizes of the rows for one dtype.
func (s *settings) shapes(elementBytes int) (shapes []shape) {
	for _, bytes := range s.Sizes {
		shapes = append(shapes, shape{bytes: bytes})
	}
	for _, hidden := range s.Hidden {
		for _, tokens := range s.Tokens {
			shapes = append(shapes, shape{tokens * hidden * elementBytes, hidden})
		}
	}
	return shapes
}

// roots lists the roots that have rows.
func (s *settings) roots() ([]int, error) {
	switch {
	case !collectiveOf(s.Collective).Rooted():
		return []int{noRoot}, nil
	case s.Root >= s.Ranks:
		return nil, fmt.Errorf("--root: %d is not one of the %d ranks, which count from 0", s.Root, s.Ranks)
	case !s.AllRoots:
		return []int{s.Root}, nil
	}
	roots := make([]int, s.Ranks)
	for rank := range roots {
		roots[rank] = rank
	}
	return roots, nil
}
