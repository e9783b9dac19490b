package doctor

import (
	"context"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/cmd/weft/internal/words"
	"github.com/weft-gpu/weft/topology"
)

var severities = map[topology.Severity]Status{topology.Degraded: Fail, topology.Notice: Warn, topology.Unreadable: Unknown}

// noLinksListed avoids claiming that there are none, because a hypervisor may hide NVLinks from NVML.
const noLinksListed = "NVML lists no NVLink that is up"

func (e *exam) links(context.Context) {
	const name = "link health"
	if e.lacksSnapshot(name) {
		return
	}
	gpus := e.inSnapshot()
	links := noLinksListed
	if up := e.linksUp(); up > 0 {
		links = words.Count(up, "NVLink") + " up"
	}
	e.addFindings(name, e.before.Findings(gpus...), fmt.Sprintf("nothing is amiss on %s; %s", words.Count(len(gpus), "GPU"), links))
}

func (e *exam) counters(ctx context.Context) {
	const name = "NVLink errors"
	if e.lacksSnapshot(name) {
		return
	}
	a := e.ask(ctx, &e.libraries, request{Probe: probeTopology, GPUs: idsOf(e.report.GPUs)})
	after := a.snapshot()
	if after == nil {
		e.add(a.incompleteCheck(name, "NVML worked before the probes. See whether nvidia-smi still does, and look for Xid lines in dmesg."))
		return
	}
	e.report.TopologyAfter = a.Topology
	// Other GPUs may be busy with someone else's work.
	examined, gpus := *e.before, e.inSnapshot()
	examined.Visible = slices.DeleteFunc(slices.Clone(examined.Visible), func(d topology.Device) bool { return !slices.Contains(gpus, d.GPU) })
	clean := noLinksListed + ", so there is nothing to count"
	if up := e.linksUp(); up > 0 {
		clean = fmt.Sprintf("no counter rose on %s during this run", words.Count(up, "NVLink"))
	}
	e.addFindings(name, after.ErrorsSince(&examined), clean)
}

// lacksSnapshot adds an unknown check, and returns true, if there is no snapshot from NVML.
func (e *exam) lacksSnapshot(name string) bool {
	switch {
	case e.before != nil:
		return false
	case e.driver != nil && len(e.driver.GPUs) == 0:
		e.add(Check{Name: name, Status: Unknown, Summary: "there is no GPU"})
	default:
		e.add(Check{Name: name, Status: Unknown, Summary: "NVML could not be read", Unfinished: !e.noNVML})
	}
	return true
}

// inSnapshot returns the examined GPUs as indexes into the first snapshot, or all if CUDA named none.
func (e *exam) inSnapshot() (indexes []int) {
	if !e.onGPUs() {
		return e.before.VisibleGPUs()
	}
	for _, g := range e.gpus {
		if i := e.before.Visible[g.Ordinal].GPU; !slices.Contains(indexes, i) {
			indexes = append(indexes, i)
		}
	}
	return indexes
}

func (e *exam) linksUp() (n int) {
	for _, gpu := range e.inSnapshot() {
		for _, link := range e.before.GPUs[gpu].NVLinks {
			if link.Up != nil && *link.Up {
				n++
			}
		}
	}
	return n
}

// addFindings adds a check for each group of findings with the same severity and fix, or a pass if there are none.
func (e *exam) addFindings(name string, findings []topology.Finding, clean string) {
	var checks []Check
	for _, f := range findings {
		if i := slices.IndexFunc(checks, func(c Check) bool { return c.Status == severities[f.Severity] && c.Fix == f.Fix }); i >= 0 {
			checks[i].Details = append(checks[i].Details, f.Text)
		} else {
			checks = append(checks, Check{Name: name, Status: severities[f.Severity], Summary: f.Text, Fix: f.Fix})
		}
	}
	if checks == nil {
		e.add(Check{Name: name, Status: Pass, Summary: clean})
	}
	for _, c := range checks {
		e.add(c)
	}
}
