package p2p

import (
	"cmp"
	"slices"
)

// confirmations is how often a slow pair is measured again before it is flagged.
const confirmations = 2

// speed turns a figure into one that is larger when it is better.
func (m measure) speed(figure float64) float64 {
	if m == latency {
		return 1 / figure
	}
	return figure
}

// leastShare is the part of its class's median speed below which a pair is slow.
func (m measure) leastShare() float64 {
	switch m {
	case latency: // Healthy pairs differ with the flag's place on the chip.
		return 1 / 1.5
	case allAtOnce: // Pairs compete, and the hardware need not be fair.
		return 0.5
	default:
		return 0.85
	}
}

// compares says whether a cell takes part in the search for outliers.
func (m measure) compares(c *Cell) bool {
	return c.Class != "" && c.Status != Failed && *c.figure(m) != nil
}

// slowPairs returns the cells that are well behind the median of their class. Of two middle figures the
// median is the better, so up to half of a class can be found slow.
func slowPairs(m measure, cells []Cell) (slow []Outlier) {
	classes := map[string][]float64{}
	for _, c := range cells {
		if m.compares(&c) {
			classes[c.Class] = append(classes[c.Class], **c.figure(m))
		}
	}
	for _, figures := range classes {
		slices.SortFunc(figures, func(a, b float64) int { return cmp.Compare(m.speed(a), m.speed(b)) })
	}
	for _, c := range cells {
		if !m.compares(&c) {
			continue
		}
		figure, middle := **c.figure(m), classes[c.Class][len(classes[c.Class])/2]
		if m.speed(figure) < m.leastShare()*m.speed(middle) {
			slow = append(slow, Outlier{Measure: string(m), From: c.From, To: c.To, Class: c.Class, Figure: figure, Median: middle})
		}
	}
	return slow
}

// outliers returns the GPUs whose whole row or column is slow, and then the other slow pairs.
func outliers(m measure, cells []Cell) (found []Outlier) {
	slow := slowPairs(m, cells)
	ranks := 0
	for _, c := range cells {
		ranks = max(ranks, c.From+1)
	}
	for rank := range ranks {
		lines := []Outlier{{From: rank, To: everyPeer}}
		if m != latency { // A round trip has no direction.
			lines = append(lines, Outlier{From: everyPeer, To: rank})
		}
		for _, line := range lines {
			if worst, ok := slowLine(m, cells, slow, line); ok {
				found = append(found, worst)
			}
		}
	}
	for _, o := range slow {
		if !slices.ContainsFunc(found, func(earlier Outlier) bool { return earlier.covers(m, pair{o.From, o.To}) }) {
			found = append(found, o)
		}
	}
	return found
}

// slowLine returns a row or column as an outlier if it has several pairs, and all are slow.
func slowLine(m measure, cells []Cell, slow []Outlier, line Outlier) (Outlier, bool) {
	members := slices.DeleteFunc(slices.Clone(slow), func(o Outlier) bool { return !line.holds(pair{o.From, o.To}) })
	compared := slices.DeleteFunc(slices.Clone(cells), func(c Cell) bool { return !m.compares(&c) || !line.holds(c.pair()) })
	if len(members) < 2 || len(members) < len(compared) {
		return Outlier{}, false
	}
	worst := slices.MinFunc(members, func(a, b Outlier) int {
		return cmp.Compare(m.speed(a.Figure)/m.speed(a.Median), m.speed(b.Figure)/m.speed(b.Median))
	})
	worst.From, worst.To = line.From, line.To
	return worst, true
}

func (o Outlier) holds(p pair) bool {
	return (o.From == p.from || o.From == everyPeer) && (o.To == p.to || o.To == everyPeer)
}

// covers says whether the outlier accounts for a cell of a matrix.
func (o Outlier) covers(m measure, p pair) bool {
	return measure(o.Measure) == m && (o.holds(p) || m == latency && o.holds(p.reversed()))
}
