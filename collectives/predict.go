package collectives

import (
	"errors"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/tuning"
	"github.com/weft-gpu/weft/tuning/costmodel"
)

// Forecast is the cost model's view of the calls that differ from a scenario only in their size. All of its
// times are predictions. Its methods take the size of the longer buffer, up to 2^44 bytes, and never block.
type Forecast struct {
	call      engine.Descriptor
	machine   engine.Machine
	estimator *engine.Estimator
}

// Predict returns a forecast for up to 72 ranks. The options must include [WithProfile], and are otherwise
// [Preview]'s. It needs no device, and never blocks.
func Predict(s Scenario, options ...Option) (*Forecast, error) {
	f, err := s.forecast(options)
	if err == nil && f.estimator == nil {
		err = errors.New("a prediction needs WithProfile, and a collective that moves data")
	}
	if err != nil {
		return nil, fmt.Errorf("%v: %w", s.Collective, err)
	}
	return f, nil
}

// forecast has no estimator unless there is a profile and something to choose.
func (s Scenario) forecast(options []Option) (*Forecast, error) {
	settings, err := newSettings(options)
	if err != nil {
		return nil, err
	}
	f, p := &Forecast{}, settings.Profile
	if f.call, err = s.describe(settings.defaults); err != nil {
		return nil, err
	}
	f.machine = engine.Machine{
		Machine: settings.Machine, Ranks: s.Ranks, Inner: settings.Inner, Outer: settings.Outer, Counts: true, Multicasts: true,
	}
	if p.Name == "" || !s.Collective.MovesData() {
		return f, nil
	}
	if s.Ranks > engine.MaxRanks {
		return nil, fmt.Errorf("%d ranks: the cost model takes up to %d", s.Ranks, engine.MaxRanks)
	}
	f.machine.Assume(p)
	if settings.defaults.Channels == 0 {
		f.call.Channels = assumedCTAs(&p, s.Ranks)
	}
	if f.estimator, err = engine.NewEstimator(f.machine, f.call.Channels, !p.Host, s.Collective); err != nil {
		return nil, err
	}
	f.machine = f.estimator.WithSelector(f.call.Channels)
	return f, nil
}

// assumedCTAs is what defaultCTAs gives on a profile's machine.
func assumedCTAs(p *costmodel.Profile, ranks int) int {
	switch {
	case p.Host:
		return defaultHostCTAs
	case p.LinkRate == 0:
		return min(maxDefaultCTAs, 2*maxDefaultCTAs/ranks)
	default:
		return maxDefaultCTAs
	}
}

func (f *Forecast) at(bytes int64) engine.Descriptor {
	return f.call.Resized(min(bytes, maxScenarioCount), f.machine.Ranks)
}

// Algorithms returns, for each algorithm that can serve the call, its fastest choice. It keeps to a forced protocol.
func (f *Forecast) Algorithms(bytes int64) (fastest []tuning.Candidate) {
	const gain = 0.99 // A plan's defaults come before its variations, and win ties.
	for _, c := range f.estimator.Candidates(f.at(bytes)) {
		switch i := slices.IndexFunc(fastest, func(d tuning.Candidate) bool { return d.Algorithm == c.Algorithm }); {
		case f.call.Protocol != 0 && engine.Protocol(c.Protocol) != f.call.Protocol:
		case i < 0:
			fastest = append(fastest, c)
		case c.Predicted < gain*fastest[i].Predicted, c.Predicted < fastest[i].Predicted && c.Protocol != fastest[i].Protocol:
			fastest[i] = c
		}
	}
	return fastest
}

// Untuned returns the choice that a communicator without a table would make, whatever the options force.
func (f *Forecast) Untuned(bytes int64) tuning.Candidate {
	d := f.at(bytes)
	d.Algorithm, d.Protocol = 0, 0
	choice := f.machine.Untuned(d)
	d.Force(choice)
	return tuning.Candidate{Choice: choice, Predicted: f.estimator.Time(d)}
}
