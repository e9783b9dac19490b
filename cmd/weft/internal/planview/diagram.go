package planview

import (
	"cmp"
	"maps"
	"slices"

	"github.com/weft-gpu/weft/collectives/plan"
)

// These bound a picture's size, whatever the plan's.
const (
	maxRows = 72
	// Past this many arrows for the other slices, they would only shade the picture.
	maxFaintArrows = 700
)

// diagram is a plan's data flow on a grid, with a row for each rank or run of ranks and a column for each exchange.
// It follows slice 0, and shows the others faintly.
type diagram struct {
	ranksPerRow, rows int
	bold, faint       map[arrow]bool
	// marks says what is done with slice 0 between the exchanges.
	marks map[point]mark
	// sent holds the most slices that any rank sends in each exchange.
	sent  []int
	kinds [transferKinds]bool
}

// arrow joins the row that issues a transfer to the rows at its other end.
type arrow struct {
	kind             transfer
	exchange, issuer int
	first, last      int
}

type point struct{ column, row int }

type mark struct{ reduces, keeps bool }

func newDiagram(p *plan.Plan, t *plan.Traffic) *diagram {
	d := &diagram{
		ranksPerRow: (p.Ranks + maxRows - 1) / maxRows, sent: make([]int, t.Exchanges),
		bold: map[arrow]bool{}, faint: map[arrow]bool{}, marks: map[point]mark{},
	}
	// A row should not straddle two groups.
	for size := p.Machine.GroupSize; size > 0 && size%d.ranksPerRow != 0 && d.ranksPerRow%size != 0; {
		d.ranksPerRow++
	}
	d.rows = d.row(p.Ranks-1) + 1

	sent := make([]int32, t.Exchanges*p.Ranks)
	for rank, schedule := range p.Schedules {
		for i, step := range schedule.Steps {
			d.addStep(p, rank, step.Moves, t.Starts[rank][i], func(exchange, sender int) {
				sent[exchange*p.Ranks+sender]++
				d.sent[exchange] = max(d.sent[exchange], int(sent[exchange*p.Ranks+sender]))
			})
		}
	}
	maps.DeleteFunc(d.faint, func(a arrow, _ bool) bool { return d.bold[a] })
	return d
}

func (d *diagram) row(rank int) int { return rank / d.ranksPerRow }

// addStep puts a step's fetches in one exchange, if it has any, and its sends in the next.
func (d *diagram) addStep(p *plan.Plan, rank int, moves []plan.Move, start int, send func(exchange, sender int)) {
	middle := start
	for _, move := range moves {
		for _, from := range move.Sources {
			if kind := readOf(rank, from); kind != local {
				middle = start + 1
				first, count := p.Reach(rank, from)
				d.addArrow(move.Slice, arrow{kind, start, d.row(rank), d.row(first), d.row(first + count - 1)})
				for peer := range count {
					send(start, first+peer)
				}
			}
		}
	}
	for _, move := range moves {
		// Where reds add in place, the first that is known of a result is that it is passed on.
		d.addMark(move.Slice, middle, rank, mark{reduces: len(move.Sources) > 1, keeps: p.InPlaceOnly() && !move.Red})
		for _, to := range move.Destinations {
			first, count := p.Reach(rank, to)
			arrival := middle
			if kind := writeOf(rank, &move, to); kind != local {
				arrival++
				d.addArrow(move.Slice, arrow{kind, middle, d.row(rank), d.row(first), d.row(first + count - 1)})
				send(middle, rank)
			}
			for peer := range count {
				d.addMark(move.Slice, arrival, first+peer, mark{reduces: move.Red, keeps: to.Area == plan.Output && !move.Red})
			}
		}
	}
}

func (d *diagram) addArrow(slice int, a arrow) {
	d.kinds[a.kind] = true
	if slice == 0 {
		d.bold[a] = true
	} else if d.faint != nil {
		if d.faint[a] = true; len(d.faint) > maxFaintArrows {
			d.faint = nil
		}
	}
}

func (d *diagram) addMark(slice, column, rank int, m mark) {
	if at := (point{column, d.row(rank)}); slice == 0 && m != (mark{}) {
		d.marks[at] = mark{m.reduces || d.marks[at].reduces, m.keeps || d.marks[at].keeps}
	}
}

func sortedArrows(set map[arrow]bool) []arrow {
	return slices.SortedFunc(maps.Keys(set), func(a, b arrow) int {
		return cmp.Or(cmp.Compare(a.kind, b.kind), a.exchange-b.exchange, a.issuer-b.issuer, a.first-b.first, a.last-b.last)
	})
}

func (d *diagram) sortedMarks() []point {
	return slices.SortedFunc(maps.Keys(d.marks), func(a, b point) int { return cmp.Or(a.column-b.column, a.row-b.row) })
}
