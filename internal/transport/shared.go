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
func Domains(ctx context.Context, d *device.Device, group peers.Group) ([]int, error) {
	return device.Domains(ctx, d, group)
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
	return choose(ctx, r, d.Info().GPU, forced)
}

func (r sharedRanks) claim(ctx context.Context, mode device.Mode) error {
	return device.CheckSharedMode(ctx, r.device, mode, r.group)
}

func (r sharedRanks) newHeap(ctx context.Context, mode device.Mode) (*device.Heap, error) {
	return device.NewSharedHeap(ctx, r.device, mode, r.group)
}

// verify does not remember its result, because the next group may have processes that took no part in this check.
func (r sharedRanks) verify(ctx context.Context, mode device.Mode) error {
	if mode.Transport == device.Fabric {
		if err := agree.On(ctx, r.group, fmt.Sprintf("the probe of %v", mode), r.probe(ctx, mode)); err != nil {
			return err
		}
	} else if !slices.ContainsFunc(r.placements, func(s placement) bool { return s.ID != r.placements[0].ID }) {
		return nil
	}
	return links.CheckShared(ctx, r.device, mode, r.group)
}

// probe has a child process try fabric among the GPUs that this rank can open, unless a lower rank's child covers them.
func (r sharedRanks) probe(ctx context.Context, mode device.Mode) error {
	gpus := r.visibleTo(r.group.Rank())
	for lower := range r.group.Rank() {
		theirs := r.visibleTo(lower)
		if !slices.ContainsFunc(gpus, func(id string) bool { return !slices.Contains(theirs, id) }) {
			return nil
		}
	}
	if len(gpus) == 1 {
		// A single GPU can only reach its own endpoint, and not every GPU can do that.
		mode.Multicast = false
		if alone := device.CheckMode([]*device.Device{r.device}, mode) == nil; !alone {
			return nil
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
