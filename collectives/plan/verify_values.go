package plan

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"slices"
)

// value names an expression over the ranks' contributions to one slice. Those below the number of ranks are
// single contributions. Equal expressions have equal names, and so equal bits.
type value int32

const nothing value = -1

// folding is how an expression combines its operands.
type folding byte

const (
	inOrder folding = iota
	// byReds is in the order of arrival. It is used only where that cannot change the bits.
	byReds
	// bySwitch is in an order that nothing promises to repeat.
	bySwitch
)

// maxValues bounds the memory for expressions, at about twice what a ring of MaxRanks needs.
const maxValues = 1 << 21

// values is a table of expressions.
type values struct {
	ranks, words int
	names        map[string]value
	// members holds a set of ranks for each value, and counts its size.
	members []uint64
	counts  []int32
	key     []byte
}

func newValues(ranks int) *values {
	v := &values{ranks: ranks, words: (ranks + 63) / 64, names: map[string]value{}}
	v.members, v.counts = make([]uint64, ranks*v.words), slices.Repeat([]int32{1}, ranks)
	for rank := range ranks {
		v.membersOf(value(rank))[rank/64] = 1 << (rank % 64)
	}
	return v
}

func (v *values) membersOf(x value) []uint64 { return v.members[int(x)*v.words:][:v.words] }

func (v *values) isPartial(x value) bool { return v.counts[x] > 1 && int(v.counts[x]) < v.ranks }

// fold names a reduction. It may reorder the operands.
func (v *values) fold(how folding, operands []value) (value, error) {
	if len(operands) == 1 {
		return operands[0], nil
	}
	if how == byReds {
		slices.Sort(operands)
	}
	v.key = append(v.key[:0], byte(how))
	for _, x := range operands {
		v.key = binary.LittleEndian.AppendUint32(v.key, uint32(x))
	}
	if known, ok := v.names[string(v.key)]; ok {
		return known, nil
	}
	result := value(len(v.counts))
	if result == maxValues {
		return nothing, fmt.Errorf("the plan is too large to verify: the limit is %d different reductions", maxValues)
	}
	v.members, v.counts = append(v.members, make([]uint64, v.words)...), append(v.counts, 0)
	all := v.membersOf(result)
	for _, x := range operands {
		for i, word := range v.membersOf(x) {
			if twice := all[i] & word; twice != 0 {
				return nothing, fmt.Errorf("reduces rank %d's contribution twice", 64*i+bits.TrailingZeros64(twice))
			}
			all[i] |= word
		}
		v.counts[result] += v.counts[x]
	}
	if how != bySwitch {
		v.names[string(v.key)] = result
	}
	return result, nil
}

// missing returns a rank that has not contributed, if there is one.
func (v *values) missing(x value) (rank int, ok bool) {
	for i, word := range v.membersOf(x) {
		if rank = 64*i + bits.TrailingZeros64(^word); ^word != 0 {
			return rank, rank < v.ranks
		}
	}
	return 0, false
}

// checkOutputs compares what a round has left with what the collective promises.
func (r *replay) checkOutputs() error {
	// results holds each slice's reduction, and the first rank to have it.
	type result struct {
		value value
		rank  int
	}
	results := slices.Repeat([]result{{nothing, 0}}, r.Slices)
	for rank := range r.Ranks {
		if r.onlyAtRoot(Output) && rank != r.Root {
			continue
		}
		for index := range r.lengthOf(Output) {
			place := Place{Area: Output, Rank: rank, Index: index}
			c := &r.cells[r.cellAt(place)]
			blamed := r.firstOf[rank+1] - 1
			if c.writes != 0 {
				blamed = r.uses[c.writes].node
			}
			if err := r.settle(c); err != nil {
				return r.fault(blamed, "%v", err)
			}
			origin, slice := r.promised(rank, index)
			switch first := &results[slice]; {
			case c.value == nothing:
				return r.fault(blamed, "%s is never written", describe(place))
			case int(c.slice) != slice:
				return r.fault(blamed, "leaves slice %d in %s, not slice %d", c.slice, describe(place), slice)
			case !r.Collective.Reduces():
				if int(c.value) != origin {
					return r.fault(blamed, "leaves rank %d's data in %s, not rank %d's", c.value, describe(place), origin)
				}
			case first.value == nothing:
				if absent, ok := r.values.missing(c.value); ok {
					return r.fault(blamed, "leaves %s without rank %d's contribution", describe(place), absent)
				}
				*first = result{c.value, rank}
			case first.value != c.value:
				if absent, ok := r.values.missing(c.value); ok {
					return r.fault(blamed, "leaves %s without rank %d's contribution", describe(place), absent)
				}
				return r.fault(blamed, "%s is reduced in another order than rank %d's, so their bits may differ", describe(place), first.rank)
			}
		}
	}
	return nil
}

// promised returns the slice that belongs at an index of a rank's output, and whose it is unless it is reduced.
func (p *Plan) promised(rank, index int) (origin, slice int) {
	origin, slice = p.Collective.Source(rank, p.Root, index)
	if !p.Collective.Input().PerRank {
		slice = index
	}
	return origin, slice
}
