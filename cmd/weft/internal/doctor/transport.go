package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/device/gpu"
	"github.com/weft-gpu/weft/internal/sys/cuda"
	"github.com/weft-gpu/weft/internal/transport"
	"github.com/weft-gpu/weft/internal/transport/links"
)

const (
	fixLostData = "On PCIe, turn ACS off and boot with iommu=pt. On NVLink, look for Xid and SXid lines in dmesg, and check nvidia-fabricmanager."
	fixFabric   = "File the report of `weft doctor -J report.json` as a bug. Meanwhile programs fall back by themselves."
)

type choiceFacts struct {
	Mode      device.Mode
	Skipped   []string
	OwnAccess bool
	Times     transport.Times
}

// modesToTry lists the modes to try, each after those that it builds on. The safest come first.
func (e *exam) modesToTry() []device.Mode {
	if !e.onGPUs() {
		return []device.Mode{{Transport: device.CPU, Multicast: true, Counted: true}}
	}
	return slices.DeleteFunc([]device.Mode{
		{Transport: device.Mapped, Host: true},
		{Transport: device.Mapped},
		{Transport: device.Mapped, Multicast: true},
		{Transport: device.Fabric},
		{Transport: device.Fabric, Counted: true},
		{Transport: device.Fabric, Multicast: true},
		{Transport: device.Fabric, Multicast: true, Counted: true},
	}, func(m device.Mode) bool { return e.forced != 0 && m.Transport != e.forced })
}

func buildsOn(mode, base device.Mode) bool {
	return mode.Transport == base.Transport && mode.Host == base.Host && (mode.Multicast || !base.Multicast) && (mode.Counted || !base.Counted)
}

func (e *exam) transport(ctx context.Context) {
	const name = "choice"
	if e.reportBlocked(name) {
		return
	}
	for _, mode := range e.modesToTry() {
		if !e.tryMode(ctx, mode) {
			// Without a result for this mode, the choice would rely on a cached one.
			e.blocker = "the transports were not all tried"
			e.reportBlocked(name)
			return
		}
	}
	a := e.onDevices(ctx, request{Probe: probeChoice})
	if !a.ended() {
		e.add(a.incompleteCheck(name, "Mend what is reported above, or name GPUs that reach each other with --device."))
		e.blocker = "there is no transport"
		e.pairByPair = a.Error != "" && len(e.gpus) > 1 && !e.forces(device.Fabric)
		return
	}
	e.choice, e.state.Mode, e.report.Transport = a.Choice, a.Choice.Mode, a.Choice.Mode.String()
	e.add(e.judgeChoice(name))
	if e.choice.Mode.Transport == device.Fabric {
		e.checkHelper(ctx)
	}
}

func (e *exam) judgeChoice(name string) Check {
	mode := e.choice.Mode
	c := Check{Name: name, Status: Pass, Summary: mode.String(), Details: e.choice.Skipped}
	fabricHardware := e.onGPUs() && !slices.ContainsFunc(e.gpus, func(g gpuFacts) bool {
		return !gpu.HasFabric(g.Arch) && !g.Attributes[cuda.UnicastEndpoints]
	})
	switch {
	case slices.ContainsFunc(e.state.LinkResults, func(v linkResult) bool { return v.Problem != "" && buildsOn(v.Mode, mode) && buildsOn(mode, v.Mode) }):
		c.Status, c.Summary = Fail, fmt.Sprintf("%v, which failed above: programs do not probe it on a lone device", mode)
	case mode.Transport == device.Mapped && e.choice.Times.FabricIsSlower():
		c.Summary += ", which is faster than fabric here"
	case mode.Transport == device.Mapped && !e.forces(device.Mapped) && fabricHardware:
		c.Status, c.Summary = Warn, fmt.Sprintf("fell back to %v, on GPUs that should have fabric", mode)
	case slices.ContainsFunc(e.state.LinkResults, func(v linkResult) bool { return v.Problem != "" && (mode.Host || buildsOn(v.Mode, mode)) }):
		c.Status, c.Summary = Warn, fmt.Sprintf("fell back to %v, which is less than the GPUs claim", mode)
	case e.forced != 0:
		c.Summary += ", forced with --transport"
	}
	if c.Status == Warn {
		c.Fix = "Mend what is reported above. Results stay right, but may come slower."
	}
	return c
}

// tryMode checks every link in a mode, if the GPUs claim it. It returns false if it was interrupted.
func (e *exam) tryMode(ctx context.Context, mode device.Mode) bool {
	name := mode.String()
	if i := slices.IndexFunc(e.state.LinkResults, func(v linkResult) bool { return v.Problem != "" && buildsOn(mode, v.Mode) }); i >= 0 {
		// Skip a mode that builds on a failed one, since each failure restarts the worker and a hang wastes the stall limit.
		problem := fmt.Sprintf("not tried, since %v failed", e.state.LinkResults[i].Mode)
		e.state.LinkResults = append(e.state.LinkResults, linkResult{Mode: mode, Problem: problem})
		return true
	}
	a := e.onDevices(ctx, request{Probe: probeMode, Mode: mode})
	if a.Refusal != "" {
		return true // The check of the choice gives the reason.
	}
	c, found := a.judgeCases(name, "transfer"), linkResult{Mode: mode, Found: a.Found}
	switch {
	case c.Status != Fail || a.NoCompiler:
	case a.crash == "" && a.cases == 0:
		// Only the set-up failed. If no other mode works, the check of the choice fails.
		c.Status, c.Fix = Warn, cmp.Or(statusFixes[a.Status], fixFabricManager)
	case mode.Transport == device.Fabric:
		c.Fix = fixFabric
	case a.crash == "":
		c.Fix = fixLostData
	}
	if c.Status != Pass {
		found.Problem = c.Summary
	}
	if a.Found.Fabric != 0 {
		c.Details = append(c.Details, a.Found.Describe())
	}
	e.add(c)
	if c.Status == Pass && mode.Transport == device.Mapped && mode.Multicast {
		e.add(judgeSums(a.Found.WideSums))
	}
	if a.stopped != nil {
		return false
	}
	e.state.LinkResults = append(e.state.LinkResults, found)
	return true
}

func judgeSums(wide bool) Check {
	c := Check{Name: "switch sums", Status: Pass, Summary: "float16 and bfloat16 are added in float32"}
	if !wide {
		c.Status, c.Summary = Warn, "float16 or bfloat16 is not added in float32, so multimem is no default for them"
		c.Fix = fixFabric
	}
	return c
}

// prepare opens the devices, and makes the library use this run's link results in place of its own or cached ones.
func (w *worker) prepare(ctx context.Context, r request, o *outcome) error {
	if err := w.openDevices(ctx, r, o); err != nil {
		return err
	}
	for _, v := range r.State.LinkResults {
		var problem error
		if v.Problem != "" {
			problem = errors.New(v.Problem)
		}
		transport.Settle(w.devices(), v.Mode, v.Found, problem)
	}
	return nil
}

func (w *worker) tryMode(ctx context.Context, r request, o *outcome) (err error) {
	if err := w.prepare(ctx, r, o); err != nil {
		return err
	}
	w.begin(slow, fmt.Sprintf("the set-up of %v", r.Mode))
	if o.Refusal = errorText(device.CheckMode(w.devices(), r.Mode)); o.Refusal != "" {
		return nil
	}
	if o.Found.Sums, err = links.Trace(ctx, w.devices(), r.Mode, w.beginCase); err != nil || r.Mode.Transport != device.Fabric {
		return err
	}
	// If mapped has failed, it may crash this check too.
	mappedToo := !slices.ContainsFunc(r.State.LinkResults, func(v linkResult) bool {
		return v.Problem != "" && v.Mode == device.Mode{Transport: device.Mapped}
	})
	w.begin(slow, fmt.Sprintf("the timing of %v", r.Mode))
	o.Found.Times, err = transport.Time(ctx, w.devices(), r.Mode, mappedToo)
	return err
}

func (w *worker) choose(ctx context.Context, r request, o *outcome) error {
	if err := w.prepare(ctx, r, o); err != nil {
		return err
	}
	w.begin(slow, "the choice of a transport")
	heap, choice, err := transport.Open(ctx, w.devices(), r.State.Forced)
	if err != nil {
		return err
	}
	o.Choice = choiceFacts{Mode: choice.Mode, OwnAccess: heap.Endpoints().OwnAccess, Times: choice.Times}
	for _, reason := range choice.Reasons() {
		o.Choice.Skipped = append(o.Choice.Skipped, "not "+reason)
	}
	return heap.Close()
}
