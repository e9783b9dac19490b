package plan

import (
	"errors"
	"fmt"
	"math"
	"slices"
)

// Machine is what a planner knows of how a team's ranks are linked. The zero Machine is one group with
// equal links.
type Machine struct {
	// GroupSize is the number of consecutive ranks in each group, or 0 if the team is not divided.
	GroupSize int
	// GroupMulticast says that a multicast reaches the sender's group, and not the whole team.
	GroupMulticast bool
	// Links[a][b] is the quality of the link from rank a to rank b, such as its bandwidth, or nil if unknown.
	Links [][]float64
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

// ringOrder returns the positions in team of its ranks, in the order that a ring should visit them. A ring
// runs at the rate of its worst link, so that is what it tries to raise. It is a heuristic: the best order
// is a travelling salesman's.
func (m *Machine) ringOrder(team []int) []int {
	n := len(team)
	order := count(n)
	if m.Links == nil {
		return order
	}
	// A ring's data goes one way and its credits the other.
	link := func(a, b int) float64 { return min(m.Links[team[a]][team[b]], m.Links[team[b]][team[a]]) }
	for i := 1; i < n; i++ {
		best := i
		for j := i + 1; j < n; j++ {
			if link(order[i-1], order[j]) > link(order[i-1], order[best]) {
				best = j
			}
		}
		chosen := order[best]
		copy(order[i+1:], order[i:best])
		order[i] = chosen
	}
	// Reversing a stretch trades two links for two others. Each trade raises the sorted list of links.
	for pass, improved := 0, true; improved && pass < n; pass++ {
		improved = false
		for i := range n {
			for j := i + 2; j < n; j++ {
				a, b, c, d := order[i], order[i+1], order[j], order[(j+1)%n]
				if a != d && isBetter(link(a, c), link(b, d), link(a, b), link(c, d)) {
					slices.Reverse(order[i+1 : j+1])
					improved = true
				}
			}
		}
	}
	return order
}

// isBetter compares two pairs of links by their worse one, and then by the other.
func isBetter(a, b, c, d float64) bool {
	return min(a, b) > min(c, d) || min(a, b) == min(c, d) && max(a, b) > max(c, d)
}
