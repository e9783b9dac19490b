package doctor

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/weft-gpu/weft/internal/device/gpu"
	"github.com/weft-gpu/weft/internal/sys/cuda"
	"github.com/weft-gpu/weft/topology"
)

const (
	channelFolder = "/dev/nvidia-caps-imex-channels"
	handleBytes   = 2 << 20

	fixIMEX = "Give this user or container a channel in " + channelFolder +
		" (the module option NVreg_CreateImexChannel0=1 makes one), and start nvidia-imex."
)

type imexFacts struct {
	Channels []string
	// Refusals has the driver's error for each GPU, by ID, that claims fabric handles and cannot make one.
	Refusals map[string]string
}

// checkIMEX returns the reasons why fabric handles are known not to work.
func (e *exam) checkIMEX(ctx context.Context) []reason {
	const name = "IMEX"
	a := e.ask(ctx, &e.cuda, request{Probe: probeIMEX, GPUs: idsOf(e.gpus)})
	if !a.ended() {
		e.add(a.incompleteCheck(name, fixBug))
		return nil
	}
	var problems, refusals []string
	if names := e.gpusWhere(func(g gpuFacts) bool { return !g.Attributes[cuda.FabricHandles] }); names != "" {
		problems = append(problems, fmt.Sprintf("attribute %d is off on %s: no fabric handles", cuda.FabricHandles, names))
	}
	for _, g := range e.gpus {
		if refusal := a.IMEX.Refusals[g.ID]; refusal != "" && !slices.Contains(refusals, refusal) {
			names := e.gpusWhere(func(other gpuFacts) bool { return a.IMEX.Refusals[other.ID] == refusal })
			refusals, problems = append(refusals, refusal), append(problems, fmt.Sprintf("a fabric handle was refused on %s: %s", names, refusal))
		}
	}
	if e.onGPUs() && problems == nil {
		e.add(Check{Name: name, Status: Pass, Summary: "each GPU made a fabric handle; other hosts were not tried"})
		return nil
	}
	if len(a.IMEX.Channels) == 0 {
		problems = append(problems, channelFolder+" has no channel")
	}
	c := Check{Name: name, Status: Pass, Summary: "unavailable; only NVLink between hosts, and fabric between processes, need it", Details: problems}
	if !e.onGPUs() {
		c.Status, c.Summary = Unknown, "there is no GPU to try it on"
	} else if e.inCluster() || !slices.ContainsFunc(e.gpus, func(g gpuFacts) bool { return !gpu.HasFabric(g.Arch) }) {
		c.Status, c.Fix = Warn, fixIMEX
	}
	e.add(c)
	if problems == nil {
		return nil
	}
	return []reason{{kind: name, text: strings.Join(problems, "; ") + " (only ranks in separate processes need it)", fix: fixIMEX}}
}

// inCluster reports whether NVLink may reach other hosts.
func (e *exam) inCluster() bool {
	return e.before != nil && slices.ContainsFunc(e.before.GPUs, func(g topology.GPU) bool { return g.Fabric != nil })
}

// tryIMEX makes a fabric handle, because a GPU claims to support them even if this process has no IMEX channel.
func (w *worker) tryIMEX(_ context.Context, r request, o *outcome) error {
	o.IMEX.Channels, _ = filepath.Glob(channelFolder + "/channel*") // The pattern is valid.
	if len(r.GPUs) == 0 {
		return nil
	}
	w.begin(slow, "the start of the driver")
	driver, err := cuda.Load()
	if err != nil {
		return err
	}
	devices, err := driver.Devices()
	if err != nil {
		return err
	}
	o.IMEX.Refusals = map[string]string{}
	for _, d := range devices {
		id := "cuda:" + d.UUID
		if claimed, err := d.Has(cuda.FabricHandles); err != nil {
			return err
		} else if claimed && slices.Contains(r.GPUs, id) {
			w.begin(slow, fmt.Sprintf("the making of a fabric handle on cuda:%d", d.Ordinal))
			o.IMEX.Refusals[id] = errorText(makeFabricHandle(d))
		}
	}
	return nil
}

// makeFabricHandle does not release the context, because later probes would have to start it again.
func makeFabricHandle(d *cuda.Device) error {
	context, err := d.Retain()
	if err != nil {
		return err
	}
	memory, err := context.CreateMemory(handleBytes, cuda.FabricExport)
	if err != nil {
		return err
	}
	_, err = context.ExportFabric(memory)
	return errors.Join(err, context.ReleaseMemory(memory))
}
