package cpu

import (
	"context"
	"fmt"
	"os"
	"slices"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/sys/memfd"
)

func (d *device) Limits(team backend.Team, spec backend.ViewSpec) (backend.Limits, error) {
	if !team.OneHost() {
		apart := slices.IndexFunc(team.Hosts, func(host int) bool { return host != 0 })
		return backend.Limits{}, fmt.Errorf("%w: ranks 0 and %d are on different hosts, and cpu ranks share memory only on one",
			backend.ErrUnavailable, apart)
	}
	return backend.Limits{Granularity: granularity, Shift: spec.Shift, OwnAccess: true}, nil
}

// NewBeacon returns none, since cpu memory never leaves its host.
func (d *device) NewBeacon(func() error) (backend.Beacon, error) { return nil, nil }

type sharedView struct {
	*view
	rank int
}

func (d *device) NewSharedView(team backend.Team, spec backend.ViewSpec, agreed backend.Limits) (backend.SharedView, error) {
	spec.Shift = agreed.Shift
	v, err := d.newView(len(team.IDs), spec)
	if err != nil {
		return nil, err
	}
	if size := spec.Mode.GroupSize; size != 0 {
		v.public = v.public.Next(team.Rank / size)
	}
	return &sharedView{view: v, rank: team.Rank}, nil
}

func (v *sharedView) Connect(context.Context) []backend.Stage { return nil }

func (v *sharedView) NewMemory(bytes int64) (backend.Memory, error) { return v.device.NewMemory(bytes) }

func (v *sharedView) Share(offset, bytes int64, multicast bool, own backend.Bindable, undo *backend.Undo) []backend.Stage {
	offer := func([]backend.Handles) (backend.Handles, error) {
		if err := v.open(offset, bytes, multicast, undo); err != nil {
			return backend.Handles{}, err
		}
		if err := v.bind(v.rank, offset, own, undo); err != nil {
			return backend.Handles{}, err
		}
		files, err := memfd.Offer(own.(*memory).descriptor)
		return backend.Handles{Files: files}, err
	}
	accept := func(from []backend.Handles) (backend.Handles, error) {
		for rank, handles := range from {
			if rank == v.rank {
				continue
			}
			if err := v.adopt(rank, offset, bytes, handles.Files, undo); err != nil {
				return backend.Handles{}, fmt.Errorf("mapping the memory of rank %d: %w", rank, err)
			}
		}
		return backend.Handles{}, nil
	}
	return []backend.Stage{offer, accept}
}

// adopt binds a peer's memory.
func (v *sharedView) adopt(rank int, offset, bytes int64, files []*os.File, undo *backend.Undo) error {
	descriptor, err := memfd.Accept(files, bytes)
	if err != nil {
		return err
	}
	// It counts against the machine's memory as this rank's own does.
	mapped, err := (&memory{device: v.device, descriptor: descriptor, bytes: bytes}).Map()
	if err != nil {
		return err
	}
	undo.Add(mapped.Unmap)
	return v.bind(rank, offset, borrowed(bytesAt(mapped.Ptr(), bytes)), undo)
}
