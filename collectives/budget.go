package collectives

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"

	"github.com/weft-gpu/weft/collectives/internal/engine"
)

const (
	// More CTAs than this add no bandwidth.
	maxDefaultCTAs = 64
	// A cpu rank runs all of its CTAs on one core.
	defaultHostCTAs = 1
	// Each cpu device has the room of an H100, so that the communicators that fit it also fit GPUs.
	hostResidentCTAs = 264
)

// ranksOn counts the members on a member's device, and those of them that are in this process.
func ranksOn(of engine.Member, members []engine.Member) (all, local int) {
	for _, m := range members {
		if m.Info.ID != of.Info.ID || !m.Info.GPU && (m.Device == nil || m.Device != of.Device) {
			continue
		}
		if all++; m.Device != nil {
			local++
		}
	}
	return max(all, 1), local
}

// halfOf returns the most CTAs that a default communicator takes on a GPU with room for so many, so that two fit.
func halfOf(resident int) int {
	half := resident / 2
	if half > maxDefaultCTAs {
		half = 1 << (bits.Len(uint(half)) - 1) // Powers of two divide the usual sizes evenly.
	}
	return half
}

// defaultCTAs shares out half of each GPU's room. resident is that room, by rank.
func defaultCTAs(members []engine.Member, resident []int) int {
	ctas := maxDefaultCTAs
	for rank, m := range members {
		sharing, _ := ranksOn(m, members)
		ctas = min(ctas, halfOf(resident[rank])/sharing)
	}
	return max(ctas, 1)
}

// reserveCTAs settles the cap, and returns a release for each rank. Each process has its own budget, so a rank also
// reserves CTAs for the ranks of other processes on its GPU.
func (s *settings) reserveCTAs(members []engine.Member, resident []int) ([]func(), error) {
	gpu := members[0].Info.GPU
	if !gpu {
		resident = slices.Repeat([]int{hostResidentCTAs}, len(members))
	}
	if s.defaults.Channels == 0 {
		if s.defaults.Channels = defaultCTAs(members, resident); !gpu {
			s.defaults.Channels, s.gpuCTAs = defaultHostCTAs, s.defaults.Channels
		}
	}
	s.Channels = s.defaults.Channels
	releases := make([]func(), len(members))
	for rank, m := range members {
		if m.Device == nil {
			continue
		}
		all, local := ranksOn(m, members)
		total := cmp.Or(s.gpuCTAs, s.Channels) * all
		if !gpu { // A team that needs more stands for one on several GPUs.
			total = min(total, halfOf(hostResidentCTAs))
		}
		var err error
		s.reservedCTAs = total / local
		if releases[rank], err = m.Device.ReserveCTAs(s.reservedCTAs, resident[rank]+s.idleCTAs); err != nil {
			callAll(releases)
			return nil, fmt.Errorf("rank %d: %w; close a communicator, or ask for fewer with WithMaxCTAs", rank, err)
		}
	}
	s.idleCTAs = 0 // Children must not inherit it.
	return releases, nil
}

func callAll(functions []func()) {
	for _, f := range functions {
		if f != nil {
			f()
		}
	}
}
