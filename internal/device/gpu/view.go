package gpu

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/sys/cuda"
)

// group is the GPUs of some ranks. Between processes, gpus has only this rank's, which stands for them all.
type group struct {
	gpus  []*device // one per GPU, in the order of their first ranks
	ranks []int     // each rank's index in gpus
	names []string  // of each rank's GPU
	// cliques gathers those that the checks meet, by kind, where other processes have to compare them.
	cliques map[string]uint32
}

func groupOf(ranks []backend.Device) (g group) {
	for _, rank := range ranks {
		d := rank.(*device)
		index := slices.IndexFunc(g.gpus, func(other *device) bool { return other.hardware == d.hardware })
		if index < 0 {
			index, g.gpus = len(g.gpus), append(g.gpus, d)
		}
		g.ranks, g.names = append(g.ranks, index), append(g.names, d.hardware.String())
	}
	return g
}

// view is what the views of both transports have.
type view struct {
	backend.Undo
	group
	contexts    []*cuda.Context // the view's own references, one per GPU, since it may outlive the devices
	endpoints   backend.Endpoints
	granularity int64
	members     int // of a multicast group
	interrupted func() error
	// Between processes, how memory is shared and which rank this is.
	export cuda.Export
	rank   int
}

func (d *device) NewView(ctx context.Context, ranks []backend.Device, spec backend.ViewSpec) (_ backend.View, err error) {
	v := &view{group: groupOf(ranks), endpoints: backend.Endpoints{Shift: spec.Shift, Mode: spec.Mode}, interrupted: spec.Interrupted}
	defer v.CloseIfFailed(&err)
	v.members = cmp.Or(spec.Mode.GroupSize, len(v.gpus))
	if err := v.retain(); err != nil {
		return nil, err
	}
	var ids []string
	for _, gpu := range v.gpus {
		ids = append(ids, gpu.info.ID)
	}
	if v.endpoints.Mode.PCIe, err = v.overPCIe(spec.Mode, ids); err != nil {
		return nil, err
	}
	if spec.Mode.Host {
		return newHostView(v)
	}
	if spec.Mode.Transport == backend.Fabric {
		return newFabricView(ctx, v, spec.Timeout)
	}
	return newMappedView(v)
}

func (v *view) retain() error {
	for _, gpu := range v.gpus {
		context, err := gpu.hardware.Retain()
		if err != nil {
			return err
		}
		v.Add(context.Release)
		v.contexts, v.granularity = append(v.contexts, context), max(v.granularity, gpu.traits.Granularity)
	}
	return nil
}

func (v *view) Endpoints() backend.Endpoints   { return v.endpoints }
func (v *view) Granularity() int64             { return v.granularity }
func (v *view) context(rank int) *cuda.Context { return v.contexts[v.ranks[rank]] }

// multicastGroup is the GPUs of this process that one multicast reaches.
type multicastGroup struct {
	gpus     []*device
	contexts []*cuda.Context
	// endpoints has the group's multicast, and its first rank, which creates that between processes.
	endpoints backend.Endpoints
}

// groups lists those that have a rank in this process. With multicast, each rank has a GPU to itself.
func (v *view) groups() (groups []multicastGroup) {
	for first := 0; first < len(v.gpus) && v.endpoints.Mode.Multicast; first += v.members {
		end := min(first+v.members, len(v.gpus))
		groups = append(groups, multicastGroup{v.gpus[first:end], v.contexts[first:end], v.endpoints.Next(len(groups))})
	}
	return groups
}

// groupIndex returns the index in groups of a rank of this process.
func (v *view) groupIndex(rank int) int { return v.ranks[rank] / v.members }

// join adds the group's GPUs to a multicast object or endpoint.
func (g multicastGroup) join(interrupted func() error, add func(*cuda.Context) error) error {
	for i, context := range g.contexts {
		if err := patiently(interrupted, func() error { return add(context) }); err != nil {
			return fmt.Errorf("on %v: %w", g.gpus[i].hardware, err)
		}
	}
	return nil
}

// alignTo raises the granularity to a unit that the driver has named.
func (v *view) alignTo(unit int64) error {
	if unit <= 0 || unit&(unit-1) != 0 {
		return fmt.Errorf("the driver binds memory in units of %d bytes, which is not a power of two", unit)
	}
	v.granularity = max(v.granularity, unit)
	return nil
}

// binder returns a Range's BindPart, given the transport's own steps.
func (v *view) binder(bind func(rank int, handle cuda.Memory, undo *backend.Undo) error) func(int, backend.Bindable, *backend.Undo) error {
	return func(rank int, part backend.Bindable, undo *backend.Undo) error {
		m := part.(*memory)
		// A mapping is known to keep its memory alive, and a binding is not.
		if mode := v.endpoints.Mode; mode.Transport == backend.Fabric || mode.Multicast {
			m.holds.Add(1)
			undo.Add(func() error { return m.releaseIn(v.context(rank)) })
		}
		if err := bind(rank, m.handle, undo); err != nil {
			return fmt.Errorf("on %v: %w", m.device.hardware, classify(err))
		}
		return nil
	}
}

// Rerouting reports whether work failed only because the routes of a recent bind are still being set up.
func Rerouting(err error) bool { return cuda.HasStatus(err, cuda.DeviceUnavailable) }
