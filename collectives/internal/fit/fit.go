package main

import (
	"math"
	"slices"
	"strconv"

	"gonum.org/v1/gonum/diff/fd"
	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/mat"

	"github.com/weft-gpu/weft/tuning/costmodel"
)

func parameters(p *costmodel.Profile) []*float64 {
	all := []*float64{&p.PerRank, &p.GeneralStep, &p.General, &p.CacheBytes, &p.MailCacheBytes}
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
		r := residuals(x)
		slopes := mat.NewDense(len(r), len(x), nil)
		fd.Jacobian(slopes, func(y, x []float64) { copy(y, residuals(x)) }, x, &fd.JacobianSettings{OriginValue: r, Step: nudge})
		var curvature mat.Dense
		var gradient, step mat.VecDense
		curvature.Mul(slopes.T(), slopes)
		gradient.MulVec(slopes.T(), mat.NewVecDense(len(r), r))
		for ; damping < 1e9; damping *= 4 {
			var damped mat.Dense
			damped.Add(&curvature, mat.NewDiagDense(len(x), slices.Repeat([]float64{damping}, len(x))))
			if step.SolveVec(&damped, &gradient) != nil {
				continue // More damping makes the equations better conditioned.
			}
			next := floats.SubTo(make([]float64, len(x)), x, step.RawVector().Data)
			if floats.Norm(residuals(next), 2) < floats.Norm(r, 2) {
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
