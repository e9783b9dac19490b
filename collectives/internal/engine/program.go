package engine

/*
#include "src/frame/args.h"
*/
import "C"

import (
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/collectives/plan"
)

// encoder writes the words that args.h describes.
type encoder struct {
	plan     *plan.Plan
	protocol Protocol
	// mean gives each partial result a second slot, for its remainder.
	mean bool

	rank  int
	words []uint32
	// firstPart holds, per rank and step, the index of the first of the kernel's steps that it becomes.
	firstPart [][]int
	// senders holds, per rank and slot, who fills it.
	senders []int
	err     error
}

// newEncoder reads all of the plan, and serves any protocol that is then set.
func newEncoder(p *plan.Plan, mean bool) *encoder {
	e := &encoder{plan: p, mean: mean, firstPart: make([][]int, p.Ranks), senders: make([]int, p.Ranks*p.Slots)}
	for e.rank = range p.Ranks {
		steps := p.Schedules[e.rank].Steps
		parts := make([]int, 1, len(steps)+1)
		for i, step := range steps {
			count := 0
			e.eachPart(step.Moves, func([]plan.Move, moveShape) { count++ })
			parts = append(parts, parts[i]+count)
			for _, move := range step.Moves {
				for _, to := range move.Destinations {
					if to.Area == plan.Mailbox && to.Rank != plan.Everyone {
						e.senders[to.Rank*p.Slots+to.Index] = e.rank
					}
				}
			}
		}
		e.firstPart[e.rank] = parts
	}
	return e
}

// lastPart returns the kernel's step that gives a step's signals.
func (e *encoder) lastPart(rank, step int) int { return e.firstPart[rank][step+1] - 1 }

func (e *encoder) fit(value, bits int) uint32 {
	if value >= 1<<bits {
		e.err = fmt.Errorf("its plan has a count of %d, and a kernel's program holds up to %d", value, 1<<bits-1)
	}
	return uint32(value)
}

func (e *encoder) counts(a, b, c int) uint32 {
	const bits = C.WEFT_COUNT_BITS
	return e.fit(a, bits) | e.fit(b, bits)<<bits | e.fit(c, bits)<<(2*bits)
}

func (e *encoder) word(kind uint32, lag, a, b int) uint32 {
	const bits = C.WEFT_FIELD_BITS
	return kind<<C.WEFT_KIND_SHIFT | uint32(lag)<<C.WEFT_LAG_SHIFT | e.fit(a, bits)<<bits | e.fit(b, bits)
}

// encode appends a rank's program to words.
func (e *encoder) encode(words []uint32, rank int) ([]uint32, error) {
	e.rank, e.words = rank, words
	steps := e.plan.Schedules[rank].Steps
	// Mail can be sent before the peers have been heard from, but their buffers cannot be touched.
	check := slices.IndexFunc(steps, func(step plan.Step) bool {
		return e.plan.Direct || slices.ContainsFunc(step.Waits, func(wait plan.Signal) bool { return wait.Back == 0 })
	})
	e.words = append(e.words, e.counts(e.firstPart[rank][len(steps)], e.firstPart[rank][max(check, 0)], steps[len(steps)-1].Lag))
	for i := range steps {
		e.step(i)
	}
	if length := len(e.words) - len(words); length > C.WEFT_MAX_PROGRAM_WORDS {
		e.err = fmt.Errorf("its plan takes %d words, and a kernel holds %d", length, C.WEFT_MAX_PROGRAM_WORDS)
	}
	return e.words, e.err
}

// moveShape is what the moves of a kernel's step have in common.
type moveShape struct {
	sources, destinations, remainders, own int
	red                                    bool
}

// split reports whether a place has a remainder beside it.
func (e *encoder) split(p plan.Place) bool { return e.mean && p.Partial }

// forwards reports whether a move only passes on a partial mean. That is two plain copies, since
// normalising it again could change its bits on some ranks only.
func (e *encoder) forwards(move plan.Move) bool {
	return len(move.Sources) == 1 && e.split(move.Sources[0])
}

func (e *encoder) shapeOf(move plan.Move) moveShape {
	s := moveShape{destinations: len(move.Destinations), red: move.Red}
	if e.forwards(move) {
		s.sources = 1
		return s
	}
	for _, from := range move.Sources {
		if s.sources++; e.split(from) {
			s.sources++
		} else if from.Rank == e.rank && from.Area < plan.Mailbox {
			s.own = s.sources
		}
	}
	if e.split(move.Destinations[0]) {
		s.remainders = s.destinations
	}
	return s
}

// eachPart cuts a step's moves into runs of one shape. There is always at least one.
func (e *encoder) eachPart(moves []plan.Move, visit func([]plan.Move, moveShape)) {
	if len(moves) == 0 {
		visit(nil, moveShape{})
	}
	for len(moves) > 0 {
		s, n := e.shapeOf(moves[0]), 1
		for n < len(moves) && e.shapeOf(moves[n]) == s {
			n++
		}
		visit(moves[:n], s)
		moves = moves[n:]
	}
}

func (e *encoder) step(index int) {
	step := e.plan.Schedules[e.rank].Steps[index]
	part := e.firstPart[e.rank][index]
	e.eachPart(step.Moves, func(moves []plan.Move, s moveShape) {
		header := len(e.words)
		e.words = append(e.words, 0, 0, 0, 0)
		var waits, counted, signals, credits, moveCount int
		if part == e.firstPart[e.rank][index] {
			waits = e.added(func() { e.waits(step) })
		}
		if part == e.lastPart(e.rank, index) {
			counted = e.added(func() { e.counted(step) })
			signals = e.added(func() { e.signals(step, C.WEFT_SIGNAL) })
			credits = e.added(func() { e.signals(step, C.WEFT_CREDIT) })
		}
		for _, move := range moves {
			moveCount += e.move(move, step.Lag)
		}
		lag := step.Lag
		if s.red {
			lag += C.WEFT_STEP_REDS
		}
		lag += e.lateness(index)
		reciprocal := uint32(ceilDiv(1<<C.WEFT_RECIPROCAL_SHIFT, int64(max(1, moveCount))))
		copy(e.words[header:], []uint32{
			e.counts(waits, counted, signals),
			e.counts(moveCount, 0, 0) | reciprocal<<C.WEFT_COUNT_BITS,
			e.counts(s.sources, s.destinations, s.remainders),
			e.counts(credits, s.own, lag),
		})
		part++
	})
}

// lateness returns the flags that say which shared counters a step uses.
func (e *encoder) lateness(index int) (flags int) {
	if e.protocol != Counted || !e.plan.Algorithm.IsShot() {
		return 0
	}
	steps := e.plan.Schedules[e.rank].Steps
	if isLate(steps, index) {
		flags = C.WEFT_STEP_SENDS_LATE
	}
	for _, wait := range steps[index].Waits {
		if e.kindOf(wait) == C.WEFT_PIECE && isLate(e.plan.Schedules[wait.Peer].Steps, wait.Step) {
			return flags | C.WEFT_STEP_AWAITS_LATE
		}
	}
	return flags
}

func (e *encoder) added(add func()) int {
	before := len(e.words)
	add()
	return len(e.words) - before
}

// kindOf returns the word that carries a signal, or WEFT_COUNTS if it needs none.
func (e *encoder) kindOf(signal plan.Signal) uint32 {
	switch {
	case signal.Peer == e.rank && e.protocol == Packet:
		return C.WEFT_COUNTS
	case signal.Kind == plan.Released:
		return C.WEFT_CREDIT
	case signal.Kind == plan.Fetched || signal.Peer == e.rank || e.protocol == Bulk:
		return C.WEFT_SIGNAL
	case e.protocol == Counted:
		return C.WEFT_PIECE
	default:
		return C.WEFT_COUNTS
	}
}

// waits lists the pieces first.
func (e *encoder) waits(step plan.Step) {
	for _, wait := range step.Waits {
		if e.kindOf(wait) == C.WEFT_PIECE {
			e.pieces(e.plan.Schedules[wait.Peer].Steps[wait.Step], wait.Peer, e.rank, step.Lag)
		}
	}
	for _, wait := range step.Waits {
		if kind := e.kindOf(wait); kind != C.WEFT_COUNTS && kind != C.WEFT_PIECE {
			word := e.word(kind, e.plan.Schedules[wait.Peer].Steps[wait.Step].Lag, e.lastPart(wait.Peer, wait.Step), wait.Peer)
			e.words = append(e.words, word|uint32(wait.Back)<<C.WEFT_BACK_SHIFT)
		}
	}
}

func (e *encoder) counted(step plan.Step) {
	if e.protocol != Counted {
		return
	}
	for _, move := range step.Moves {
		for _, to := range move.Destinations {
			first, count := e.plan.Reach(e.rank, to)
			for peer := first; peer < first+count; peer++ {
				if peer != e.rank {
					e.piece(move, to, peer, step.Lag)
				}
			}
		}
	}
}

// pieces lists what a sender's step delivers to a receiver.
func (e *encoder) pieces(step plan.Step, sender, receiver, lag int) {
	for _, move := range step.Moves {
		for _, to := range move.Destinations {
			if to.Rank == receiver || to.Rank == plan.Everyone {
				e.piece(move, to, sender, lag)
			}
		}
	}
}

func (e *encoder) piece(move plan.Move, to plan.Place, peer, lag int) {
	word := e.word(C.WEFT_PIECE, lag, move.Slice, peer)
	if e.split(to) {
		word |= C.WEFT_WEIGHTED
	}
	e.words = append(e.words, word)
}

// signals lists the peers that get a signal of one kind. One serves all of a peer's waits.
func (e *encoder) signals(step plan.Step, kind uint32) {
	const none = 3
	var backs [MaxRanks]uint8 // none less the least Back
	for _, signal := range step.Signals {
		if signal.Peer != e.rank && e.kindOf(signal) == kind {
			backs[signal.Peer] = max(backs[signal.Peer], none-uint8(signal.Back))
		}
	}
	var common uint8
	for distance := 1; distance < e.plan.Ranks && len(step.Signals) > 0; distance++ {
		peer := (e.rank + distance) % e.plan.Ranks
		if backs[peer] == 0 {
			continue
		}
		if common != 0 && common != backs[peer] {
			e.err = fmt.Errorf("a step of rank %d signals for two different rounds", e.rank)
		}
		common = backs[peer]
		e.words = append(e.words, e.word(kind, 0, 0, peer)|uint32(none-common)<<C.WEFT_BACK_SHIFT)
	}
}

// move returns the number of moves that the kernel makes of it.
func (e *encoder) move(move plan.Move, lag int) int {
	piece := e.word(C.WEFT_PIECE, lag, move.Slice, 0)
	places := func(list []plan.Place, remainder bool) {
		for _, p := range list {
			e.words = append(e.words, e.place(p, lag, remainder))
		}
	}
	if e.forwards(move) {
		for _, remainder := range [...]bool{false, true} {
			e.words = append(e.words, piece)
			places(move.Sources, remainder)
			places(move.Destinations, remainder)
		}
		return 2
	}
	e.words = append(e.words, piece)
	for _, from := range move.Sources {
		if e.split(from) {
			// Adding the small part first lets the weighted one restore the sum with one rounding.
			e.words = append(e.words, e.place(from, lag, true), e.place(from, lag, false)|C.WEFT_WEIGHTED)
		} else {
			e.words = append(e.words, e.place(from, lag, false))
		}
	}
	places(move.Destinations, false)
	if e.split(move.Destinations[0]) {
		places(move.Destinations, true)
	}
	return 1
}

func (e *encoder) place(p plan.Place, lag int, remainder bool) uint32 {
	kind, index, peer := C.WEFT_INPUT+uint32(min(p.Area, plan.Mailbox)), p.Index, 0
	switch {
	case p.Rank == plan.Everyone:
		kind += C.WEFT_OF_EVERYONE
	case p.Rank != e.rank:
		kind, peer = kind+C.WEFT_OF_PEER, p.Rank
	case p.Area == plan.Mailbox:
		peer = e.senders[p.Rank*e.plan.Slots+p.Index]
	}
	if remainder {
		index += e.plan.Slots
	}
	return e.word(kind, lag, index, peer)
}
