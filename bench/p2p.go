package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/weft-gpu/weft/internal/device"
)

// P2P is bench.P2P.
func P2P(ctx context.Context, config P2PConfig) (results *P2PResults, err error) {
	if ctx == nil {
		return nil, errors.New("ctx is nil")
	}
	if config, err = config.resolve(); err != nil {
		return nil, err
	}
	files, err := outputsFor(config.JSONPath)
	if err != nil {
		return nil, err
	}
	// The seed is random, so that data left in memory by an earlier run cannot pass this run's checks.
	s := &survey{P2PConfig: config, seed: rand.Uint64()}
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
	return s.results, errors.Join(save(files, s.results, (*P2PResults).writeCSV), s.results.verdict())
}

// survey is one run of P2P.
type survey struct {
	P2PConfig
	results  *P2PResults
	machine  *machine
	network  network
	team     *crew
	stations []*station // by rank
	seed     uint64     // of the latest payload
}

func (s *survey) open(ctx context.Context) (err error) {
	if s.machine, err = openMachine(s.Devices, s.Transport, s.Ranks); err != nil {
		return err
	}
	s.Ranks = len(s.machine.ranks)
	if s.machine.gpu() {
		s.Bytes = cmp.Or(s.Bytes, defaultGPUPayload)
	}
	s.Bytes = cmp.Or(s.Bytes, defaultCPUPayload)
	if err := s.machine.checkFits("--bytes", func(ranks int) int { return ranks * s.Bytes }); err != nil {
		return err
	}
	s.network.refuse, s.network.begin = s.hooks.refuse, s.begin
	for _, dev := range s.machine.ranks {
		s.network.devices = append(s.network.devices, (*device.Device)(dev))
	}
	if err := device.CheckQueues(s.network.devices); err != nil {
		return inFlag("--ngpus", err)
	}
	s.describe()
	if err := s.network.connect(ctx, s.results); err != nil {
		return err
	}
	if s.team, err = newCrew(s.machine.ranks, s.abort); err != nil {
		return err
	}
	if len(s.network.islands) == 0 {
		return nil // The transport's kernels may not even build.
	}
	for _, r := range s.team.ranks {
		s.begin(fmt.Sprintf("the loading of rank %d's kernels", r.index))
		// Loading waits for the GPU's kernels, and one of a failed link check may never end.
		st := &station{rank: r, config: &s.P2PConfig}
		if err := unlessStalled(loadLimit, "loading the kernels", func() error { return st.open(ctx, s.network.transport) }); err != nil {
			return err
		}
		s.stations = append(s.stations, st)
	}
	return nil
}

func (s *survey) describe() {
	s.results = &P2PResults{
		Format: p2pFormat, Version: p2pVersion, Started: time.Now().UTC().Truncate(time.Second), Config: s.P2PConfig,
		Why: s.machine.reason, Ranks: s.machine.rankIDs(), Outliers: []P2POutlier{}, Wrong: []P2PWrong{},
	}
	s.results.Devices, s.results.Versions = s.machine.describe()
	for from := range s.Ranks {
		for to := range s.Ranks {
			if from != to {
				s.results.Cells = append(s.results.Cells, P2PCell{From: from, To: to, Class: s.classOf(pair{from, to}), Status: P2PUnfinished})
			}
		}
	}
}

func (s *survey) classOf(p pair) string {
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

func (s *survey) measureAll(ctx context.Context) error {
	for _, m := range allMeasures {
		if err := s.fillMatrix(ctx, m); err != nil {
			return fmt.Errorf("measuring %s: %w", m, err)
		}
	}
	for _, p := range s.results.openPairs() {
		s.results.cell(p).Status = P2PMeasured
	}
	return nil
}

// fillMatrix measures every pair, and then again those that look slow.
func (s *survey) fillMatrix(ctx context.Context, m measure) error {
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
func (s *survey) measurePairs(ctx context.Context, m measure, wanted []pair) error {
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
func (s *survey) batches(m measure, wanted []pair) (batches [][]pair) {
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
func (s *survey) measureTogether(ctx context.Context, m measure, together []pair) (map[pair]float64, error) {
	together = slices.DeleteFunc(slices.Clone(together), func(p pair) bool { return s.results.cell(p).Status != P2PUnfinished })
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
		flights, err := s.fly(ctx, m, together)
		if err != nil {
			return nil, err
		}
		if s.noteFaults(m, flights) {
			return s.measureTogether(ctx, m, together)
		}
		for _, f := range flights {
			s.results.noteWrong(m, f.pair, f.wrong)
			if repeat >= s.Warmup && f.elapsed > 0 {
				samples[f.pair] = append(samples[f.pair], f.figure(m))
			}
		}
	}
	figures := map[pair]float64{}
	for p, taken := range samples {
		if figures[p] = median(taken); s.hooks.figure != nil {
			figures[p] = s.hooks.figure(m, p, figures[p])
		}
	}
	return figures, nil
}

func (s *survey) noteFaults(m measure, flights []*flight) (failed bool) {
	reasons := map[pair][]string{}
	for _, f := range flights {
		if p := (pair{min(f.from, f.to), max(f.from, f.to)}); len(f.faults) > 0 {
			reasons[p] = append(reasons[p], f.faults...)
		}
	}
	for p, faults := range reasons {
		s.results.exclude(p, P2PFailed, fmt.Sprintf("%s: %s", m, strings.Join(faults, "; ")))
	}
	return len(reasons) > 0
}

func (s *survey) begin(step string) {
	if s.Progress != nil {
		s.Progress(step)
	}
}

func (s *survey) abort(error) {
	for _, st := range s.stations {
		st.abort()
	}
}

func (s *survey) close() (err error) {
	if s.team != nil {
		err = s.team.close()
	}
	if s.machine != nil {
		err = errors.Join(err, s.machine.close())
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
