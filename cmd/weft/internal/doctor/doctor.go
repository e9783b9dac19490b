// Package doctor examines a machine layer by layer, from the driver up to every algorithm.
//
// A stuck driver hangs its caller and a fabric fault kills the CUDA context, so the process that calls [Run]
// touches neither CUDA nor NVML. Workers do that: child processes that announce each operation before they
// begin it. A worker serves many probes, since starting CUDA is slow, and is replaced when one goes wrong.
//
// Each layer has a file. Its methods of worker measure in the child, and its methods of exam judge in the parent.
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
	// No later layer depends on an optional one. A gpuOnly layer is left out with --device cpu.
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
	report       Report
	printer      printer
	layer        Layer
	lastCheckEnd time.Time // when the latest check ended

	// The cuda worker holds the contexts. NVML, NVRTC and NCCL run in other workers, so their crashes lose no context.
	cuda, libraries, compiler child
	prebuild                  *prebuild

	driver   *driverFacts // nil if it does not work
	nvrtc    compilerFacts
	gpus     []gpuFacts // the GPUs being examined
	before   *topology.Snapshot
	noNVML   bool // the library is absent, as some containers have it
	state    rankState
	ranks    int
	choice   choiceFacts
	commMade bool
	// blocker says why nothing can run on the devices, if so.
	blocker string
	// pairByPair says that no transport works for all the GPUs, but mapped may still work for some pairs.
	pairByPair bool
}

// Run examines the machine and prints each check to out as it ends. It blocks for up to config.Timeout, and a
// few seconds more if a worker has to be killed. When ctx ends, the checks that remain are unknown.
//
// The report is nil only if config is invalid. An error that comes with a report is from writing to out.
func Run(ctx context.Context, config Config, out io.Writer) (*Report, error) {
	s, err := config.resolve()
	if err != nil {
		return nil, err
	}
	began := time.Now()
	e := &exam{settings: s, report: newReport(s.Config, began), printer: printer{out: out}, lastCheckEnd: began}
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

// add records and prints a finished check of the current layer.
func (e *exam) add(c Check) {
	now := time.Now()
	c.Layer, c.Seconds, e.lastCheckEnd = e.layer, seconds(now.Sub(e.lastCheckEnd)), now
	c = c.escaped()
	e.report.Checks = append(e.report.Checks, c)
	e.printer.check(c)
}

// reportBlocked adds an unknown check, and returns true, if nothing can run on the devices.
func (e *exam) reportBlocked(name string) bool {
	if e.blocker != "" {
		e.add(Check{Name: name, Status: Unknown, Summary: "not run: " + e.blocker, Unfinished: true})
	}
	return e.blocker != ""
}

// onDevices runs a probe on the ranks, in the worker that holds the contexts.
func (e *exam) onDevices(ctx context.Context, r request) answer {
	r.State = e.state
	return e.ask(ctx, &e.cuda, r)
}

func (e *exam) ask(ctx context.Context, c *child, r request) answer {
	r.Stall = e.Stall
	return c.ask(ctx, e.Worker, r)
}

func (e *exam) onGPUs() bool { return len(e.gpus) > 0 }

func (e *exam) forces(t device.Transport) bool { return e.forced == t }

func (e *exam) stopWorkers() {
	e.prebuild.stop()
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
