package costmodel

import (
	"slices"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/tuning"
)

// A warp moves blocks of 512 bytes, and has up to eight in flight.
const blockBytes, portDepth = 512, 8

// stagedPairDepth is the blocks that the staged direct kernel takes from each of two sources at once.
const stagedPairDepth = 6

// Stage stands for Steps steps of a rank that have the same shape.
type Stage struct {
	Steps, Moves int
	// Each move has so many Sources, makes so many Fetches and Sends, and may be Switched: a multicast or a pullRed.
	Sources, Fetches, Sends int
	Switched                bool
	// Signals and Credits are those that a step gives.
	Signals, Credits int
}

// Counts is what the model expects of the busiest rank. Tests compare it with what the kernels do.
type Counts struct {
	// Messages is the headers, signals, credits and counter updates that the rank sends.
	// CTAMessages is one CTA's, without the headers.
	Messages, CTAMessages int64
	// RoundTrips is the fetches and blocking submits of data that a warp waits for in a row, and Transfers those it issues.
	RoundTrips, Transfers int64
}

// stagesOf returns a rank's stages, and the transfers and signals in them.
func stagesOf(p *plan.Plan, rank int, multicasts bool) (stages []Stage, load int) {
	for _, step := range p.Schedules[rank].Steps {
		s := Stage{Moves: len(step.Moves)}
		remote := func(places []plan.Place) (count int) {
			for _, place := range places {
				if _, reached := p.Reach(rank, place); place.Rank == plan.Everyone && multicasts {
					count, s.Switched = count+1, true
				} else if place.Rank != rank {
					count += reached
				}
			}
			return count
		}
		for _, move := range step.Moves {
			s.Fetches, s.Sends = max(s.Fetches, remote(move.Sources)), max(s.Sends, remote(move.Destinations))
			s.Sources = max(s.Sources, len(move.Sources), s.Fetches)
		}
		for _, signal := range step.Signals {
			switch {
			case signal.Peer == rank:
			case signal.Kind == plan.Released && signal.Back > 0:
				s.Credits++
			default:
				s.Signals++
			}
		}
		load += s.Moves*(s.Fetches+s.Sends) + s.Signals + s.Credits
		i := slices.IndexFunc(stages, func(other Stage) bool { other.Steps = 0; return other == s })
		if i < 0 {
			i, stages = len(stages), append(stages, s)
		}
		stages[i].Steps++
	}
	return stages, load
}

// Count returns what a launch of the plan is expected to do. It allocates nothing.
func (w *Work) Count(l *Launch) (c Counts) {
	signalled := l.Protocol == tuning.Bulk || l.Protocol == tuning.Counted && !l.Counts
	for i := range w.Stages {
		s := &w.Stages[i]
		steps := int64(s.Steps)
		if c.CTAMessages += steps * int64(s.Credits) * max(0, l.Rounds-l.Sets); signalled {
			c.CTAMessages += steps * int64(s.Signals) * l.Rounds
		}
		trips, transfers := s.waits(l)
		c.RoundTrips, c.Transfers = c.RoundTrips+steps*l.Rounds*trips, c.Transfers+steps*l.Rounds*transfers
	}
	if c.Messages = c.CTAMessages; !l.SignalsOnce {
		c.Messages *= l.CTAs
	}
	c.Messages += int64(w.Ranks - 1)
	return c
}

// waits returns a warp's round trips and transfers in one step.
func (s *Stage) waits(l *Launch) (trips, transfers int64) {
	var submits int64
	if l.Submits && s.Sends > 0 {
		submits = 1
	}
	moves, batches := int64(s.Moves), ceilDiv(int64(s.Fetches), portDepth)
	turns := func(depth int64) int64 { return ceilDiv(moves*ceilDiv(l.SlotBytes, depth*blockBytes), l.Warps) }
	// The blocks of all sources share the port.
	depth := max(1, portDepth/max(1, int64(s.Sources)))
	each, transfers := batches+submits, int64(s.Fetches+s.Sends)
	switch {
	case l.Specialised && l.Protocol == tuning.Packet: // A warp sends a batch of moves at once, and other CTAs the rest.
		transfers, moves, depth = transfers*min(moves, portDepth), min(moves, 1), 1
	case l.Specialised: // Staged blocks are twice as long, but for a pair's.
		if depth = min(depth, portDepth/2); l.Submits && s.Sources == 2 {
			depth = stagedPairDepth
		} else if l.Submits {
			depth *= 2
		}
		if s.Sources > portDepth { // A large team sends a block only between its batches of sources.
			each = ceilDiv(int64(s.Sources), portDepth) + submits
			break
		}
		// A block is sent while the next is fetched.
		return turns(depth)*max(batches, submits) + min(batches, submits), turns(depth) * transfers
	case l.Protocol == tuning.Packet:
		depth = 1
	case s.Switched:
		depth = portDepth / 2
	}
	return turns(depth) * each, turns(depth) * transfers
}

func ceilDiv(a, b int64) int64 { return (a + b - 1) / b }
