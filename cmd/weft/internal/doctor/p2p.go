package doctor

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/weft-gpu/weft/bench"
	"github.com/weft-gpu/weft/cmd/weft/internal/words"
	"github.com/weft-gpu/weft/internal/device"
)

// Fewer and smaller payloads than the benchmark's keep 8 GPUs on PCIe to a few seconds.
const (
	p2pRepeats  = 3
	p2pGPUBytes = 64 << 20
)

func (e *exam) p2p(ctx context.Context) {
	const name = "matrix"
	if !e.pairByPair && e.reportBlocked(name) {
		return
	}
	if e.ranks < 2 {
		e.add(Check{Name: name, Status: Unknown, Summary: "one rank makes no pair"})
		return
	}
	t := cmp.Or(e.state.Mode.Transport, device.Mapped)
	a := e.onDevices(ctx, request{Probe: probeP2P, Mode: device.Mode{Transport: t}, Classes: e.classes()})
	e.report.P2P = a.P2P
	e.add(judgeP2P(name, a, t.String(), e.state.Mode.Host))
}

// classes gives the kind of path between each two GPUs, since a pair is compared only with pairs of the same kind.
func (e *exam) classes() map[string]map[string]string {
	if e.before == nil || e.Class == nil {
		return nil
	}
	classes := map[string]map[string]string{}
	for _, from := range e.gpus {
		classes[from.ID] = map[string]string{}
		for _, to := range e.gpus {
			classes[from.ID][to.ID] = e.Class(e.before, from.ID, to.ID)
		}
	}
	return classes
}

// judgeP2P accepts pairs without peer access if the ranks meet in host memory.
func judgeP2P(name string, a answer, transport string, inHost bool) Check {
	if a.P2P == nil {
		return a.incompleteCheck(name, fixBug)
	}
	var faults, gaps, apart, outliers []string
	for _, cell := range a.P2P.Cells {
		text := fmt.Sprintf("rank %d to rank %d: %s: %s", cell.From, cell.To, cell.Status, cell.Reason)
		switch status := cell.Status; {
		case status == bench.P2PNoAccess && inHost:
			apart = append(apart, text)
		case status == bench.P2PFailed || status == bench.P2PNoAccess:
			faults = append(faults, text)
		case status == bench.P2PUnfinished:
			gaps = append(gaps, text)
		}
	}
	for _, w := range a.P2P.Wrong {
		faults = append(faults, w.String())
	}
	for _, o := range a.P2P.Outliers {
		outliers = append(outliers, o.String())
	}
	c := Check{Name: name, Status: Pass, Summary: fmt.Sprintf("%s measured on %s, with every payload right", words.Count(len(a.P2P.Cells), "direction"), transport)}
	switch {
	case faults != nil:
		c.Status, c.Summary, c.Details, c.Fix = Fail, "data did not cross between some ranks", firstOf(faults), fixLostData
	case !a.ended():
		c = a.incompleteCheck(name, fixBug)
	case gaps != nil:
		c.Status, c.Summary, c.Details, c.Unfinished = Unknown, "some pairs were not measured", firstOf(gaps), true
	case apart != nil:
		c.Status, c.Summary, c.Details = Unknown, "some pairs have no peer access, so the ranks meet in host memory", firstOf(apart)
	case outliers != nil:
		c.Status, c.Summary, c.Details = Warn, "some pairs are much slower than their like", firstOf(outliers)
		c.Fix = "Make sure that the GPUs are idle, and run `weft bench p2p`. `weft topo` shows the paths."
	}
	if c.Status != Pass && len(a.P2P.Devices) > 1 {
		c.Details = append(c.Details, "the ranks, from 0, are on "+strings.Join(a.P2P.Ranks, ", "))
	}
	c.Details = slices.Concat(c.Details, describeRanges(a.P2P))
	return c
}

// describeRanges gives the lowest and highest figure of each measure.
func describeRanges(results *bench.P2PResults) (lines []string) {
	for _, m := range []struct {
		name, unit string
		of         func(bench.P2PCell) *float64
	}{
		{"latency", "us", func(c bench.P2PCell) *float64 { return c.Latency }},
		{"put", "GB/s", func(c bench.P2PCell) *float64 { return c.Put }},
		{"get", "GB/s", func(c bench.P2PCell) *float64 { return c.Get }},
		{"both ways", "GB/s", func(c bench.P2PCell) *float64 { return c.BothWays }},
		{"all at once", "GB/s", func(c bench.P2PCell) *float64 { return c.AllAtOnce }},
	} {
		var figures []float64
		for _, cell := range results.Cells {
			if figure := m.of(cell); figure != nil {
				figures = append(figures, *figure)
			}
		}
		if figures != nil {
			lines = append(lines, fmt.Sprintf("%s: %.2f to %.2f %s", m.name, slices.Min(figures), slices.Max(figures), m.unit))
		}
	}
	if len(results.Devices) == 1 && lines != nil {
		lines = append(lines, "the ranks share "+strings.TrimPrefix(results.Devices[0].ID, "cuda:")+", so these are figures of its memory and cache, not of a link")
	}
	return lines
}

func (w *worker) measureP2P(ctx context.Context, r request, o *outcome) (err error) {
	if err := w.prepare(ctx, r, o); err != nil {
		return err
	}
	config := bench.P2PConfig{
		Devices: r.State.Devices, Transport: r.Mode.Transport.String(), Repeats: p2pRepeats, Timeout: r.Stall / 5,
		Progress: func(step string) { w.begin(slow, "the p2p matrix, at "+step) },
		Class:    func(from, to string) string { return r.Classes[from][to] },
	}
	if w.ranks[0].Info().GPU {
		config.Bytes = p2pGPUBytes
	}
	w.begin(slow, "the p2p matrix")
	o.P2P, err = bench.P2P(ctx, config)
	return err
}
