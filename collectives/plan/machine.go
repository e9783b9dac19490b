package plan

import (
	"errors"
	"fmt"
	"math"
	"slices"
)

// Machine is what a planner knows of how a team's ranks are linked. The zero Machine has no groups, and
// equal links.
type Machine struct {
	// GroupSize is the number of consecutive ranks in each group, or 0 if the team is not divided.
	GroupSize int
	// GroupMulticast says that a multicast reaches the sender's group, and not the whole team.
	GroupMulticast bool
	// Links[a][b] is the quality of the link from rank a to rank b, such as its bandwidth, or nil if unknown.
	Links [][]float64
}

// Clone returns a copy that shares no memory with m.
func (m *Machine) Clone() Machine {
	clone := *m
	clone.Links = slices.Clone(m.Links)
	for i, row := range clone.Links {
		clone.Links[i] = slices.Clone(row)
	}
	return clone
}

// Check says why the machine cannot be that of a team of so many ranks.
func (m *Machine) Check(ranks int) error {
	switch {
	case m.GroupSize < 0 || m.GroupSize > 0 && ranks%m.GroupSize != 0:
		return fmt.Errorf("the group size is %d, which does not divide the %d ranks", m.GroupSize, ranks)
	case m.GroupMulticast && m.GroupSize == 0:
		return errors.New("the machine has a multicast per group, and no group size")
	case m.Links != nil && len(m.Links) != ranks:
		return fmt.Errorf("the links have %d rows: want one for each of the %d ranks", len(m.Links), ranks)
	}
	for from, row := range m.Links {
		if len(row) != ranks {
			return fmt.Errorf("row %d of the links has %d entries: want %d", from, len(row), ranks)
		}
		for to, quality := range row {
			if !(quality >= 0) || math.IsInf(quality, 0) {
				return fmt.Errorf("the link from rank %d to rank %d has quality %v: want a finite number from 0 up", from, to, quality)
			}
		}
	}
	return nil
}
