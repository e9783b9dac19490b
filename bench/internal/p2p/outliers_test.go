package p2p

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// matrix has a cell for each ordered pair. A figure of 0 stands for an unknown one.
func matrix(m measure, ranks int, describe func(from, to int) (class string, figure float64)) (cells []Cell) {
	for from := range ranks {
		for to := range ranks {
			if from == to {
				continue
			}
			class, figure := describe(from, to)
			c := Cell{From: from, To: to, Class: class, Status: Measured}
			if figure != 0 {
				*c.figure(m) = &figure
			}
			cells = append(cells, c)
		}
	}
	return cells
}

func TestOutliers(t *testing.T) {
	type figures = func(from, to int) (string, float64)
	flat := func(usual, odd float64, isOdd func(from, to int) bool) figures {
		return func(from, to int) (string, float64) {
			if isOdd(from, to) {
				return "NV18", odd
			}
			return "NV18", usual
		}
	}
	bridged := func(weakBridge float64) figures {
		return func(from, to int) (string, float64) {
			switch {
			case from == 5 && to == 4:
				return "NV12", weakBridge
			case from/2 == to/2:
				return "NV12", 250
			case from/4 == to/4:
				return "PXB", 24
			default:
				return "SYS", 11
			}
		}
	}
	oneCell := func(from, to int) bool { return from == 1 && to == 0 }
	gpu2 := func(from, to int) bool { return from == 2 || to == 2 }
	for name, test := range map[string]struct {
		m       measure
		ranks   int
		figures figures
		want    []Outlier
	}{
		"a small difference": {put, 8, flat(400, 345, oneCell), nil},
		"a fast pair":        {put, 8, flat(400, 900, oneCell), nil},
		"an unknown figure":  {put, 8, flat(400, 0, oneCell), nil},
		"one direction":      {put, 8, flat(400, 330, oneCell), []Outlier{{"put", 1, 0, "NV18", 330, 400}}},
		"of only two GPUs":   {get, 2, flat(400, 100, oneCell), []Outlier{{"get", 1, 0, "NV18", 100, 400}}},
		"healthy classes":    {put, 8, bridged(250), nil},
		"slow for its class": {put, 8, bridged(120), []Outlier{{"put", 5, 4, "NV12", 120, 250}}},
		"unfair shares":      {allAtOnce, 8, flat(50, 30, oneCell), nil},
		"a starved share":    {allAtOnce, 8, flat(50, 20, oneCell), []Outlier{{"all-at-once", 1, 0, "NV18", 20, 50}}},
		"a high latency, once for both directions": {
			latency, 4, flat(1, 2, func(from, to int) bool { return from+to == 1 }), []Outlier{{"latency", 0, 1, "NV18", 2, 1}},
		},
		"a GPU's latency": {latency, 4, flat(1, 2, gpu2), []Outlier{{"latency", 2, -1, "NV18", 2, 1}}},
		"a GPU that is in half of the pairs": {
			put, 4, flat(400, 200, gpu2), []Outlier{{"put", 2, -1, "NV18", 200, 400}, {"put", -1, 2, "NV18", 200, 400}},
		},
		"a column by its worst, despite a gap, and a pair beside it": {put, 8, func(from, to int) (string, float64) {
			switch {
			case to == 3:
				return "NV18", 10 * float64(from)
			case oneCell(from, to):
				return "NV18", 99
			default:
				return "NV18", 400
			}
		}, []Outlier{{"put", -1, 3, "NV18", 10, 400}, {"put", 1, 0, "NV18", 99, 400}}},
		"most of a row": {
			put, 4, flat(400, 200, func(from, to int) bool { return from == 0 && to != 2 }),
			[]Outlier{{"put", 0, 1, "NV18", 200, 400}, {"put", 0, 3, "NV18", 200, 400}},
		},
		"ranks on one device": {put, 4, func(from, to int) (string, float64) { return "", float64(1 + 100*from + to) }, nil},
	} {
		assert.Equal(t, test.want, outliers(test.m, matrix(test.m, test.ranks, test.figures)), name)
	}
}

func TestAFigureIsNeverShownAsZero(t *testing.T) {
	assert.Equal(t, "0.0004", formatFigure(0.0004))
}
