package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"k8s.io/utils/cpuset"

	"github.com/weft-gpu/weft/cmd/weft/internal/topoview"
	"github.com/weft-gpu/weft/internal/job/launch"
	"github.com/weft-gpu/weft/internal/sys/cpulist"
	"github.com/weft-gpu/weft/topology"
)

var errNoneVisible = errors.New("CUDA does not start, or sees no GPU")

// binder gives the ranks of weft run their places on the machine.
type binder struct {
	discover discovery
	policy   policyFlag
	show     bool
}

// bind returns nil for a machine that cannot be read, unless that machine had to be checked.
func (b *binder) bind(ctx context.Context, ranks int, stderr io.Writer) ([]launch.Binding, error) {
	s, err := b.discover(ctx, io.Discard) // The ranks will say why CUDA has no GPU, if they want one.
	if err == nil && len(s.Visible) == 0 {
		err = errNoneVisible
	}
	switch {
	case err == nil:
	case ctx.Err() != nil:
		return nil, err
	case topology.Policy(b.policy) == topology.Refuse:
		return nil, fmt.Errorf("--degraded refuse: the links cannot be checked: %w", err)
	case b.show || !errors.Is(err, topology.ErrNoDriver) && !errors.Is(err, errNoneVisible):
		warn(stderr, "the ranks are not bound: "+err.Error())
		fallthrough
	default:
		return nil, nil
	}
	p, err := b.policy.place(s, ranks, stderr)
	if err != nil {
		return nil, err
	}
	allowed, err := cpulist.Allowed()
	if err != nil {
		return nil, err
	}
	bindings, err := bindingsFor(s, p, allowed)
	if err == nil && b.show {
		err = topoview.WriteSeats(stderr, s, p)
	}
	return bindings, err
}

// bindingsFor also corrects the placement to what the ranks really get.
func bindingsFor(s *topology.Snapshot, p *topology.Placement, allowed cpuset.CPUSet) ([]launch.Binding, error) {
	var common []string
	if order := deviceOrder(s, p); order != "" {
		common = append(common, "CUDA_VISIBLE_DEVICES="+order)
	}
	if p.Machine.Links != nil {
		machine, err := json.Marshal(p.Machine)
		if err != nil {
			return nil, err
		}
		common = append(common, launch.MachineVariable+"="+string(machine))
	}
	sharing := map[string]int{}
	for _, seat := range p.Ranks {
		sharing[seat.CPUs]++
	}
	bindings := make([]launch.Binding, len(p.Ranks))
	for rank := range bindings {
		seat, binding := &p.Ranks[rank], &bindings[rank]
		near, err := cpulist.Parse(seat.CPUs)
		if err != nil {
			return nil, err
		}
		// Ranks poll, so a distant CPU is better than a shared one.
		if near = near.Intersection(allowed); near.Size() >= sharing[seat.CPUs] {
			seat.CPUs, binding.BindCPUs = near.String(), func() (func(), error) { return cpulist.Bind(near) }
		} else if seat.CPUs != "" {
			seat.CPUs, seat.CPUReason = "", "too few of those near the GPU are allowed"
		}
		binding.Env = slices.Clone(common)
		if os.Getenv("NCCL_IB_HCA") != "" {
			seat.NIC, seat.NICReason = "", "NCCL_IB_HCA is set"
		} else if seat.NIC != "" {
			binding.Env = append(binding.Env, "NCCL_IB_HCA=="+seat.NIC) // The second sign asks for that very name.
		}
	}
	return bindings, nil
}

// deviceOrder makes each rank's device the one with its number, in any CUDA program. It hides none, since a rank
// must see its peers. It is empty if that is the order already.
func deviceOrder(s *topology.Snapshot, p *topology.Placement) string {
	var order []topology.Device
	for _, seat := range p.Ranks[:min(len(p.Ranks), len(s.Visible))] {
		order = append(order, seat.Device)
	}
	for _, device := range s.Visible {
		if !slices.Contains(order, device) {
			order = append(order, device)
		}
	}
	if slices.Equal(order, s.Visible) {
		return ""
	}
	var ids []string
	for _, device := range order {
		id := strings.TrimPrefix(device.ID, "cuda:")
		if device.MIG {
			id = strings.Replace(id, "GPU-", "MIG-", 1)
		}
		ids = append(ids, id)
	}
	return strings.Join(ids, ",")
}
