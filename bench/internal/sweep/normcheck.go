package sweep

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/weft-gpu/weft/bench/internal/report"
	"github.com/weft-gpu/weft/bench/internal/rig"
	"github.com/weft-gpu/weft/internal/selftest/reference"
)

// normSlack is the relative error allowed for a norm's arithmetic in float32, before its one rounding.
const normSlack = 2e-5

// normPattern is the data of one checked call of rmsnorm. The residual is one more term of an exact sum.
type normPattern struct {
	pattern
	weight []byte
	// sums and weights are the values of the expected residual and of weight.
	sums, weights []float64
}

func (d *driver) normPattern(round uint64) *normPattern {
	terms := *d.w
	if terms.Norm == normAlone {
		terms.Ranks = 1
	}
	terms.Ranks++
	p := &normPattern{pattern: pattern{d.normTerms.Get(terms.Call, terms.Seed, round), &terms, d.team.repeats}}
	random := rand.New(rand.NewPCG(terms.Seed, round))
	for range terms.Hidden {
		sixteenths := 8 + random.Int64N(16)
		p.weight, p.weights = reference.AppendQuotient(p.weight, p.DType, sixteenths, 16), append(p.weights, float64(sixteenths)/16)
	}
	for sum := range slices.Chunk(p.Tile(0, 0), p.DType.Size()) {
		p.sums = append(p.sums, reference.DecodeFloat(p.DType, sum))
	}
	return p
}

func (p *normPattern) stage(r *rig.Rank, raw bufferPair, m report.Mode) error {
	dst, src := raw.place(p.w, r.Index, m, 0)
	norm, residual := raw.normOperands(p.w, 0), len(p.Inputs)-1
	return errors.Join(fill(r, dst, reference.Poison()), fill(r, src, p.Inputs[r.Index%residual]),
		fill(r, norm.Residual, p.Inputs[residual]), fill(r, norm.Weight, p.weight))
}

// verify counts the wrong elements of the residual and of the output.
func (p *normPattern) verify(ctx context.Context, r *rig.Rank, raw bufferPair, m report.Mode) (int, error) {
	wrong, err := p.countWrong(ctx, r, raw.normOperands(p.w, 0).Residual, p.Tile(0, 0))
	if err != nil {
		return 0, err
	}
	dst, _ := raw.place(p.w, r.Index, m, 0)
	rowBytes := len(p.weight)
	n, err := countOnHost(ctx, r, dst, rowBytes, func(chunk []byte, at int) (n int) {
		for first := 0; first < len(chunk); first += rowBytes {
			n += p.countWrongInRow(chunk[first:], (at+first)/rowBytes)
		}
		return n
	})
	return wrong + n, err
}

func (p *normPattern) countWrongInRow(got []byte, row int) (wrong int) {
	first, squares := row*len(p.weights)%len(p.sums), 0.0
	sumAt := func(column int) float64 { // no row is longer than the period
		if at := first + column; at < len(p.sums) {
			return p.sums[at]
		}
		return p.sums[first+column-len(p.sums)]
	}
	for column := range p.weights {
		squares += sumAt(column) * sumAt(column)
	}
	factor := 1 / math.Sqrt(squares/float64(len(p.weights))+normEpsilon)
	tolerance, size := math.Ldexp(1, -reference.Precision(p.DType))+normSlack, p.DType.Size()
	for column, weight := range p.weights {
		want := sumAt(column) * factor * weight
		if math.Abs(reference.DecodeFloat(p.DType, got[column*size:])-want) > tolerance*math.Abs(want) {
			wrong++
		}
	}
	return wrong
}
