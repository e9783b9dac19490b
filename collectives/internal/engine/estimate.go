package engine

/*
#include "src/frame/args.h"
*/
import "C"

import (
	"fmt"
	"math"
	"slices"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/tuning"
	"github.com/weft-gpu/weft/tuning/costmodel"
)

// roundingHandicap is how much faster a plan must be predicted to be, to be worth rounding more than once.
const roundingHandicap = 1.1

const mostWarps, mostStagedWarps = C.WEFT_MAX_THREADS / warpThreads, C.WEFT_MAX_STAGED_THREADS / warpThreads

// route is a plan and a protocol.
type route struct {
	algorithm plan.Algorithm
	protocol  Protocol
}

// costed is a form with root 0, which stands for every root.
type costed struct {
	program
	work costmodel.Work
}

// Estimator applies the cost model to a team's plans. It is not changed once it is made.
type Estimator struct {
	// team need have only a machine and a layout.
	team  *Team
	plans map[form]*costed
	// routes lists, by collective, those that the machine and the kernels can serve in every form.
	routes [plan.CollectiveLimit][]route
}

func (m *Machine) cost(p *plan.Plan) (*costed, error) {
	work, err := costmodel.WorkOf(p, m.Switches)
	if m.Profile.PCIe && m.Links != nil && err == nil {
		work.Link = costmodel.PCIeLoad(p, m.Links)
	}
	return &costed{program{shape: shapeOf(p)}, work}, err
}

func newEstimator(t *Team, plans map[form]*costed, programs map[variant]*program) *Estimator {
	e, m := &Estimator{team: t, plans: plans}, &t.machine
	serves := map[form][Bulk + 1]bool{}
	for f := range plans {
		key := form{collective: f.collective, algorithm: f.algorithm}
		protocols := serves[key]
		for _, p := range f.protocols() {
			d := Descriptor{Collective: f.collective, Choice: Choice{Algorithm: f.algorithm, Protocol: p}}
			protocols[p] = d.checkForced(m) == nil && (p != Counted || !m.PCIe)
		}
		serves[key] = protocols
	}
	for v, p := range programs {
		if key := (form{collective: v.collective, algorithm: v.algorithm}); p.err != nil {
			protocols := serves[key]
			protocols[v.protocol] = false
			serves[key] = protocols
		}
	}
	for _, c := range plan.DataCollectives() {
		for _, a := range plan.Algorithms() {
			for p, served := range serves[form{collective: c, algorithm: a}] {
				if served {
					e.routes[c] = append(e.routes[c], route{a, Protocol(p)})
				}
			}
		}
	}
	return e
}

// NewEstimator returns an estimator for some collectives of a machine that need not exist.
func NewEstimator(m Machine, channels int, gpu bool, collectives ...plan.Collective) (*Estimator, error) {
	if err := m.Check(m.Ranks); err != nil {
		return nil, err
	}
	t := &Team{machine: m, layout: newLayout(m.Ranks, &Config{Channels: channels}, gpu)}
	plans := map[form]*costed{}
	for _, f := range m.forms() {
		if f.root != 0 || !slices.Contains(collectives, f.collective) {
			continue
		}
		p, err := plan.New(m.request(f))
		if err == nil {
			plans[f], err = m.cost(p)
		}
		if err != nil {
			return nil, err
		}
	}
	return newEstimator(t, plans, nil), nil
}

func (e *Estimator) serves(c plan.Collective, a plan.Algorithm, p Protocol) bool {
	return slices.Contains(e.routes[c], route{canonical(c, a), p})
}

// route finds the plan of a call whose algorithm and protocol are served.
func (e *Estimator) route(d Descriptor) (Call, *costmodel.Work) {
	d.Root = 0
	call := Call{Descriptor: d, form: d.form(&e.team.machine)}
	found := e.plans[call.form]
	call.program = &found.program
	return call, &found.work
}

func (e *Estimator) launch(call *Call, g *geometry) costmodel.Launch {
	m := &e.team.machine
	l := costmodel.Launch{
		Protocol: tuning.Protocol(call.Protocol), Elements: call.elements(), Sharing: max(1, m.Sharing),
		CTAs: g.channels, Rounds: g.rounds, SliceBytes: g.sliceBytes, PieceBytes: g.pieceBytes, SlotBytes: g.slotBytes,
		Sets: call.program.sets, BufferBytes: 2 * g.messageBytes,
		Submits: m.Submits, Counts: m.Counts, SignalsOnce: e.team.signalsOnce(call, g), Warps: mostWarps,
	}
	if m.Submits {
		l.Warps = mostStagedWarps
	}
	if call.Collective.Input().PerRank != call.Collective.Output().PerRank {
		l.BufferBytes = g.messageBytes + call.countBytes()
	}
	l.Specialised = call.mayBeSpecialised(m.Ranks, g)
	return l
}

func (e *Estimator) predict(call *Call, work *costmodel.Work, g *geometry) float64 {
	l := e.launch(call, g)
	return e.team.machine.Profile.Predict(work, &l)
}

// Describe returns what the cost model is told of a call that names its algorithm and protocol.
func (e *Estimator) Describe(d Descriptor) (*costmodel.Work, costmodel.Launch, error) {
	if !e.serves(d.Collective, d.Algorithm, d.Protocol) {
		return nil, costmodel.Launch{}, fmt.Errorf("the machine has no %v %v by %v", d.Algorithm, d.Collective, d.Protocol)
	}
	call, work := e.route(d)
	g := e.team.geometry(&call, e.team.layout.mailOf(&call))
	return work, e.launch(&call, &g), nil
}

// Time returns the prediction for such a call, or infinity if it cannot be served.
func (e *Estimator) Time(d Descriptor) float64 {
	if !e.serves(d.Collective, d.Algorithm, d.Protocol) {
		return math.Inf(1)
	}
	call, work := e.route(d)
	g := e.team.geometry(&call, e.team.layout.mailOf(&call))
	return e.predict(&call, work, &g)
}

// ByRule returns the size rule's choice for a call.
func (e *Estimator) ByRule(d Descriptor) tuning.Choice {
	d.applyRule(&e.team.machine)
	return d.Public()
}

// best returns the cost model's choice for a call, and its fallback. A zero choice leaves the call to the size
// rule, which the model replaces only if it gains the profile's margin. It allocates nothing.
func (e *Estimator) best(d Descriptor) (r tuning.Range) {
	m := &e.team.machine
	if m.Ranks == 1 || m.Host || m.Profile.Margin[d.Collective] == 0 {
		return r
	}
	score := func(c tuning.Candidate) float64 {
		if d.Collective.Reduces() && !c.RoundsOnce() {
			return c.Predicted * roundingHandicap
		}
		return c.Predicted
	}
	asked, ruled := d, d
	ruled.applyRule(m)
	limit := score(tuning.Candidate{Choice: ruled.Public(), Predicted: e.Time(ruled)}) * (1 - m.Profile.Margin[d.Collective])

	// Only two plans are varied: the best that rounds once, and the best of the rest.
	var leaders [2]Descriptor
	times := [2]float64{math.Inf(1), math.Inf(1)}
	for _, route := range e.routes[d.Collective] {
		// Multimem pays only where a switch does its work, and the profiles rest on no timing of a two-shot Reduce.
		d.Algorithm, d.Protocol = route.algorithm, route.protocol
		switched := d.Algorithm == plan.Multimem && m.Switches && (d.Op == 0 || d.offload().pull)
		if m.multimemIn(d.Algorithm) && !switched || d.Collective == plan.Reduce && d.Algorithm == plan.TwoShot {
			continue
		}
		kind := 0
		if !d.Algorithm.IsShot() {
			kind = 1
		}
		if t := e.Time(d); t < times[kind] {
			leaders[kind], times[kind] = d, t
		}
	}
	for kind, leader := range leaders {
		if times[kind] > variedWithin*limit || math.IsInf(times[kind], 1) {
			continue
		}
		if d.Collective.Reduces() {
			r.Fallback = r.Choice
		}
		e.vary(leader, func(c tuning.Candidate) {
			if s := score(c); s < limit {
				r.Choice, limit = c.Choice, s*variationGain
			}
		})
	}
	if m.Profile.LinkRate > 0 && d.Bytes(m.Ranks) >= fewCTAsFrom {
		exact := asked
		exact.Deterministic = true
		if r.Choice = e.fewestCTAs(asked, r.Choice); !r.Choice.RoundsOnce() {
			r.Fallback = e.fewestCTAs(exact, r.Fallback)
		}
	}
	if r.Fallback == r.Choice {
		r.Fallback = tuning.Choice{}
	}
	return r
}

// fewestCTAs halves the CTAs of a call's choice, or else of the size rule's, while they still fill the link.
func (e *Estimator) fewestCTAs(d Descriptor, c tuning.Choice) tuning.Choice {
	if c.Algorithm != 0 {
		d.Force(c)
	}
	d.applyRule(&e.team.machine)
	limit := e.Time(d) * fewCTAsWithin
	for fewer := d; d.Channels >= 2*fewestLinkCTAs; d = fewer {
		if fewer.Channels /= 2; e.Time(fewer) >= limit {
			break
		}
	}
	return d.Public()
}

const (
	// A call this long leaves the rest of the GPU to the caller, if that is predicted to take under this many times as long.
	fewCTAsFrom, fewCTAsWithin = 16 << 20, 1.025
	// No real link has been timed, so the prediction is not trusted with fewer.
	fewestLinkCTAs = 8
	// A plan whose defaults take longer than this many times the time to beat is not varied.
	variedWithin = 1.5
	// A later candidate must take at most this share of an earlier one's time.
	variationGain = 0.97
)
