package main

import (
	"fmt"
	"math"
	"slices"

	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/tuning/costmodel"
)

// gap sums up the ratios of two times.
type gap struct {
	count       int
	logs, worst float64
	at          call
}

func (g *gap) add(c call, ratio float64) {
	if g.count, g.logs = g.count+1, g.logs+math.Log(ratio); ratio > g.worst {
		g.worst, g.at = ratio, c
	}
}

func (g gap) mean() float64 { return math.Exp(g.logs / float64(g.count)) }

func (g gap) String() string {
	return fmt.Sprintf("geometric mean %+.1f%%, worst %+.1f%% (%v), at %d points", 100*g.mean()-100, 100*g.worst-100, g.at, g.count)
}

// picks compares the measured times of the model's picks, the size rule's, and the best.
type picks struct {
	overBest, overRule, ruleOverBest gap
	// changed counts the points where the model replaces the rule, and untimed those where its pick has no timing.
	changed, untimed int
}

func (p picks) String() string {
	return fmt.Sprintf("model over best: %v\nrule over best:  %v\nmodel over rule: %v\nthe model replaces the rule at %d points, %d of them untimed",
		p.overBest, p.ruleOverBest, p.overRule, p.changed, p.untimed)
}

func judge(profile costmodel.Profile, data dataset) (result picks, err error) {
	estimators, machines := map[team]*engine.Estimator{}, map[team]*engine.Machine{}
	for _, p := range data {
		if estimators[p.team] == nil {
			if estimators[p.team], err = p.estimator(profile); err != nil {
				return result, err
			}
			machines[p.team] = new(estimators[p.team].WithSelector(p.maxCTAs))
		}
		e := estimators[p.team]
		modelled, err := p.launch(e, machines[p.team].Untuned(p.descriptor()))
		if err != nil {
			return result, err
		}
		ruled, err := p.launch(e, e.ByRule(p.descriptor()))
		if err != nil {
			return result, err
		}
		model, rule := p.find(modelled), p.find(ruled)
		if !modelled.equal(ruled) {
			if result.changed++; model < 0 {
				result.untimed++
			}
		}
		if model >= 0 && rule >= 0 {
			result.overBest.add(p.call, p.timings[model].us/p.best)
			result.ruleOverBest.add(p.call, p.timings[rule].us/p.best)
			result.overRule.add(p.call, p.timings[model].us/p.timings[rule].us)
		}
	}
	return result, nil
}

// tolerated is how much slower than the size rule's a pick may be, at any point.
const tolerated = 1.05

// settleMargin gives each collective the least margin with which every pick was timed, and matches the rule's.
// Timings on cpu are too noisy for that, and the rule was not made for it.
func settleMargin(profile *costmodel.Profile, data dataset) (picks, error) {
	for _, c := range plan.DataCollectives() {
		own := slices.DeleteFunc(slices.Clone(data), func(p *point) bool { return p.Collective != c })
		for percent := 5; percent <= 100 && len(own) > 0; percent++ {
			profile.Margin[c] = float64(percent) / 100
			result, err := judge(*profile, own)
			if err != nil {
				return result, err
			}
			if profile.Host || result.overRule.worst <= tolerated && result.untimed == 0 {
				break
			}
		}
	}
	return judge(*profile, data)
}
