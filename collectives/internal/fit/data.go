package main

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"math"
	"os"
	"reflect"
	"slices"

	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/tuning"
	"github.com/weft-gpu/weft/tuning/costmodel"
)

// team is a communicator that was measured.
type team struct{ ranks, maxCTAs int }

func (t team) estimator(p costmodel.Profile) (*engine.Estimator, error) {
	m := engine.Machine{Ranks: t.ranks, Multicasts: true}
	m.Assume(p)
	return engine.NewEstimator(m, t.maxCTAs, !p.Host, plan.DataCollectives()...)
}

// call is all of a trial but its choice.
type call struct {
	team
	tuning.Case
	bytes int64
}

func (c call) String() string { return fmt.Sprintf("%d ranks, %v, %d bytes", c.ranks, c.Case, c.bytes) }

// launch is the same for choices that come to the same thing.
type launch struct {
	algorithm plan.Algorithm
	work      costmodel.Work
	costmodel.Launch
}

func (l launch) equal(other launch) bool {
	return l.algorithm == other.algorithm && l.Launch == other.Launch && reflect.DeepEqual(l.work, other.work)
}

func (c call) descriptor() engine.Descriptor {
	return engine.Typical(c.Case, c.bytes, c.ranks, c.maxCTAs)
}

func (c call) launch(e *engine.Estimator, choice tuning.Choice) (launch, error) {
	d := c.descriptor()
	d.Force(choice)
	work, l, err := e.Describe(d)
	if err != nil {
		return launch{}, fmt.Errorf("%v: %w", c, err)
	}
	return launch{choice.Algorithm, *work, l}, nil
}

// timing is the mean of a launch's medians, weighted by their repeats. On cpu it is the least, since other
// processes add so much.
type timing struct {
	launch
	us      float64
	repeats int
}

// point is the timings of one call.
type point struct {
	call
	timings []timing
	best    float64
}

func (p *point) find(l launch) int {
	return slices.IndexFunc(p.timings, func(t timing) bool { return t.equal(l) })
}

func (p *point) add(l launch, s tuning.Sample, host bool) {
	i := p.find(l)
	if i < 0 {
		i, p.timings = len(p.timings), append(p.timings, timing{launch: l})
	}
	t := &p.timings[i]
	if t.repeats += s.Repeats; host && t.us > 0 {
		t.us = min(t.us, s.Microseconds)
	} else {
		t.us += (s.Microseconds - t.us) * float64(s.Repeats) / float64(t.repeats)
	}
	p.best = math.Inf(1)
	for _, t := range p.timings {
		p.best = min(p.best, t.us)
	}
}

type dataset []*point

func readSamples(path string) ([]tuning.Observation, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var r io.Reader = bytes.NewReader(text)
	if unzipped, err := gzip.NewReader(bytes.NewReader(text)); err == nil {
		r = unzipped
	}
	return tuning.ReadSamples(r)
}

func load(path string, profile costmodel.Profile) (data dataset, err error) {
	samples, err := readSamples(path)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	estimators, points := map[team]*engine.Estimator{}, map[call]*point{}
	for _, s := range samples {
		if s.Repeats < 1 || !(s.Microseconds > 0) {
			continue
		}
		c := call{team{s.Ranks, s.MaxCTAs}, s.Case, s.Bytes}
		if estimators[c.team] == nil {
			if estimators[c.team], err = c.estimator(profile); err != nil {
				return nil, err
			}
		}
		l, err := c.launch(estimators[c.team], s.Choice)
		if err != nil {
			return nil, err
		}
		if points[c] == nil {
			points[c] = &point{call: c}
			data = append(data, points[c])
		}
		points[c].add(l, s.Sample, profile.Host)
	}
	if len(data) == 0 {
		return nil, fmt.Errorf("%s has no timings", path)
	}
	return data, nil
}

func (data dataset) timings() (n int) {
	for _, p := range data {
		n += len(p.timings)
	}
	return n
}

// Factors of a point's best time.
const nearBest, anyTime = 1.5, math.MaxFloat32

// meanError is the geometric mean of the factor by which predictions are off, less 1.
func (data dataset) meanError(profile *costmodel.Profile, within float64) float64 {
	var sum, n float64
	for _, p := range data {
		for _, t := range p.timings {
			if t.us <= within*p.best {
				sum, n = sum+math.Abs(math.Log(profile.Predict(&t.work, &t.Launch)/t.us)), n+1
			}
		}
	}
	return math.Exp(sum/n) - 1
}
