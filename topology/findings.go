package topology

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Severity is how much a Finding matters.
type Severity string

// The severities, from the worst.
const (
	// Degraded is a link that does less than the machine was built to.
	Degraded Severity = "degraded"
	// Notice may slow a collective, and may well be meant.
	Notice Severity = "notice"
	// Unreadable is something that could not be looked at, and so is not known to be healthy.
	Unreadable Severity = "unreadable"
)

// NoGPU is the GPU of a Finding that is about none of a snapshot's.
const NoGPU = -1

// Finding is something to know about a machine's links.
type Finding struct {
	// GPU is an index into Snapshot.GPUs, or NoGPU.
	GPU      int      `json:"gpu"`
	Severity Severity `json:"severity"`
	// Text is one line, which names the GPU. Fix says what to do.
	Text string `json:"text"`
	Fix  string `json:"fix"`
}

const (
	fixLink    = "Look for Xid and SXid lines in dmesg, and reset the GPU. If it recurs, have the bridge, board or cable checked."
	fixFabric  = "Start nvidia-fabricmanager, of the driver's version, and read its log."
	fixLostGPU = "Look for Xid 79 in dmesg, and restart the host."
)

// Findings judges the links of some GPUs, given by index into s.GPUs, and those between them. With none, it judges
// the visible ones. The worst come first.
func (s *Snapshot) Findings(gpus ...int) []Finding {
	if len(gpus) == 0 {
		gpus = s.VisibleGPUs()
	}
	if err := s.checkGPUs(gpus); err != nil {
		return invalid(err)
	}
	r := s.ownFindings(gpus)
	for _, warning := range s.Warnings {
		r.add(NoGPU, Degraded, shown(warning), fixLostGPU)
	}
	for _, gpu := range gpus {
		peers := slices.DeleteFunc(slices.Clone(gpus), func(peer int) bool { return peer == gpu })
		r.peerAccess(gpu, peers)
		if slices.ContainsFunc(peers, func(peer int) bool { return slices.Contains(nearestFirst, s.Pairs[gpu][peer].Path) }) {
			r.peerRouting(gpu)
		}
	}
	return r.sorted()
}

// ownFindings reviews what is true of each GPU whichever peers it has.
func (s *Snapshot) ownFindings(gpus []int) *review {
	r := &review{Snapshot: s}
	for gpu := range s.GPUs {
		r.up = append(r.up, s.linksUp(gpu))
	}
	for _, gpu := range gpus {
		r.nvlinkStates(gpu)
		r.nvlinkCount(gpu)
		r.pcie(gpu)
	}
	return r
}

func invalid(err error) []Finding {
	return []Finding{{GPU: NoGPU, Severity: Unreadable, Text: err.Error(), Fix: "Take the snapshot again."}}
}

// review collects findings.
type review struct {
	*Snapshot
	up    []int // each GPU's linksUp
	found []Finding
}

func (r *review) add(gpu int, severity Severity, text, fix string) {
	if gpu != NoGPU {
		text = r.name(gpu) + ": " + text
	}
	r.found = append(r.found, Finding{GPU: gpu, Severity: severity, Text: text, Fix: fix})
}

func (r *review) sorted() []Finding {
	order := []Severity{Degraded, Notice, Unreadable}
	slices.SortStableFunc(r.found, func(a, b Finding) int {
		return cmp.Or(cmp.Compare(slices.Index(order, a.Severity), slices.Index(order, b.Severity)), cmp.Compare(a.GPU, b.GPU))
	})
	return r.found
}

func linkNames(links []int) string {
	var numbers []string
	for _, link := range links {
		numbers = append(numbers, strconv.Itoa(link))
	}
	if len(links) == 1 {
		return "NVLink " + numbers[0]
	}
	return "NVLinks " + strings.Join(numbers, ", ")
}

func (r *review) nvlinkStates(gpu int) {
	var unknown []int
	totals := map[string]uint64{}
	for _, link := range r.GPUs[gpu].NVLinks {
		if link.Up == nil {
			unknown = append(unknown, link.Index)
		}
		for name, count := range link.Errors {
			totals[name] += count
		}
	}
	if unknown != nil {
		r.add(gpu, Unreadable, "the state of "+linkNames(unknown)+" is unknown", "Read it with `nvidia-smi nvlink -s`.")
	}
	if text := errorText(totals); text != "" {
		r.add(gpu, Notice, "its NVLinks have counted errors: "+text, "They matter if they grow under load, which `weft doctor` checks.")
	}
	if fault := r.GPUs[gpu].FabricFault; fault != "" {
		severity := Degraded
		if len(r.GPUs) == 1 { // Such as one GPU of a board, lent to a virtual machine.
			severity = Notice
		}
		r.add(gpu, severity, "it is not in its NVSwitch fabric: "+shown(fault), fixFabric)
	}
}

// nvlinkCount compares a GPU with those of its model. A link that is down proves little by itself: PCIe cards
// list all of theirs whether or not they have a bridge, and some never use all.
func (r *review) nvlinkCount(gpu int) {
	own, best := r.up[gpu], gpu
	for other := range r.GPUs {
		if r.GPUs[other].Name == r.GPUs[gpu].Name && r.up[other] > r.up[best] {
			best = other
		}
	}
	var down []int
	for _, link := range r.GPUs[gpu].NVLinks {
		switch {
		case link.Up == nil:
			own++ // It is reported as unknown, and not as missing.
		case !*link.Up:
			down = append(down, link.Index)
		}
	}
	text := fmt.Sprintf("it has %d NVLinks up, and %s has %d", own, r.name(best), r.up[best])
	if down != nil {
		text = linkNames(down) + " down: " + text
	}
	switched := r.GPUs[best].Fabric != nil || r.GPUs[best].SwitchLinks() > 0
	// Pasted text names no model, so GPUs that NVLink joins are assumed to be of the same one.
	alike := r.GPUs[gpu].Name != "" || r.Pairs[gpu][best].Path.NVLinks() > 0
	switch fewer := own < r.up[best]; {
	case r.GPUs[gpu].MIG: // That mode can turn its links off.
	case fewer && alike && (own > 0 || switched):
		r.add(gpu, Degraded, text, fixLink)
	case fewer:
		r.add(gpu, Notice, text, "That is normal for another model, or a card with no bridge. Otherwise, reseat the bridge.")
	case own == 0 && down != nil && switched && len(r.GPUs) > 1:
		r.add(gpu, Degraded, "it is on an NVSwitch, and all of its NVLinks are down", fixFabric)
	case down != nil:
		r.add(gpu, Notice, fmt.Sprintf("%d of its %d NVLinks are down, and no GPU here has more up", len(down), len(r.GPUs[gpu].NVLinks)),
			"That is normal for a PCIe card. Otherwise, check nvidia-fabricmanager.")
	}
}

// linksUp counts a GPU's NVLinks. Pasted text lists none, and there its widest path stands for them.
func (s *Snapshot) linksUp(gpu int) (up int) {
	for _, link := range s.GPUs[gpu].NVLinks {
		if isTrue(link.Up) {
			up++
		}
	}
	if len(s.GPUs[gpu].NVLinks) == 0 {
		for _, pair := range s.Pairs[gpu] {
			up = max(up, pair.Path.NVLinks())
		}
	}
	return up
}

// pcie looks at each link of the path, which joins a port to the device after it.
func (r *review) pcie(gpu int) {
	if r.GPUs[gpu].C2C { // Its PCIe link carries no data, and may have one lane.
		return
	}
	hops := r.GPUs[gpu].PCIe
	if len(hops) == 0 || hops[len(hops)-1].Width == nil || hops[len(hops)-1].MaxWidth == nil {
		r.add(gpu, Unreadable, "the width of its PCIe link is unknown", "Read it with `nvidia-smi -q` on the host.")
	}
	for at := len(hops) - 1; at >= 0; at -= 2 {
		device, own := hops[at], at == len(hops)-1
		port := Hop{}
		// Both ends of a real link report the same values. A hypervisor's ports may report anything.
		if at > 0 && device.Width != nil && hops[at-1].Width != nil && *hops[at-1].Width == *device.Width {
			port = hops[at-1]
		}
		where := "the PCIe link of " + shown(device.PCI)
		switch {
		case !below(device.Width, device.MaxWidth) || port.MaxWidth == nil && !own:
		case port.MaxWidth == nil:
			r.add(gpu, Notice, fmt.Sprintf("%s has %d of %d lanes, and its slot's width is unknown", where, *device.Width, *device.MaxWidth),
				"If the slot is wider than that, reseat the card and its riser.")
		case below(device.Width, port.MaxWidth):
			r.add(gpu, Degraded, fmt.Sprintf("%s has %d of %d lanes", where, *device.Width, *device.MaxWidth),
				"Reseat the card and its riser, and check the slot's width in the firmware.")
		default:
			r.add(gpu, Notice, fmt.Sprintf("%s could have %d lanes, and its slot has %d", where, *device.MaxWidth, *port.MaxWidth),
				"Move it to a wider slot, if there is one.")
		}
		switch {
		case !own && below(device.Speed, device.MaxSpeed) && below(device.Speed, port.MaxSpeed): // An idle GPU slows only its own.
			r.add(gpu, Degraded, fmt.Sprintf("%s runs at %g of %g GT/s", where, *device.Speed, min(*device.MaxSpeed, *port.MaxSpeed)),
				"Look for PCIe errors in dmesg, and check the riser and the firmware's settings.")
		case own && below(port.MaxSpeed, device.MaxSpeed):
			r.add(gpu, Notice, fmt.Sprintf("%s could run at %g GT/s, and its slot at %g", where, *device.MaxSpeed, *port.MaxSpeed),
				"Move it to a faster slot, if there is one.")
		}
	}
}

func below[T int | float64](a, b *T) bool { return a != nil && b != nil && *a < *b }

func (r *review) peerAccess(gpu int, peers []int) {
	report := func(severity Severity, text, fix string, holds func(Pair) bool) {
		var names []string
		for _, peer := range peers {
			if holds(r.Pairs[gpu][peer]) {
				names = append(names, r.name(peer))
			}
		}
		if names != nil {
			r.add(gpu, severity, text+" "+strings.Join(names, ", "), fix)
		}
	}
	const fixAccess = "Weft needs peer access. Check ACS, the IOMMU and nvidia-fabricmanager; GeForce cards and MIG instances have none."
	report(Degraded, "it cannot read or cannot write", fixAccess, Pair.refused)
	report(Notice, "it has no atomics on", "That is usual over PCIe. `weft doctor` shows whether Weft's transfers work.",
		func(p Pair) bool { return !p.refused() && isFalse(p.Atomic) })
	report(Unreadable, "its path or peer access is unknown to", "Run `weft doctor` there, which tries every pair.",
		func(p Pair) bool { return !p.refused() && (p.Path == Unknown || p.Read == nil || p.Write == nil) })
}

func (p Pair) refused() bool { return isFalse(p.Read) || isFalse(p.Write) }

// peerRouting looks at what diverts traffic between GPUs that meet over PCIe.
func (r *review) peerRouting(gpu int) {
	g := r.GPUs[gpu]
	switch {
	case g.IOMMU == "":
		r.add(gpu, Unreadable, "its IOMMU mode is unknown", "Read /proc/cmdline on the host.")
	case strings.HasPrefix(g.IOMMU, "DMA"):
		r.add(gpu, Notice, "the IOMMU translates its transfers, which can slow or drop peer writes", "On bare metal, boot with iommu=pt.")
	}
	if len(g.PCIe) < 3 { // There is no switch to turn traffic round.
		return
	}
	switchPorts := g.PCIe[1 : len(g.PCIe)-1]
	if at := slices.IndexFunc(switchPorts, func(h Hop) bool { return isTrue(h.ACSRedirect) }); at >= 0 {
		r.add(gpu, Notice, "ACS on "+shown(switchPorts[at].PCI)+" sends its peer traffic through the CPU", "On bare metal, turn ACS off in the firmware.")
	} else if slices.ContainsFunc(switchPorts, func(h Hop) bool { return h.ACSRedirect == nil }) {
		r.add(gpu, Unreadable, "ACS on its PCIe switch is unknown", "Only root can read it.")
	}
}
