package doctor

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/device/gpu"
	"github.com/weft-gpu/weft/internal/sys/cuda"
	"github.com/weft-gpu/weft/topology"
)

const (
	firstMulticastArch = 90

	fixFabricManager = "Check that nvidia-fabricmanager runs, and that `nvidia-smi -q` shows the GPUs' fabric as completed."
	fixClique        = "Name GPUs of one clique with --device."
)

// reason is one cause for which a capability is unavailable.
type reason struct {
	kind, text, fix string
	// inherent says that the hardware never has the capability, so fixing the other reasons would not help.
	inherent bool
}

func (e *exam) capabilities(ctx context.Context) {
	if e.driver == nil || e.named != nil && !e.onGPUs() {
		e.reportBlocked(string(Capabilities))
		return
	}
	imex := e.checkIMEX(ctx)
	fabric := e.fabricReasons()
	if len(fabric) == 0 && imex != nil {
		e.add(Check{
			Name: "fabric", Status: Warn, Summary: "claimed for ranks in one process, and unavailable between processes",
			Details: describeReasons(imex), Fix: fixIMEX,
		})
	} else {
		c := judge("fabric", append(fabric, imex...))
		if len(fabric) == 0 && !e.nvrtc.Known {
			c.Status, c.Summary = Unknown, "the GPUs and the driver claim it, and the compiler could not be read"
		}
		e.add(c)
	}
	if len(fabric) == 0 {
		e.add(judge("fabric counting", e.lacking(cuda.CountedEndpoints, "counted writes", "Weft emulates them. A later driver may have them.")))
		e.add(judge("fabric multicast", slices.Concat(
			e.singleGPU(), e.lacking(cuda.MulticastEndpoints, "multicast endpoints", fixFabricManager),
			e.splitClique(cuda.MulticastEndpointClique))))
	}
	e.add(judge("mapped multicast", e.multicastReasons()))
}

// judge returns the check of a capability. It warns only if the user can fix what is missing.
func judge(name string, reasons []reason) Check {
	c := Check{Name: name, Status: Warn, Summary: "unavailable", Details: describeReasons(reasons)}
	switch {
	case len(reasons) == 0:
		c.Status, c.Summary = Pass, "claimed"
	case slices.ContainsFunc(reasons, func(r reason) bool { return r.inherent }):
		c.Status, c.Summary = Pass, "unavailable, as expected of this hardware"
	default:
		var fixes []string
		for _, r := range reasons {
			if r.fix != "" && !slices.Contains(fixes, r.fix) {
				fixes = append(fixes, r.fix)
			}
		}
		c.Fix = strings.Join(fixes, " ")
	}
	return c
}

func describeReasons(reasons []reason) (lines []string) {
	for _, r := range reasons {
		lines = append(lines, r.kind+": "+r.text)
	}
	return lines
}

// likelyTransport returns the transport that will be chosen if all that the GPUs claim works.
func (e *exam) likelyTransport() device.Transport {
	if e.forces(device.Mapped) || len(e.fabricReasons()) > 0 {
		return device.Mapped
	}
	return device.Fabric
}

// fabricReasons lists the reasons why ranks in one process cannot use the fabric transport.
func (e *exam) fabricReasons() []reason {
	reasons := e.architecture(gpu.HasFabric, "fabric instructions need sm_100 (Blackwell) or later, and not sm_12x")
	if lack := cmp.Or(e.driver.NoEndpointCalls, e.driver.Absent); lack != "" {
		reasons = append(reasons, reason{kind: "driver", text: lack, fix: "Install a driver for CUDA 13.3 or later."})
	} else {
		// Only a driver with the endpoint calls reports their attributes.
		reasons = append(reasons, e.lacking(cuda.UnicastEndpoints, "logical endpoints", fixFabricManager)...)
		if len(e.gpus) == 1 {
			reasons = append(reasons, e.lacking(cuda.OwnEndpointAccess, "access to its own endpoint, which ranks that share it need",
				"Examine two GPUs or more.")...)
		}
	}
	if e.nvrtc.NoFabric != "" {
		reasons = append(reasons, reason{kind: "compiler", text: e.nvrtc.NoFabric, fix: "Install NVRTC 13.3 or later, or name it with WEFT_NVRTC_LIB."})
	}
	return append(reasons, e.splitClique(cuda.UnicastEndpointClique)...)
}

func (e *exam) multicastReasons() []reason {
	reasons := e.architecture(func(arch int) bool { return arch >= firstMulticastArch }, "multicast needs sm_90 (Hopper) or later")
	if lack := cmp.Or(e.driver.NoMulticastCalls, e.driver.Absent); lack != "" {
		reasons = append(reasons, reason{kind: "driver", text: lack, fix: "Install a driver for CUDA 13 or later."})
	}
	for _, r := range e.lacking(cuda.MulticastObjects, "multicast objects, which need an NVSwitch", fixFabricManager) {
		r.inherent = e.before != nil && !e.seesSwitch()
		reasons = append(reasons, r)
	}
	if path := e.report.Environment["WEFT_MAPPED_PATH"]; strings.HasPrefix(path, "sm80") {
		reasons = append(reasons, reason{kind: "setting", text: "WEFT_MAPPED_PATH allows only sm_80's instructions", fix: "Unset WEFT_MAPPED_PATH."})
	}
	return slices.Concat(reasons, e.singleGPU(), e.splitClique(cuda.MulticastPointerClique))
}

func (e *exam) seesSwitch() bool {
	return slices.ContainsFunc(e.before.GPUs, func(g topology.GPU) bool {
		return g.Fabric != nil || g.FabricFault != "" || g.SwitchLinks() > 0
	})
}

// gpusWhere names the examined GPUs that satisfy a condition, or returns "".
func (e *exam) gpusWhere(holds func(gpuFacts) bool) string {
	var names []string
	for _, g := range e.gpus {
		if holds(g) {
			names = append(names, g.String())
		}
	}
	if len(names) > 1 && len(names) == len(e.gpus) {
		return "every GPU"
	}
	return strings.Join(names, ", ")
}

func (e *exam) architecture(suits func(arch int) bool, need string) (reasons []reason) {
	if !e.onGPUs() {
		return []reason{{kind: "architecture", text: "there is no GPU, and " + need, fix: "Use GPUs that have it."}}
	}
	for _, arch := range archsOf(e.gpus) {
		if !suits(arch) {
			names := e.gpusWhere(func(g gpuFacts) bool { return g.Arch == arch })
			reasons = append(reasons, reason{kind: "architecture", text: fmt.Sprintf("sm_%d on %s, and %s", arch, names, need), inherent: true})
		}
	}
	return reasons
}

func (e *exam) lacking(attribute cuda.Attribute, what, fix string) []reason {
	names := e.gpusWhere(func(g gpuFacts) bool { return !g.Attributes[attribute] })
	if names == "" {
		return nil
	}
	return []reason{{kind: "device", text: fmt.Sprintf("attribute %d is off on %s: no %s", attribute, names, what), fix: fix}}
}

func (e *exam) singleGPU() []reason {
	if len(e.gpus) != 1 {
		return nil
	}
	return []reason{{kind: "ranks", text: "multicast needs a GPU for each rank, and there is one GPU", inherent: true}}
}

func (e *exam) splitClique(kind cuda.CliqueType) []reason {
	var ids []uint32
	var places []string
	for _, g := range e.gpus {
		if id, known := g.Cliques[kind]; known && !slices.Contains(ids, id) {
			names := e.gpusWhere(func(other gpuFacts) bool { theirs, known := other.Cliques[kind]; return known && theirs == id })
			ids, places = append(ids, id), append(places, fmt.Sprintf("clique %d has %s", id, names))
		}
	}
	if len(ids) < 2 {
		return nil
	}
	return []reason{{kind: "clique", text: strings.Join(places, "; "), fix: fixClique}}
}
