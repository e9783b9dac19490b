package engine

/*
#include "src/args.h"
*/
import "C"

import (
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/collectives/plan"
)

// variant names one encoding of one plan.
type variant struct {
	plan.Request
	protocol Protocol
	// mean gives each partial result a second slot, for its remainder.
	mean bool
}

// shape is what a launch needs to know of a variant. It is the same on every rank.
type shape struct {
	slices, slots int64
	moves         int64 // in the widest step
	senders       int64 // the most that one rank hears from
}

// program is a variant as one rank holds it.
type program struct {
	shape
	first, words int // in the rank's library
}

// library holds every program that one rank may run, so that no call has to upload anything.
type library struct {
	programs map[variant]program
	words    []uint32
}

func allRequests(ranks int) []plan.Request {
	var requests []plan.Request
	for collective := plan.AllReduce; collective <= plan.ReduceScatter; collective++ {
		for algorithm := plan.OneShot; algorithm <= plan.Ring; algorithm++ {
			request := plan.Request{Collective: collective, Algorithm: algorithm, Ranks: ranks}
			requests = append(requests, request)
			if request.Direct = plan.CanBeDirect(collective, algorithm); request.Direct {
				requests = append(requests, request)
			}
		}
	}
	return requests
}

// newLibraries returns a library for each rank.
func newLibraries(ranks int) ([]library, error) {
	libraries := make([]library, ranks)
	for rank := range libraries {
		libraries[rank].programs = map[variant]program{}
	}
	for _, request := range allRequests(ranks) {
		p, err := plan.New(request)
		if err != nil {
			return nil, err
		}
		for protocol := Packet; protocol <= Bulk; protocol++ {
			if request.Direct && protocol != Bulk {
				continue
			}
			for _, mean := range []bool{false, true} {
				if err := addPrograms(libraries, p, variant{request, protocol, mean}); err != nil {
					return nil, err
				}
			}
		}
	}
	return libraries, nil
}

func addPrograms(libraries []library, p *plan.Plan, v variant) error {
	s := shape{slices: int64(p.Slices), moves: 1, senders: 1}
	partials := false
	for _, schedule := range p.Schedules {
		s.slots = max(s.slots, int64(len(schedule.Slots)))
		partials = partials || slices.ContainsFunc(schedule.Slots, func(slot plan.Slot) bool { return slot.Partial })
		var senders []uint32
		for _, step := range schedule.Steps {
			senders = addPeers(senders, step.Waits)
			s.senders = max(s.senders, int64(len(senders)))
			s.moves = max(s.moves, int64(len(step.Moves)))
		}
	}
	e := encoder{plan: p, protocol: v.protocol}
	if v.mean && partials {
		e.remainderSlots = int(s.slots)
		s.slots *= 2
	}
	for rank := range libraries {
		l := &libraries[rank]
		if v.mean && !partials {
			l.programs[v] = l.programs[variant{v.Request, v.protocol, false}]
			continue
		}
		words := e.encode(rank)
		if len(words) > C.WEFT_MAX_PROGRAM_WORDS {
			return fmt.Errorf("the %v %v of %d ranks takes %d words, and a kernel holds %d",
				v.Algorithm, v.Collective, v.Ranks, len(words), C.WEFT_MAX_PROGRAM_WORDS)
		}
		l.programs[v] = program{s, len(l.words), len(words)}
		l.words = append(l.words, words...)
	}
	return nil
}

// encoder writes the words that args.h describes.
type encoder struct {
	plan     *plan.Plan
	protocol Protocol
	// remainderSlots is the distance from a partial mean's slot to its remainder's, or 0 for other reductions.
	remainderSlots int
}

func word(kind uint32, a, b int) uint32 {
	return (kind<<C.WEFT_FIELD_BITS|uint32(a))<<C.WEFT_FIELD_BITS | uint32(b)
}

func pair(a, b int) uint32 { return word(C.WEFT_PAIR, a, b) }

func (e *encoder) encode(rank int) []uint32 {
	steps := e.plan.Schedules[rank].Steps
	var receivers, senders []uint32
	if !e.plan.Direct {
		for _, step := range steps {
			receivers, senders = addPeers(receivers, step.Signals), addPeers(senders, step.Waits)
		}
	}
	// Mail can be sent before the peers have been heard from, but their buffers cannot be touched.
	checkStep := 0
	if !e.plan.Direct {
		checkStep = max(0, slices.IndexFunc(steps, func(step plan.Step) bool { return len(step.Waits) > 0 }))
	}
	words := slices.Concat(
		[]uint32{pair(len(steps), checkStep), pair(len(receivers), len(senders)), word(C.WEFT_PIECE, 0, 0)},
		receivers, senders)
	for _, step := range steps {
		words = append(words, e.step(rank, step)...)
	}
	return words
}

func addPeers(words []uint32, signals []plan.Signal) []uint32 {
	for _, signal := range signals {
		if peer := pair(0, signal.Peer); !slices.Contains(words, peer) {
			words = append(words, peer)
		}
	}
	return words
}

func (e *encoder) step(rank int, step plan.Step) []uint32 {
	var moves []uint32
	var last encodedMove
	for _, move := range step.Moves {
		last = e.move(rank, move)
		moves = append(moves, word(C.WEFT_PIECE, move.Slice, 0))
		moves = append(moves, slices.Concat(last.sources, last.destinations, last.remainders)...)
	}
	waits, signals := e.signals(step.Waits, last.readsRemainder), e.signals(step.Signals, len(last.remainders) > 0)
	reciprocal := ceilDiv(1<<C.WEFT_RECIPROCAL_SHIFT, int64(max(1, len(step.Moves))))
	header := []uint32{
		pair(len(waits), len(signals)),
		pair(len(step.Moves), int(reciprocal)),
		pair(len(last.sources), len(last.destinations)),
		pair(len(last.remainders), last.own),
	}
	return slices.Concat(header, waits, signals, moves)
}

// signals encodes waits or signals. A counter also counts the remainder that goes with a slice.
func (e *encoder) signals(signals []plan.Signal, withRemainder bool) []uint32 {
	piece := uint32(C.WEFT_PIECE)
	if withRemainder {
		piece += C.WEFT_WEIGHTED
	}
	var words []uint32
	for _, signal := range signals {
		switch e.protocol {
		case Counted:
			words = append(words, word(piece, signal.Slice, signal.Peer))
		case Bulk:
			words = append(words, pair(signal.Step, signal.Peer))
		case Packet:
		}
	}
	return words
}

type encodedMove struct {
	sources, destinations, remainders []uint32
	own                               int
	readsRemainder                    bool
}

func (e *encoder) move(rank int, move plan.Move) encodedMove {
	var m encodedMove
	for _, from := range move.Sources {
		remainder, split := e.remainder(from)
		if split {
			// Adding the small part first lets the weighted one restore the sum with one rounding.
			m.sources = append(m.sources, e.place(rank, remainder, 0), e.place(rank, from, C.WEFT_WEIGHTED))
			m.readsRemainder = true
			continue
		}
		m.sources = append(m.sources, e.place(rank, from, 0))
		if from.Area != plan.Mailbox && from.Rank == rank {
			m.own = len(m.sources)
		}
	}
	if move.Destinations[0].Rank == rank {
		m.own += C.WEFT_OWN_DESTINATION
	}
	for _, to := range move.Destinations {
		m.destinations = append(m.destinations, e.place(rank, to, 0))
		if remainder, split := e.remainder(to); split {
			m.remainders = append(m.remainders, e.place(rank, remainder, 0))
		}
	}
	return m
}

func (e *encoder) remainder(p plan.Place) (_ plan.Place, split bool) {
	split = e.remainderSlots != 0 && p.Area == plan.Mailbox && e.plan.Schedules[p.Rank].Slots[p.Index].Partial
	p.Index += e.remainderSlots
	return p, split
}

func (e *encoder) place(rank int, p plan.Place, flags uint32) uint32 {
	kind := [...]uint32{plan.Input: C.WEFT_INPUT, plan.Output: C.WEFT_OUTPUT, plan.Mailbox: C.WEFT_MAILBOX}[p.Area]
	switch {
	case p.Rank != rank:
		return word(kind+C.WEFT_PEER_INPUT-C.WEFT_INPUT+flags, p.Index, p.Rank)
	case p.Area == plan.Mailbox:
		slot := p.Index
		if e.remainderSlots != 0 {
			slot %= e.remainderSlots
		}
		return word(kind+flags, p.Index, e.plan.Schedules[rank].Slots[slot].Sender)
	default:
		return word(kind+flags, p.Index, 0)
	}
}
