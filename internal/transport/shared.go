package transport

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/job/agree"
	"github.com/weft-gpu/weft/internal/job/peers"
	"github.com/weft-gpu/weft/internal/transport/links"
)

// OpenShared is Open for one rank per process. It is collective: it blocks until every rank has called, a
// rank has gone, or ctx ends. All ranks step down to the next mode together, and get the same Choice.
//
// The first call with a device waits for the GPU's running kernels to end, unless the process sees one GPU
// and all the ranks share it.
func OpenShared(ctx context.Context, d *device.Device, forced device.Transport, group peers.Group) (*device.Heap, Choice, error) {
	return processChecks.openShared(ctx, d, forced, group)
}

// Domains gives each rank the lowest rank with which it can share memory: those on its host, and those on
// other hosts of its NVLink domain where fabric handles really work. It is collective, and the same on every rank.
// The warning is empty unless GPUs that claim fabric handles were refused one.
func Domains(ctx context.Context, d *device.Device, group peers.Group) (lowest []int, warning string, err error) {
	lowest, refusal, err := device.Domains(ctx, d, group)
	if refusal != "" {
		count := len(slices.Compact(slices.Sorted(slices.Values(lowest))))
		warning = fmt.Sprintf("the ranks are in %d NVLink domains, which NCCL joins, since %s. If NVLink joins their hosts, start nvidia-imex "+
			"on each with all of them in its node list, and give the job one channel in /dev/nvidia-caps-imex-channels. "+
			"If it does not, WithDomainSize ends this warning", count, refusal)
	}
	return lowest, warning, err
}

// placement is where a rank runs.
type placement struct {
	ID      string
	Visible []string // the GPUs that its process can open
}

// sharedRanks are one in each process.
type sharedRanks struct {
	checks     *checkCache
	device     *device.Device
	group      peers.Group
	placements []placement
}

func (c *checkCache) openShared(ctx context.Context, d *device.Device, forced device.Transport, group peers.Group) (*device.Heap, Choice, error) {
	if err := agree.Check(ctx, group); err != nil {
		return nil, Choice{}, err
	}
	r, own := sharedRanks{checks: c, device: d, group: group}, placement{ID: d.Info().ID}
	err := cmp.Or(d.Check(), d.CheckTransport(cmp.Or(forced, d.Plain())))
	if err == nil {
		_, err = device.SetupTimeout()
	}
	if err == nil && d.Info().GPU {
		if own.Visible, err = device.GPUs(); err == nil {
			err = loadEarly(ctx, []*device.Device{d})
		}
	}
	if r.placements, err = agree.Gather(ctx, group, fmt.Sprintf("the choice of transport %v", forced), own, err); err != nil {
		return nil, Choice{}, err
	}
	for rank, s := range r.placements {
		if (s.ID == "cpu") != (r.placements[0].ID == "cpu") {
			return nil, Choice{}, fmt.Errorf("the ranks mix cpu with GPUs: rank %d is on %.64s and rank %d on %.64s",
				group.Label(0), r.placements[0].ID, group.Label(rank), s.ID)
		}
	}
	heap, choice, err := choose(ctx, r, d.Info().GPU, forced)
	// Where mapped works all the same, as it may if only CUDA_VISIBLE_DEVICES hides the peers, there is nothing to say.
	failed := slices.ContainsFunc(choice.Skipped, func(s Skip) bool { return s.Mode == device.Mode{Transport: device.Mapped} })
	if advice := r.hiddenPeer(); failed && advice != "" {
		if err != nil {
			return nil, choice, fmt.Errorf("%w; %s", err, advice)
		}
		choice.Warnings = append(choice.Warnings, advice)
	}
	return heap, choice, err
}

// hiddenPeer says what to change if some rank cannot see the GPU of another on its host.
func (r sharedRanks) hiddenPeer() string {
	for rank, own := range r.placements {
		for peer, theirs := range r.placements {
			if r.group.Host(peer) == r.group.Host(rank) && !slices.Contains(own.Visible, theirs.ID) {
				return fmt.Sprintf("rank %d cannot see the GPU of rank %d, and the driver maps no memory of a GPU that a cgroup or container hides: "+
					"give every process all of the job's GPUs on its host. With srun, use --gpus-per-node in place of --gpus-per-task, "+
					"or add --gpu-bind=none", r.group.Label(rank), r.group.Label(peer))
			}
		}
	}
	return ""
}

func (r sharedRanks) claim(ctx context.Context, mode device.Mode) error {
	return device.CheckSharedMode(ctx, r.device, mode, r.group)
}

func (r sharedRanks) newHeap(ctx context.Context, mode device.Mode) (*device.Heap, error) {
	return device.NewSharedHeap(ctx, r.device, mode, r.group)
}

// verify does not remember its result, because the next group may have processes that took no part in this check.
func (r sharedRanks) verify(ctx context.Context, mode device.Mode) (found Findings, err error) {
	if mode.Transport == device.Fabric {
		own, err := r.probe(ctx, mode)
		all, err := agree.Gather(ctx, r.group, fmt.Sprintf("the probe of %v", mode), own.Times, err)
		if err != nil {
			return found, err
		}
		found.Times = slowest(all)
	} else if !slices.ContainsFunc(r.placements, func(s placement) bool { return s.ID != r.placements[0].ID }) {
		return found, nil
	}
	found.Sums, err = links.CheckShared(ctx, r.device, mode, r.group)
	return found, err
}

// probe has a child process try fabric among the GPUs that this rank can open, unless a lower rank's child covers them.
func (r sharedRanks) probe(ctx context.Context, mode device.Mode) (Findings, error) {
	gpus := r.visibleTo(r.group.Rank())
	for lower := range r.group.Rank() {
		theirs := r.visibleTo(lower)
		if !slices.ContainsFunc(gpus, func(id string) bool { return !slices.Contains(theirs, id) }) {
			return Findings{}, nil
		}
	}
	if len(gpus) == 1 {
		// A single GPU can only reach its own endpoint, and not every GPU can do that.
		mode.Multicast = false
		if alone := device.CheckMode([]*device.Device{r.device}, mode) == nil; !alone {
			return Findings{}, nil
		}
	}
	return r.checks.probe(ctx, request{GPUs: gpus, Mode: mode}, r.device.Info())
}

// visibleTo returns the GPUs of the ranks on a rank's host that its process can open, in order.
func (r sharedRanks) visibleTo(rank int) (gpus []string) {
	for other, s := range r.placements {
		if r.group.Host(other) == r.group.Host(rank) && slices.Contains(r.placements[rank].Visible, s.ID) {
			gpus = append(gpus, s.ID)
		}
	}
	slices.Sort(gpus)
	return slices.Compact(gpus)
}
