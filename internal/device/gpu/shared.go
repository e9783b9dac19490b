package gpu

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/sys/cuda"
)

// teamView returns a view, still without a context, in which this process reaches every rank through d.
func (d *device) teamView(team backend.Team, spec backend.ViewSpec) *view {
	v := &view{
		group:     group{gpus: []*device{d}, ranks: make([]int, len(team.IDs)), names: team.IDs, cliques: map[string]uint32{}},
		endpoints: backend.Endpoints{Shift: spec.Shift, Mode: spec.Mode},
		rank:      team.Rank, members: cmp.Or(spec.Mode.GroupSize, len(team.IDs)), export: cuda.DescriptorExport, granularity: d.traits.Granularity,
		interrupted: spec.Interrupted,
	}
	v.endpoints.GroupStart = v.rank - v.rank%v.members
	if spec.Mode.Transport == backend.Fabric || !team.OneHost() {
		v.export = cuda.FabricExport
	}
	return v
}

func (d *device) Limits(team backend.Team, spec backend.ViewSpec) (backend.Limits, error) {
	v := d.teamView(team, spec)
	v.contexts = []*cuda.Context{d.context}
	if err := v.checkMode(spec.Mode); err != nil {
		return backend.Limits{}, err
	}
	if err := v.checkSharing(team); err != nil {
		return backend.Limits{}, fmt.Errorf("%w: %w", backend.ErrUnavailable, err)
	}
	unit, err := d.context.Granularity(v.export)
	if err == nil {
		err = v.alignTo(unit)
	}
	if err != nil {
		return backend.Limits{}, err
	}
	if spec.Mode.Transport == backend.Fabric {
		err = (&fabricView{view: v}).fitLimits()
	} else {
		err = (&mappedView{view: v}).fitLimits()
	}
	limits := backend.Limits{Granularity: v.granularity, Shift: v.endpoints.Shift, OwnAccess: v.endpoints.OwnAccess, Cliques: v.cliques}
	if err == nil && team.OneHost() { // Only NVLink joins hosts.
		limits.PCIe, err = v.overPCIe(spec.Mode, team.IDs)
	}
	return limits, err
}

// checkSharing refuses what is known not to work. Of a GPU that this process cannot see, only mapping its
// memory tells.
func (v *view) checkSharing(team backend.Team) error {
	if v.endpoints.Mode.Host {
		if !team.OneHost() {
			return errors.New("the ranks are on several hosts")
		}
		return nil
	}
	if v.export == cuda.FabricExport {
		return v.require(cuda.FabricHandles, "fabric handles, which sharing across hosts or by endpoint needs")
	}
	if err := v.require(cuda.DescriptorsSupported, "sharing memory by file descriptor"); err != nil {
		return err
	}
	found, err := discover()
	if err != nil {
		return err
	}
	for _, gpu := range found.gpus {
		if slices.Contains(team.IDs, gpu.id()) {
			if err := v.gpus[0].hardware.checkAccess(gpu); err != nil {
				return err
			}
		}
	}
	return nil
}

func (d *device) NewSharedView(team backend.Team, spec backend.ViewSpec, agreed backend.Limits) (_ backend.SharedView, err error) {
	v := d.teamView(team, spec)
	defer v.CloseIfFailed(&err)
	if err := v.retain(); err != nil {
		return nil, err
	}
	v.granularity, v.endpoints.Shift, v.endpoints.OwnAccess = agreed.Granularity, agreed.Shift, agreed.OwnAccess
	if v.endpoints.Mode.PCIe = agreed.PCIe; spec.Mode.Host {
		return newHostView(v)
	}
	if spec.Mode.Transport == backend.Fabric {
		fabric := &fabricView{view: v, timeout: spec.Timeout}
		return fabric, fabric.reserve()
	}
	mapped := &mappedView{view: v}
	return mapped, mapped.reserve()
}

func (v *view) NewMemory(bytes int64) (backend.Memory, error) {
	handle, err := v.contexts[0].CreateMemory(bytes, v.export)
	if v.export == cuda.FabricExport && cuda.HasStatus(err, cuda.NotPermitted) {
		return nil, fmt.Errorf("%w: %w; fabric handles need the IMEX daemon, and a channel in /dev/nvidia-caps-imex-channels",
			backend.ErrUnavailable, err)
	}
	if err != nil {
		return nil, classify(err)
	}
	return &memory{device: v.gpus[0], handle: handle, bytes: bytes}, nil
}

// checkExportable refuses a caller's memory that the peers could not be given.
func (v *view) checkExportable(m *memory) error {
	if !m.borrowed {
		return nil
	}
	exports, err := v.contexts[0].Exports(m.handle)
	if err != nil || exports&v.export != 0 {
		return err
	}
	name := "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR"
	if v.export == cuda.FabricExport {
		name = "CU_MEM_HANDLE_TYPE_FABRIC"
	}
	return fmt.Errorf("the memory was not made exportable: other processes reach it only if cuMemCreate's requestedHandleTypes has %s", name)
}

// offer adds memory, or a multicast object, to what the peers will get.
func (v *view) offer(handle cuda.Memory, to *backend.Handles) error {
	if v.export == cuda.FabricExport {
		name, err := v.contexts[0].ExportFabric(handle)
		to.Fabric = append(to.Fabric, backend.FabricHandle(name))
		return classify(err)
	}
	file, err := v.contexts[0].ExportFile(handle)
	if err == nil {
		to.Files = append(to.Files, file)
	}
	return classify(err)
}

// accept imports one of the things that a peer offered. The caller releases it.
func (v *view) accept(from backend.Handles, index int) (handle cuda.Memory, err error) {
	switch {
	case v.export == cuda.FabricExport && index < len(from.Fabric):
		return v.contexts[0].ImportFabric(cuda.FabricHandle(from.Fabric[index]))
	case v.export == cuda.DescriptorExport && index < len(from.Files):
		return v.contexts[0].ImportFile(from.Files[index])
	}
	return 0, errNoHandle
}

var errNoHandle = errors.New("no handle came for it")
