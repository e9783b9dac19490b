package collectives

import (
	"fmt"
	"math/bits"

	"github.com/weft-gpu/weft/collectives/internal/engine"
)

const (
	// More CTAs than this add no bandwidth.
	maxDefaultCTAs = 64
	// A cpu rank runs all of its CTAs on one core.
	defaultHostCTAs = 1
)

// ranksOn counts the members on a device, and those of them that are in this process.
func ranksOn(id string, members []engine.Member) (all, local int) {
	for _, m := range members {
		if m.Info.ID == id {
			all++
			if m.Device != nil {
				local++
			}
		}
	}
	return all, local
}

// defaultCTAs shares out at most half of each GPU's room, so that two communicators fit. resident is that room, by rank.
func defaultCTAs(members []engine.Member, resident []int) int {
	if !members[0].Info.GPU {
		return defaultHostCTAs
	}
	ctas := maxDefaultCTAs
	for rank, m := range members {
		half := resident[rank] / 2
		if half > maxDefaultCTAs {
			half = 1 << (bits.Len(uint(half)) - 1) // Powers of two divide the usual sizes evenly.
		}
		sharing, _ := ranksOn(m.Info.ID, members)
		ctas = min(ctas, half/sharing)
	}
	return max(ctas, 1)
}

// reserveCTAs returns a release for each rank. Each process has its own budget, so a rank also reserves CTAs for the
// ranks of other processes on its GPU.
func reserveCTAs(members []engine.Member, ctas int) ([]func(), error) {
	releases := make([]func(), len(members))
	for rank, m := range members {
		if m.Device == nil {
			continue
		}
		all, local := ranksOn(m.Info.ID, members)
		var err error
		if releases[rank], err = m.Device.ReserveCTAs(ctas*all/local, m.Kernels.ResidentCTAs); err != nil {
			callAll(releases)
			return nil, fmt.Errorf("rank %d: %w; close a communicator, or ask for fewer with WithMaxCTAs", rank, err)
		}
	}
	return releases, nil
}

func callAll(functions []func()) {
	for _, f := range functions {
		if f != nil {
			f()
		}
	}
}
