// Package doctor examines a machine layer by layer, from the driver up to every algorithm.
//
// A wedged driver hangs its caller and a fabric fault kills the CUDA context, so the process that calls [Run]
// touches neither CUDA nor NVML. Workers do that: child processes that announce each operation before they
// begin it. A worker serves many probes, since starting CUDA is slow, and is replaced when one goes wrong.
//
// Each layer has a file, in which methods of exam judge what methods of worker measure.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/topology"
)

// longestReserve bounds the part of the time that is kept back for the last layer.
const longestReserve = 4 * time.Second

type layer struct {
	name Layer
	run  func(*exam, context.Context)
	// Later layers do not depend on an optional one. Those about links mean nothing with --device cpu.
	optional, gpuOnly bool
}

func layers() []layer {
	return []layer{
		{name: Software, run: (*exam).software, gpuOnly: true},
		{name: Identity, run: (*exam).identity},
		{name: Capabilities, run: (*exam).capabilities, optional: true, gpuOnly: true},
		{name: Links, run: (*exam).links, optional: true, gpuOnly: true},
		{name: Transport, run: (*exam).transport},
		{name: P2P, run: (*exam).p2p, optional: true},
		{name: Operations, run: (*exam).operations, optional: true},
		{name: Algorithms, run: (*exam).algorithms, optional: true},
		{name: Counters, run: (*exam).counters, optional: true, gpuOnly: true},
	}
}

// exam is one run, as the parent sees it.
type exam struct {
	settings
	report  Report
	printer printer
	layer   Layer
	lap     time.Time // when the latest check ended

	// cuda holds the contexts. libraries has NVML, NVRTC and NCCL, so that their faults cost no context.
	cuda, libraries, compiler child
	warming                   *warming

	driver   *driverFacts // nil if it does not work
	nvrtc    compilerFacts
	gpus     []gpuFacts // those under examination
	before   *topology.Snapshot
	noNVML   bool // the library is absent, as some containers have it
	team     team
	ranks    int
	choice   choiceFacts
	commMade bool
	// obstacle says why nothing can run on the devices, if so.
	obstacle string
	// pairByPair says that the GPUs have no transport in common, and that some pairs of them may have mapped.
	pairByPair bool
}

// Run examines the machine and prints each check to out as it ends. It blocks for up to config.Timeout, and a
// few seconds more if a worker has to be killed. When ctx ends, the checks that remain are unknown.
//
// The report is nil only if config is refused. An error beside a report is from out.
func Run(ctx context.Context, config Config, out io.Writer) (*Report, error) {
	s, err := config.resolve()
	if err != nil {
		return nil, err
	}
	began := time.Now()
	e := &exam{settings: s, report: newReport(s.Config, began), printer: printer{out: out}, lap: began}
	e.cuda, e.libraries, e.compiler = child{role: "cuda"}, child{role: "libraries"}, child{role: "compiler"}
	late := fmt.Errorf("%w of %v ran out", errTimeout, s.Timeout)
	whole, cancel := context.WithTimeoutCause(ctx, s.Timeout, late)
	defer cancel()
	most, cancel := context.WithTimeoutCause(whole, s.Timeout-min(s.Timeout/10, longestReserve), late)
	defer cancel()

	e.printer.header(&e.report)
	for _, l := range layers() {
		e.layer = l.name
		switch {
		case l.gpuOnly && s.onlyCPU:
		case slices.Contains(s.Skip, string(l.name)):
			e.add(Check{Name: string(l.name), Status: Unknown, Summary: "left out with --skip", Skipped: true})
		case l.name == Counters:
			l.run(e, whole)
		default:
			l.run(e, most)
		}
	}
	e.stopWorkers()
	e.report.conclude(time.Since(began))
	e.printer.footer(&e.report)
	return &e.report, e.printer.err
}

var errTimeout = errors.New("--timeout")

// add ends a check of the current layer.
func (e *exam) add(c Check) {
	now := time.Now()
	c.Layer, c.Seconds, e.lap = e.layer, seconds(now.Sub(e.lap)), now
	c = c.escaped()
	e.report.Checks = append(e.report.Checks, c)
	e.printer.check(c)
}

// obstructed adds an unknown check, and returns true, if nothing can run on the devices.
func (e *exam) obstructed(name string) bool {
	if e.obstacle != "" {
		e.add(Check{Name: name, Status: Unknown, Summary: "not run: " + e.obstacle, Unfinished: true})
	}
	return e.obstacle != ""
}

// onDevices has the worker with the contexts run a probe on the ranks.
func (e *exam) onDevices(ctx context.Context, r request) answer {
	r.Team = e.team
	return e.ask(ctx, &e.cuda, r)
}

func (e *exam) ask(ctx context.Context, c *child, r request) answer {
	r.Stall = e.Stall
	return c.ask(ctx, e.Worker, r)
}

func (e *exam) onGPUs() bool { return len(e.gpus) > 0 }

func (e *exam) forces(t device.Transport) bool { return e.forced == t }

func (e *exam) stopWorkers() {
	e.warming.stop()
	children := []*child{&e.cuda, &e.libraries, &e.compiler}
	var ended sync.WaitGroup
	for _, c := range children {
		ended.Go(c.stop)
	}
	ended.Wait()
	for _, c := range children {
		e.report.Workers = append(e.report.Workers, c.records...)
	}
}
