package search

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/weft-gpu/weft/tuning"
)

const (
	// A choice that takes at most tie times as long as the fastest is as good, so noise does not flip a pick.
	tie = 1.02
	// A choice that rounds more than once must also be this much faster.
	roundingHandicap = 1.015
	// Finalists are within this factor of the fastest.
	finalistMargin = 1.08
	maxFinalists   = 4

	// Each candidate is timed once, the hopeful ones heatRepeats times, and the finalists finalRepeats times.
	heatRepeats, finalRepeats = 2, 5
	// Calls that take this many microseconds vary little, so their finalists are timed only longRepeats times.
	longCall, longRepeats = 500, 3
	hopefulMargin         = 2
)

// point is the search at one size.
type point struct {
	tuner *tuner
	of    tuning.Case
	bytes int64
	// tried is in the order of first timing, so defaults come before their variations.
	tried   []tuning.Choice
	timings map[tuning.Choice][]float64 // empty for a wrong result
	// preferred are the choices that win a tie, in order.
	preferred []tuning.Choice
	// steady is the best choice that rounds once, if the collective reduces.
	pick, steady tuning.Choice
}

func (t *tuner) newPoint(c tuning.Case, bytes int64) *point {
	return &point{tuner: t, of: c, bytes: bytes, timings: map[tuning.Choice][]float64{}, preferred: []tuning.Choice{t.Untuned(c, bytes)}}
}

func (p *point) prefer(choices ...tuning.Choice) {
	for _, c := range choices {
		if c != (tuning.Choice{}) && !slices.Contains(p.preferred, c) {
			p.preferred = append(p.preferred, c)
		}
	}
}

// time returns the median, or infinity if there is none. Of two timings it takes the lower, since noise adds.
func (p *point) time(c tuning.Choice) float64 {
	timings := p.timings[c]
	if len(timings) == 0 {
		return math.Inf(1)
	}
	return slices.Sorted(slices.Values(timings))[(len(timings)-1)/2]
}

// hopefulTime is the lower quartile of a preferred choice's timings, and the median of any other's. So the noisier the
// timings, the larger the gain that is needed to replace a preferred choice.
func (p *point) hopefulTime(c tuning.Choice) float64 {
	if timings := p.timings[c]; len(timings) > 0 && slices.Contains(p.preferred, c) {
		return slices.Sorted(slices.Values(timings))[(len(timings)-1)/4]
	}
	return p.time(c)
}

func (p *point) ties(c tuning.Choice) bool { return p.hopefulTime(c) <= p.time(p.pick)*tie }

// ranked returns the choices within a margin of the fastest, the fastest first.
func (p *point) ranked(margin float64) []tuning.Choice {
	ranked := slices.Clone(p.tried)
	slices.SortStableFunc(ranked, func(a, b tuning.Choice) int { return cmp.Compare(p.time(a), p.time(b)) })
	for i, c := range ranked {
		if t := p.time(c); math.IsInf(t, 1) || t > margin*p.time(ranked[0]) {
			return ranked[:i]
		}
	}
	return ranked
}

// contenders returns the choices that may win at a size nearby.
func (p *point) contenders() []tuning.Choice {
	near := p.ranked(finalistMargin)
	return append(near[:min(len(near), 2)], p.pick, p.steady)
}

// measure times the choices in turn until each has so many timings, so that drift affects all alike.
func (p *point) measure(ctx context.Context, choices []tuning.Choice, repeats int) error {
	for repeat := range repeats {
		for _, c := range choices {
			timings, tried := p.timings[c]
			if c == (tuning.Choice{}) || len(timings) > repeat || tried && len(timings) == 0 {
				continue
			}
			if !tried {
				p.tried = append(p.tried, c)
			}
			if err := p.measureOnce(ctx, c); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *point) measureOnce(ctx context.Context, c tuning.Choice) error {
	t := p.tuner
	if err := t.reasonToStop(ctx); err != nil {
		return err
	}
	us, err := t.Measure(ctx, tuning.Trial{Case: p.of, Bytes: p.bytes, Choice: c})
	if err == nil && (!(us > 0) || math.IsInf(us, 1)) {
		err = fmt.Errorf("it took %v us: want a finite time above 0", us)
	}
	if err == nil {
		p.timings[c] = append(p.timings[c], us)
		return nil
	}
	err = fmt.Errorf("%v, %d bytes, %v: %w", p.of, p.bytes, c, err)
	if !errors.Is(err, tuning.ErrWrongResult) {
		return err
	}
	p.timings[c], t.wrong = nil, cmp.Or(t.wrong, err)
	return nil
}

// heat is the first round of timing. It times new choices, and repeats those that one slow timing may have ruled out.
func (p *point) heat(ctx context.Context, choices []tuning.Choice) error {
	if err := p.measure(ctx, choices, 1); err != nil {
		return err
	}
	return p.measure(ctx, slices.Concat(p.preferred, p.ranked(hopefulMargin)), heatRepeats)
}

// search times each plan with its defaults, varies the CTAs and the tile of the best, and decides.
func (p *point) search(ctx context.Context, prune float64) error {
	candidates := p.tuner.Candidates(p.of, p.bytes)
	if err := p.heat(ctx, slices.Concat(p.preferred, promising(candidates, prune))); err != nil {
		return err
	}
	margin, plans := 1.3, 2
	if prune > tuning.DefaultPrune {
		margin, plans = 2, 4
	}
	var leaders, variations []tuning.Choice
	for _, c := range p.ranked(margin) {
		if len(leaders) < plans && !slices.ContainsFunc(leaders, func(leader tuning.Choice) bool { return samePlan(c, leader) }) {
			leaders, variations = append(leaders, c), append(variations, neighbours(candidates, c)...)
		}
	}
	if err := p.heat(ctx, variations); err != nil {
		return err
	}
	// One more step reaches the choices that differ from a leader in both.
	near := p.ranked(finalistMargin)
	if i := slices.IndexFunc(near, func(c tuning.Choice) bool { return !slices.Contains(leaders, c) && samePlan(c, near[0]) }); i >= 0 {
		if err := p.heat(ctx, neighbours(candidates, near[i])); err != nil {
			return err
		}
	}
	return p.decide(ctx, nil)
}

// promising returns each plan's defaults and its best predicted variation, unless the model rules the plan out.
func promising(candidates []tuning.Candidate, prune float64) (choices []tuning.Choice) {
	var defaults, best []tuning.Candidate
	for _, c := range candidates {
		switch i := slices.IndexFunc(defaults, func(d tuning.Candidate) bool { return samePlan(d.Choice, c.Choice) }); {
		case i < 0:
			defaults, best = append(defaults, c), append(best, c)
		case c.Predicted*tie < best[i].Predicted:
			best[i] = c
		}
	}
	fastest, fastestSteady := math.Inf(1), math.Inf(1)
	for _, c := range best {
		if fastest = min(fastest, c.Predicted); c.RoundsOnce() {
			fastestSteady = min(fastestSteady, c.Predicted)
		}
	}
	for i, c := range best {
		if c.Predicted == 0 || c.Predicted/prune <= fastest || c.RoundsOnce() && c.Predicted == fastestSteady {
			choices = append(choices, defaults[i].Choice, c.Choice)
		}
	}
	return choices
}

// neighbours returns the candidates that differ from a choice in its CTAs or its tile, but not both.
func neighbours(candidates []tuning.Candidate, of tuning.Choice) (choices []tuning.Choice) {
	for _, c := range candidates {
		if samePlan(c.Choice, of) && (c.CTAs == of.CTAs || c.TileBytes == of.TileBytes) {
			choices = append(choices, c.Choice)
		}
	}
	return choices
}

// decide times the finalists side by side, picks, and records what was measured.
func (p *point) decide(ctx context.Context, more []tuning.Choice) error {
	if err := p.heat(ctx, slices.Concat(p.preferred, more)); err != nil {
		return err
	}
	// More timings can drop a finalist and admit another choice, which must then be timed as well.
	for {
		finalists := p.ranked(finalistMargin)
		if len(finalists) == 0 {
			return fmt.Errorf("no candidate is right: %w", p.tuner.wrong)
		}
		p.pick = p.first(func(tuning.Choice) bool { return true })
		finalists = append(finalists[:min(len(finalists), maxFinalists)], p.pick)
		for _, c := range p.ranked(finalistMargin) {
			if slices.Contains(p.preferred, c) {
				finalists = append(finalists, c)
			}
		}
		repeats := finalRepeats
		if p.time(p.pick) > longCall {
			repeats = longRepeats
		}
		if !slices.ContainsFunc(finalists, func(c tuning.Choice) bool { return len(p.timings[c]) < repeats }) {
			break
		}
		if err := p.measure(ctx, finalists, repeats); err != nil {
			return err
		}
	}
	if p.steady = p.pick; p.of.Collective.Reduces() && !p.pick.RoundsOnce() {
		p.steady = p.first(tuning.Choice.RoundsOnce)
	}
	p.record()
	return nil
}

// first returns the most preferred of the allowed choices that tie with the fastest of them.
func (p *point) first(allowed func(tuning.Choice) bool) tuning.Choice {
	handicap := func(c tuning.Choice) float64 {
		if p.of.Collective.Reduces() && !c.RoundsOnce() {
			return roundingHandicap
		}
		return 1
	}
	choices := slices.DeleteFunc(slices.Concat(p.preferred, p.tried), func(c tuning.Choice) bool {
		return !allowed(c) || len(p.timings[c]) == 0
	})
	best := math.Inf(1)
	for _, c := range choices {
		best = min(best, p.time(c)*handicap(c))
	}
	if i := slices.IndexFunc(choices, func(c tuning.Choice) bool { return p.hopefulTime(c)*handicap(c) <= best*tie }); i >= 0 {
		return choices[i]
	}
	return tuning.Choice{}
}

func (p *point) record() {
	if p.tuner.Record == nil {
		return
	}
	for _, c := range p.tried {
		s := tuning.Sample{Trial: tuning.Trial{Case: p.of, Bytes: p.bytes, Choice: c}, Repeats: len(p.timings[c])}
		if s.Repeats > 0 {
			s.Microseconds = p.time(c)
		}
		p.tuner.Record(s)
	}
}

func samePlan(a, b tuning.Choice) bool { return a.Algorithm == b.Algorithm && a.Protocol == b.Protocol }
