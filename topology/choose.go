package topology

import (
	"cmp"
	"fmt"
	"math"
	"slices"
)

// chooser picks devices for ranks. It names them by their place in devices, which is CUDA's order.
type chooser struct {
	*Snapshot
	devices []Device
	// faulty marks the devices whose GPU is degraded, whichever peers it has.
	faulty []bool
	// qualities holds, for each pair of devices, the quality of the link in its worse direction.
	qualities [][]float64
}

func (s *Snapshot) newChooser() *chooser {
	c := &chooser{Snapshot: s, devices: s.devices()}
	var faulty []int
	for _, f := range s.ownFindings(s.VisibleGPUs()).found {
		if f.Severity == Degraded {
			faulty = append(faulty, f.GPU)
		}
	}
	for _, a := range c.devices {
		row := make([]float64, len(c.devices))
		for i, b := range c.devices {
			row[i] = min(s.quality(a.GPU, b.GPU), s.quality(b.GPU, a.GPU))
		}
		c.faulty, c.qualities = append(c.faulty, slices.Contains(faulty, a.GPU)), append(c.qualities, row)
	}
	return c
}

// merit is what sets of devices are compared by.
type merit struct {
	worst, total float64
	faulty       int
	// local counts the pairs that share a NUMA node.
	local int
}

func (m merit) with(other merit) merit {
	return merit{min(m.worst, other.worst), m.total + other.total, m.faulty + other.faulty, m.local + other.local}
}

// beats compares the worst links first, since a collective runs at their rate. If faults are refused, they count first.
func (m merit) beats(other merit, policy Policy) bool {
	const rounding = 1e-6 // of sums taken in different orders
	health := cmp.Compare(other.faulty, m.faulty)
	if policy == Refuse && health != 0 {
		return health > 0
	}
	if order := cmp.Or(cmp.Compare(m.worst, other.worst), health); order != 0 {
		return order > 0
	}
	if math.Abs(m.total-other.total) > rounding {
		return m.total > other.total
	}
	return m.local > other.local
}

// choose grows a set of n from each device in turn, and returns the best, in CUDA's order.
func (c *chooser) choose(n int, policy Policy) (chosen []int) {
	var best merit
	for seed := range c.devices {
		if set, m := c.grow(seed, n, policy); chosen == nil || m.beats(best, policy) {
			chosen, best = set, m
		}
	}
	slices.Sort(chosen)
	return chosen
}

func (c *chooser) grow(next, n int, policy Policy) (set []int, total merit) {
	total = merit{worst: math.Inf(1)}
	// gains holds the merit that each device would add to the set.
	gains, taken := make([]merit, len(c.devices)), make([]bool, len(c.devices))
	for d := range gains {
		if gains[d] = total; c.faulty[d] {
			gains[d].faulty = 1
		}
	}
	for len(set) < n {
		added := next
		set, total, taken[added] = append(set, added), total.with(gains[added]), true
		for d, quality := range c.qualities[added] {
			link := merit{worst: quality, total: quality}
			if same, _ := sameNode(&c.GPUs[c.devices[added].GPU], &c.GPUs[c.devices[d].GPU]); same {
				link.local = 1
			}
			gains[d] = gains[d].with(link)
			if !taken[d] && (taken[next] || gains[d].beats(gains[next], policy)) {
				next = d
			}
		}
	}
	return set, total
}

// arrange always goes on to the nearest device that is left, so each island's devices end up together.
func (c *chooser) arrange(left []int) (order []int) {
	for next := 0; len(left) > 0; {
		last := left[next]
		order, left, next = append(order, last), slices.Delete(left, next, next+1), 0
		for i, d := range left {
			// Any number of NVLinks counts alike: the planner orders rings and trees among those.
			if min(c.qualities[last][d], 1) > min(c.qualities[last][left[next]], 1) {
				next = i
			}
		}
	}
	return order
}

func (c *chooser) reason(order []int, rank int) string {
	if rank >= len(order) {
		return fmt.Sprintf("shared with rank %d, for want of GPUs", rank%len(order))
	}
	var reason string
	switch {
	case rank > 0:
		from, to := c.devices[order[rank-1]].GPU, c.devices[order[rank]].GPU
		path := c.Pairs[from][to].Path
		if reason = fmt.Sprintf("the nearest left to rank %d (%s)", rank-1, path); path == Unknown {
			reason = "the next, since the paths are unknown"
		} else if path == Self {
			reason = fmt.Sprintf("another MIG instance of rank %d's GPU", rank-1)
		} else if same, _ := sameNode(&c.GPUs[from], &c.GPUs[to]); same && path == SYS {
			reason += ", on the same NUMA node"
		}
	case len(order) == len(c.devices):
		reason = "the first"
	case len(order) == 1:
		reason = "the first of the healthiest"
	default:
		reason = fmt.Sprintf("the first of the %d best linked", len(order))
	}
	if c.faulty[order[rank]] {
		reason += ", although degraded"
	}
	return reason
}
