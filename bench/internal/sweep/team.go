package sweep

import (
	"context"
	"errors"
	"fmt"

	"github.com/weft-gpu/weft/bench/internal/rig"
	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/procgroup"
	"github.com/weft-gpu/weft/internal/selftest/readback"
	"github.com/weft-gpu/weft/internal/selftest/reference"
)

// team is the ranks of this process, with what all subjects of a sweep share.
type team struct {
	*rig.Team
	patterns reference.Cache
	checkers []*readback.Checker // by slot
	compute  []*computeLoad      // by device, if repeats run beside one
}

func newTeam(devices []*cftdev.Device, abort func(cause error)) (*team, error) {
	ranks, err := rig.NewTeam(devices, abort)
	if err != nil {
		return nil, err
	}
	return &team{Team: ranks}, nil
}

func (t *team) close() error {
	err := t.Close()
	for _, load := range t.compute {
		err = errors.Join(err, load.stream.Close())
	}
	return err
}

func (t *team) ranksOn(dev *cftdev.Device) (ranks []*rig.Rank) {
	for _, r := range t.Ranks {
		if r.Device == dev {
			ranks = append(ranks, r)
		}
	}
	return ranks
}

// load returns one of the benchmark's own kernels for each rank. No kernel may be waiting.
func (t *team) load(ctx context.Context, name string, source device.KernelSource) (kernels []*device.Kernel, err error) {
	for _, r := range t.Ranks {
		dev := (*device.Device)(r.Device)
		loaded, err := dev.Load(ctx, dev.Plain(), name, func() []device.KernelSource { return []device.KernelSource{source} })
		if err != nil {
			return nil, fmt.Errorf("loading the %s: %w", name, err)
		}
		kernels = append(kernels, loaded[0])
	}
	return kernels, nil
}

// pool combines each of this process's figures with the other processes'. The device must be idle.
func pool[T int | float64](ctx context.Context, t *team, own []T, combine func(a, b T) T) ([]T, error) {
	all, err := procgroup.Gather(ctx, t.Processes, "pooling figures", own)
	if err != nil {
		return nil, err
	}
	for _, theirs := range all[1:] {
		if len(theirs) != len(all[0]) {
			return nil, fmt.Errorf("one process has %d figures, and another %d", len(all[0]), len(theirs))
		}
		for i, figure := range theirs {
			all[0][i] = combine(all[0][i], figure)
		}
	}
	return all[0], nil
}

func plus[T int | float64](a, b T) T { return a + b }
