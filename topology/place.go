package topology

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/weft-gpu/weft/collectives/plan"
)

// Policy says what [Snapshot.Place] does about degraded links.
type Policy int

const (
	// Warn uses a degraded GPU where no healthy one is as well linked, and lists its faults.
	Warn Policy = iota
	// Refuse uses no GPU that is known to be degraded, and none whose path to the others is unknown. If it would
	// have to, it fails with [ErrDegraded].
	Refuse
)

func (p Policy) String() string {
	switch p {
	case Warn:
		return "warn"
	case Refuse:
		return "refuse"
	}
	return fmt.Sprintf("Policy(%d)", int(p))
}

// ErrDegraded means that ranks could not be placed without a degraded link.
var ErrDegraded = errors.New("degraded link")

// Placement gives each of a host's ranks a GPU, CPUs and a NIC.
type Placement struct {
	Ranks []Seat
	// Machine is for collectives.WithMachine. It is zero if ranks share a GPU or a path is unknown.
	Machine plan.Machine
	// Degraded has the faults of the links that the ranks use, and any lost GPU if ranks have to share.
	Degraded []Finding
}

// Seat is the place of one rank, with the reason for each choice.
type Seat struct {
	Device
	// CPUs and NIC are empty where none is known to be near.
	CPUs      string `json:"cpus,omitempty"`
	NIC       string `json:"nic,omitempty"`
	GPUReason string `json:"gpu_reason"`
	CPUReason string `json:"cpu_reason"`
	NICReason string `json:"nic_reason"`
}

// Place chooses the best linked of the visible devices for up to 1024 ranks, and orders them so that near ones
// are neighbours, which lets them form groups. Where paths tie, devices on one NUMA node are the nearer. Equals
// keep CUDA's order. Ranks beyond the devices are dealt round them again.
func (s *Snapshot) Place(ranks int, policy Policy) (*Placement, error) {
	p, err := s.place(ranks, policy)
	if err != nil {
		return nil, fmt.Errorf("topology: %w", err)
	}
	return p, nil
}

func (s *Snapshot) place(ranks int, policy Policy) (*Placement, error) {
	switch err := s.check(); {
	case err != nil:
		return nil, err
	case ranks < 1 || ranks > plan.MaxRanks:
		return nil, fmt.Errorf("%d ranks: want 1 to %d", ranks, plan.MaxRanks)
	case policy != Warn && policy != Refuse:
		return nil, fmt.Errorf("policy %d is not valid", policy)
	}
	c := s.newChooser()
	chosen := c.arrange(c.choose(min(ranks, len(c.devices)), policy))
	var gpus []int
	for _, d := range chosen {
		if gpu := c.devices[d].GPU; !slices.Contains(gpus, gpu) {
			gpus = append(gpus, gpu)
		}
	}
	p := &Placement{Degraded: s.degraded(gpus, ranks > len(chosen))}
	if policy == Refuse {
		if err := s.refusal(gpus, p.Degraded); err != nil {
			return nil, err
		}
	}
	nicUsers := make([]int, len(s.NICs))
	for rank := range ranks {
		seat := Seat{Device: c.devices[chosen[rank%len(chosen)]], GPUReason: c.reason(chosen, rank)}
		seat.CPUs, seat.CPUReason = s.cpusFor(seat.GPU)
		seat.NIC, seat.NICReason = s.nicFor(seat.GPU, nicUsers)
		p.Ranks = append(p.Ranks, seat)
	}
	if len(gpus) < ranks {
		return p, nil
	}
	var err error
	p.Machine, err = s.Machine(gpus)
	return p, err
}

// degraded returns the faults of some GPUs, and of the links between them. A lost GPU counts only if ranks have to share.
func (s *Snapshot) degraded(gpus []int, tooFew bool) (faults []Finding) {
	for _, f := range s.Findings(gpus...) {
		if f.Severity == Degraded && (f.GPU != NoGPU || tooFew) {
			faults = append(faults, f)
		}
	}
	return faults
}

func (s *Snapshot) refusal(gpus []int, degraded []Finding) error {
	var faults []string
	for _, f := range degraded {
		faults = append(faults, f.Text)
	}
	for _, a := range gpus {
		if i := slices.IndexFunc(gpus, func(b int) bool { return s.Pairs[a][b].Path == Unknown }); i >= 0 {
			faults = append(faults, fmt.Sprintf("the path from %s to %s is unknown, so it cannot be checked", s.name(a), s.name(gpus[i])))
			break
		}
	}
	if faults == nil {
		return nil
	}
	return fmt.Errorf("%w: %s", ErrDegraded, strings.Join(faults, "; "))
}

func (s *Snapshot) cpusFor(gpu int) (cpus, reason string) {
	switch g := s.GPUs[gpu]; {
	case g.CPUs == "":
		return "", "the GPU's CPUs are unknown"
	case g.NUMANode == nil:
		return g.CPUs, "local to the GPU"
	default:
		return g.CPUs, fmt.Sprintf("on the GPU's NUMA node, %d", *g.NUMANode)
	}
}

// nicFor takes the least used of a GPU's nearest NICs, and counts that use.
func (s *Snapshot) nicFor(gpu int, users []int) (name, reason string) {
	nearest := s.nearestNICs(s.GPUs[gpu])
	switch {
	case len(s.NICs) == 0:
		return "", "no RDMA NIC was found"
	case !slices.ContainsFunc(s.NICs, func(n NIC) bool { return !isFalse(n.Up) }):
		return "", "every RDMA NIC is down"
	case nearest == nil:
		return "", "the paths to the NICs are unknown"
	}
	nic := slices.MinFunc(nearest, func(a, b int) int { return cmp.Compare(users[a], users[b]) })
	users[nic]++
	reason = fmt.Sprintf("the nearest (%s)", s.GPUs[gpu].NICPaths[nic])
	if len(nearest) > 1 {
		reason = fmt.Sprintf("the least used of the %d nearest (%s)", len(nearest), s.GPUs[gpu].NICPaths[nic])
	}
	return s.NICs[nic].Name, reason
}
