// Package p2p measures the link between every pair of ranks.
package p2p

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/weft-gpu/weft/bench/internal/params"
	"github.com/weft-gpu/weft/bench/internal/report"
	"github.com/weft-gpu/weft/bench/internal/rig"
	"github.com/weft-gpu/weft/internal/device"
)

// Run is bench.P2P.
func Run(ctx context.Context, config Config) (results *Results, err error) {
	if ctx == nil {
		return nil, errors.New("ctx is nil")
	}
	if config, err = config.resolve(); err != nil {
		return nil, err
	}
	files, err := params.OutputsFor(config.JSONPath)
	if err != nil {
		return nil, err
	}
	// The seed is random, so that data left in memory by an earlier run cannot pass this run's checks.
	s := &run{Config: config, seed: rand.Uint64()}
	defer func() {
		err = errors.Join(err, unlessStalled(cmp.Or(s.hooks.closeLimit, closeLimit), "closing the devices", s.close))
	}()
	if err := s.open(ctx); err != nil {
		if s.results != nil && len(s.results.openPairs()) < len(s.results.Cells) {
			return s.results, errors.Join(err, s.results.verdict())
		}
		return nil, err
	}
	if err := s.measureAll(ctx); err != nil {
		return s.results, errors.Join(err, s.results.verdict())
	}
	return s.results, errors.Join(report.Save(files, s.results, (*Results).writeCSV), s.results.verdict())
}

// run is the state of one call of Run.
type run struct {
	Config
	results   *Results
	machine   *rig.Machine
	network   network
	team      *rig.Team
	endpoints []*endpoint // by rank
	seed      uint64      // of the latest payload
}

func (s *run) open(ctx context.Context) (err error) {
	if s.machine, err = rig.OpenMachine(s.Devices, s.Transport, s.Ranks); err != nil {
		return err
	}
	s.Ranks = len(s.machine.Ranks)
	if s.machine.GPU() {
		s.Bytes = cmp.Or(s.Bytes, defaultGPUPayload)
	}
	s.Bytes = cmp.Or(s.Bytes, defaultCPUPayload)
	if err := s.machine.CheckFits("--bytes", func(ranks int) int { return ranks * s.Bytes }); err != nil {
		return err
	}
	s.network.refuse, s.network.begin = s.hooks.refuse, s.begin
	for _, dev := range s.machine.Ranks {
		s.network.devices = append(s.network.devices, (*device.Device)(dev))
	}
	if err := device.CheckQueues(s.network.devices); err != nil {
		return params.InFlag("--ngpus", err)
	}
	s.describe()
	if err := s.network.connect(ctx, s.results); err != nil {
		return err
	}
	if s.team, err = rig.NewTeam(s.machine.Ranks, s.abort); err != nil {
		return err
	}
	if len(s.network.islands) == 0 {
		return nil // The transport's kernels may not even build.
	}
	for _, r := range s.team.Ranks {
		s.begin(fmt.Sprintf("the loading of rank %d's kernels", r.Index))
		// Loading waits for the GPU's kernels, and one of a failed link check may never end.
		e := &endpoint{Rank: r, config: &s.Config}
		if err := unlessStalled(loadLimit, "loading the kernels", func() error { return e.open(ctx, s.network.transport) }); err != nil {
			return err
		}
		s.endpoints = append(s.endpoints, e)
	}
	return nil
}

func (s *run) describe() {
	s.results = &Results{
		Format: format, Version: version, Started: time.Now().UTC().Truncate(time.Second), Config: s.Config,
		Why: s.machine.Reason, Ranks: s.machine.RankIDs(), Outliers: []Outlier{}, Wrong: []Wrong{},
	}
	s.results.Devices, s.results.Versions = s.machine.Describe()
	for from := range s.Ranks {
		for to := range s.Ranks {
			if from != to {
				s.results.Cells = append(s.results.Cells, Cell{From: from, To: to, Class: s.classOf(pair{from, to}), Status: Unfinished})
			}
		}
	}
}

func (s *run) classOf(p pair) string {
	const unknown = "unknown"
	switch from, to := s.results.Ranks[p.from], s.results.Ranks[p.to]; {
	case s.hooks.class != nil:
		return s.hooks.class(p)
	case from == to:
		return ""
	case s.Class == nil:
		return unknown
	default:
		return cmp.Or(s.Class(from, to), unknown)
	}
}

func (s *run) measureAll(ctx context.Context) error {
	for _, m := range allMeasures {
		if err := s.fillMatrix(ctx, m); err != nil {
			return fmt.Errorf("measuring %s: %w", m, err)
		}
	}
	for _, p := range s.results.openPairs() {
		s.results.cell(p).Status = Measured
	}
	return nil
}

// fillMatrix measures every pair, and then again those that look slow.
func (s *run) fillMatrix(ctx context.Context, m measure) error {
	if err := s.measurePairs(ctx, m, s.results.openPairs()); err != nil {
		return err
	}
	tries := map[pair]int{}
	for {
		var again []pair
		for _, slow := range slowPairs(m, s.results.Cells) {
			if p := (pair{slow.From, slow.To}); tries[p] < confirmations {
				tries[p]++
				again = append(again, p)
			}
		}
		if len(again) == 0 {
			s.results.Outliers = append(s.results.Outliers, outliers(m, s.results.Cells)...)
			return nil
		}
		if err := s.measurePairs(ctx, m, again); err != nil {
			return err
		}
	}
}

// measurePairs gives each pair the better of its figure and a new one, since noise only ever slows a link.
func (s *run) measurePairs(ctx context.Context, m measure, wanted []pair) error {
	for _, together := range s.batches(m, wanted) {
		figures, err := s.measureTogether(ctx, m, together)
		if err != nil {
			return err
		}
		for _, p := range together {
			kept := s.results.cell(p).figure(m)
			switch figure, known := figures[p]; {
			case s.results.wrongIndex(m, p) >= 0: // The time of a wrong payload means nothing.
				*kept = nil
			case known && slices.Contains(wanted, p) && (*kept == nil || m.speed(figure) > m.speed(**kept)):
				*kept = &figure
			}
		}
	}
	return nil
}

// batches lists the sets of directions that carry data at the same time, so as to cover the wanted ones.
func (s *run) batches(m measure, wanted []pair) (batches [][]pair) {
	if m == allAtOnce {
		return [][]pair{s.results.openPairs()}
	}
	for i, p := range wanted {
		if m == put || m == get {
			batches = append(batches, []pair{p})
		} else if !slices.Contains(wanted[:i], p.reversed()) {
			batches = append(batches, []pair{p, p.reversed()})
		}
	}
	return batches
}

// measureTogether returns each direction's median. If a pair fails, the others start again without it.
func (s *run) measureTogether(ctx context.Context, m measure, together []pair) (map[pair]float64, error) {
	together = slices.DeleteFunc(slices.Clone(together), func(p pair) bool { return s.results.cell(p).Status != Unfinished })
	if len(together) == 0 {
		return map[pair]float64{}, nil
	}
	if p := together[0]; m == allAtOnce {
		s.begin(string(m))
	} else {
		s.begin(fmt.Sprintf("%s from rank %d to rank %d", m, p.from, p.to))
	}
	samples := map[pair][]float64{}
	for repeat := range s.Warmup + s.Repeats {
		transfers, err := s.exchange(ctx, m, together)
		if err != nil {
			return nil, err
		}
		if s.noteFaults(m, transfers) {
			return s.measureTogether(ctx, m, together)
		}
		for _, t := range transfers {
			s.results.noteWrong(m, t.pair, t.wrong)
			if repeat >= s.Warmup && t.elapsed > 0 {
				samples[t.pair] = append(samples[t.pair], t.figure(m))
			}
		}
	}
	figures := map[pair]float64{}
	for p, taken := range samples {
		if figures[p] = report.Median(taken); s.hooks.figure != nil {
			figures[p] = s.hooks.figure(m, p, figures[p])
		}
	}
	return figures, nil
}

func (s *run) noteFaults(m measure, transfers []*transfer) (failed bool) {
	reasons := map[pair][]string{}
	for _, t := range transfers {
		if p := (pair{min(t.from, t.to), max(t.from, t.to)}); len(t.faults) > 0 {
			reasons[p] = append(reasons[p], t.faults...)
		}
	}
	for p, faults := range reasons {
		s.results.exclude(p, Failed, fmt.Sprintf("%s: %s", m, strings.Join(faults, "; ")))
	}
	return len(reasons) > 0
}

func (s *run) begin(step string) {
	if s.Progress != nil {
		s.Progress(step)
	}
}

func (s *run) abort(error) {
	for _, e := range s.endpoints {
		e.abort()
	}
}

func (s *run) close() (err error) {
	if s.team != nil {
		err = s.team.Close()
	}
	if s.machine != nil {
		err = errors.Join(err, s.machine.Close())
	}
	return errors.Join(err, s.network.close()) // last, because closing the devices has waited for the kernels
}

// unlessStalled stops waiting for a call after a time, since the driver would wait for a stalled kernel for ever.
func unlessStalled(limit time.Duration, doing string, call func() error) error {
	ended := make(chan error, 1)
	go func() { ended <- call() }()
	select {
	case err := <-ended:
		return err
	case <-time.After(limit):
		return fmt.Errorf("%s had not ended after %v, so a kernel is stalled: the GPU may need a reset", doing, limit)
	}
}
