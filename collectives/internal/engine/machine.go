package engine

import (
	"cmp"
	"errors"
	"slices"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/tuning/costmodel"
)

// Machine is all that a choice depends on besides the call. It is the same on every rank.
type Machine struct {
	plan.Machine
	Ranks        int
	Inner, Outer plan.Algorithm
	// Counts is set if the hardware counts bytes, and Multicasts if it multicasts or can emulate that.
	Counts, Multicasts bool
	// Submits is set if a warp that sends waits for a round trip, as under CFT.
	Submits bool
	// WideSums is set if the switch is known to add 16-bit floats in float32.
	WideSums bool
	// Flushed has the types whose subnormals the switch is known to lose.
	Flushed device.DTypeSet
	// PCIe is set if calls use no reds and avoid reads, and Host if the ranks meet in host memory.
	PCIe, Host bool

	// Profile is the cost model's. Sharing is the most ranks on one device, and Switches is set if a switch multicasts.
	Profile  costmodel.Profile
	Sharing  int
	Switches bool
	// selector is nil where only the size rule chooses.
	selector *selector
	// only, unless it is 0, is the one collective that needs plans.
	only plan.Collective
}

// Assume makes the machine a profile's.
func (m *Machine) Assume(p costmodel.Profile) {
	m.Profile, m.Counts, m.Switches, m.Sharing = p, p.Counts, p.SwitchRate > 0, 1
	// Machines that count have CFT, whose pullRed does not add wide.
	m.PCIe, m.Submits, m.WideSums = p.PCIe, p.Counts, m.Switches && !p.Counts
	if p.LinkRate == 0 {
		m.Sharing = m.Ranks
	}
}

// newMachine adds what the devices show to what the caller has said.
func newMachine(endpoints device.Endpoints, members []Member, config *Config) (Machine, error) {
	var only plan.Collective
	if c := config.counting; c != nil {
		endpoints.Mode.Transport, only = c.transport, c.collective
	}
	m := Machine{
		Machine: config.Machine, Ranks: len(members), Inner: config.Inner, Outer: config.Outer,
		Counts: endpoints.Mode.Counted, Multicasts: endpoints.Mode.Multicast || endpoints.OwnAccess,
		Submits: endpoints.Mode.Transport != device.Mapped, Flushed: config.Flushed, only: only,
	}
	if m.GroupMulticast && m.GroupSize != cmp.Or(endpoints.Mode.GroupSize, m.Ranks) {
		return m, errors.New("a multicast for each group needs a group size")
	}
	ids := make([]string, len(members))
	sharing := map[string]int{}
	for rank, member := range members {
		ids[rank] = member.Info.ID
		sharing[ids[rank]]++
		m.Sharing = max(m.Sharing, sharing[ids[rank]])
	}
	if m.Profile = config.Profile; m.Profile.Name == "" {
		arch := members[0].Info.Arch
		if config.Model != nil { // What is worth checking is what a GPU would run.
			arch = 90
		}
		if m.Profile = costmodel.ProfileFor(arch, len(sharing)); endpoints.Mode.PCIe {
			m.Profile = costmodel.OverPCIe()
		}
	}
	m.PCIe, m.Host = endpoints.Mode.PCIe, endpoints.Mode.Host
	m.Switches = endpoints.Mode.Multicast && m.Profile.SwitchRate > 0
	m.WideSums = config.WideSums && endpoints.Mode.Multicast && endpoints.Mode.Transport == device.Mapped
	seen := MachineOf(ids)
	if m.GroupSize == 0 {
		m.GroupSize = seen.GroupSize
	}
	if m.Links == nil {
		m.Links = seen.Links
	}
	return m, m.Check(m.Ranks)
}

// MachineOf returns what follows from the device that each rank is on: ranks that share one are better
// linked than the rest, and equal runs of them are groups.
func MachineOf(ids []string) (m plan.Machine) {
	distinct := len(slices.Compact(slices.Sorted(slices.Values(ids))))
	if distinct == 1 || distinct == len(ids) {
		return m
	}
	size := len(ids) / distinct
	grouped := len(ids)%distinct == 0
	for rank, id := range ids {
		grouped = grouped && id == ids[rank-rank%size]
		row := make([]float64, len(ids))
		for peer := range row {
			if row[peer] = 1; ids[peer] == id {
				row[peer] = 2
			}
		}
		m.Links = append(m.Links, row)
	}
	if grouped {
		m.GroupSize = size
	}
	return m
}

func (m *Machine) request(f form) plan.Request {
	r := plan.Request{
		Collective: f.collective, Algorithm: f.algorithm, Ranks: m.Ranks, Root: int(f.root), Direct: f.direct,
		Reduction: f.reduction, Machine: m.Machine,
	}
	if f.reuses {
		r.Depth = ringDepth
	}
	if f.algorithm == plan.Hierarchical {
		r.Inner, r.Outer = m.Inner, m.Outer
	}
	return r
}

func (m *Machine) pullsInGroups() bool {
	return m.GroupMulticast && (m.Inner == 0 || m.Inner == plan.Multimem)
}

// multicastsIn reports whether an algorithm's plans take a multicast, real or emulated.
func (m *Machine) multicastsIn(a plan.Algorithm) bool {
	return a == plan.Multimem || a == plan.Hierarchical && m.pullsInGroups()
}

func (m *Machine) multimemIn(a plan.Algorithm) bool {
	return a == plan.Multimem || a == plan.Hierarchical && (m.Inner == plan.Multimem || m.pullsInGroups())
}
