package main

import (
	"math"
	"slices"
	"strconv"

	"github.com/weft-gpu/weft/tuning/costmodel"
)

func parameters(p *costmodel.Profile) []*float64 {
	all := []*float64{&p.Header, &p.GeneralStep, &p.General, &p.CacheBytes, &p.MailCacheBytes}
	for _, c := range []*costmodel.Costs{&p.Specialised, &p.Direct, &p.Packet, &p.Counted, &p.Bulk} {
		all = append(all, &c.Launch, &c.Exchange, &c.Step, &c.Signal, &c.Crowding, &c.CTARate, &c.CacheRate, &c.MemoryRate, &c.Polling)
	}
	return all
}

// residuals returns the errors whose squares are minimised. Timings near a point's best count most, and an
// error that all of a point's timings share counts less, since it changes no pick.
func (data dataset) residuals(profile *costmodel.Profile) (all []float64) {
	const sharedWeight, outlier = 0.4, 0.1
	all = make([]float64, 0, data.timings())
	for _, p := range data {
		first := len(all)
		var mean, weights float64
		for i := range p.timings {
			t := &p.timings[i]
			all = append(all, math.Log(profile.Predict(&t.work, &t.Launch)/t.us))
			mean, weights = mean+all[first+i]*p.best/t.us, weights+p.best/t.us
		}
		for i := range p.timings {
			r := all[first+i] - (1-sharedWeight)*mean/weights
			all[first+i] = p.best / p.timings[i].us * r / math.Sqrt(1+math.Abs(r)/outlier/2)
		}
	}
	return all
}

// fit is Levenberg and Marquardt's method on the parameters' logarithms, which keeps them positive. A weak pull
// towards the start holds those that the data says nothing of. It has no randomness, so it can be repeated.
func fit(profile *costmodel.Profile, data dataset) {
	const iterations, nudge, pull = 25, 1e-5, 0.05
	values := parameters(profile)
	start := make([]float64, len(values))
	for i, v := range values {
		start[i] = *v
	}
	residuals := func(x []float64) (r []float64) {
		for i, v := range values {
			*v, r = start[i]*math.Exp(x[i]), append(r, pull*x[i])
		}
		return append(r, data.residuals(profile)...)
	}
	x, damping := make([]float64, len(values)), 1.0
	for range iterations {
		r, slopes := residuals(x), make([][]float64, len(x))
		for i := range x {
			nudged := slices.Clone(x)
			nudged[i] += nudge
			slopes[i] = residuals(nudged)
			for j := range r {
				slopes[i][j] = (slopes[i][j] - r[j]) / nudge
			}
		}
		for ; damping < 1e9; damping *= 4 {
			next := step(slopes, r, damping)
			for i := range next {
				next[i] += x[i]
			}
			if after := residuals(next); dot(after, after) < dot(r, r) {
				x, damping = next, damping/4
				break
			}
		}
	}
	residuals(x)
	for _, v := range values {
		*v, _ = strconv.ParseFloat(strconv.FormatFloat(*v, 'g', 3, 64), 64)
	}
}

// step solves the damped normal equations. They are positive definite, so elimination needs no pivoting.
func step(slopes [][]float64, r []float64, damping float64) []float64 {
	n := len(slopes)
	rows := make([][]float64, n)
	for i := range rows {
		for j := range n {
			rows[i] = append(rows[i], dot(slopes[i], slopes[j]))
		}
		rows[i][i] += damping
		rows[i] = append(rows[i], -dot(slopes[i], r))
	}
	for i, pivot := range rows {
		for k, row := range rows {
			if factor := row[i] / pivot[i]; k != i {
				for j := range row {
					row[j] -= factor * pivot[j]
				}
			}
		}
	}
	x := make([]float64, n)
	for i, row := range rows {
		x[i] = row[n] / row[i]
	}
	return x
}

func dot(a, b []float64) (sum float64) {
	for i := range a {
		sum += a[i] * b[i]
	}
	return sum
}
