package device

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
	"slices"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/device/spans"
	"github.com/weft-gpu/weft/internal/job/agree"
	"github.com/weft-gpu/weft/internal/job/peers"
)

// The bounds on what a peer may say of itself.
const (
	maxIDBytes     = 64
	maxMemoryBytes = 1 << 48
	maxGranularity = 1 << 32
)

// MPS reports whether this process uses the GPU as a client of the Multi-Process Service.
func (d *Device) MPS() bool { return d.valid() && d.traits.MPS }

// within calls do while the device is sure to stay open.
func (d *Device) within(do func() error) error {
	if err := d.enter(); err != nil {
		return err
	}
	defer d.leave()
	return do()
}

// introduction is what a rank first tells the others.
type introduction struct {
	ID          string
	GPU         bool
	MemoryBytes int64
	Name        uint64 // rank 0's tells the heap from the group's others
}

// terms is what the ranks of a shared heap have agreed on.
type terms struct {
	team   backend.Team
	spec   backend.ViewSpec
	limits backend.Limits
	name   uint64
}

// CheckSharedMode is CheckMode for one rank per process. It is collective, as NewSharedHeap is.
func CheckSharedMode(ctx context.Context, d *Device, mode Mode, group peers.Group) error {
	_, err := negotiate(ctx, d, mode, group, fmt.Sprintf("a check of %v", mode))
	return err
}

func negotiate(ctx context.Context, d *Device, mode Mode, group peers.Group, topic string) (t terms, err error) {
	if err := agree.Check(ctx, group); err != nil {
		return t, err
	}
	t.spec.Mode, t.spec.Interrupted = mode, ctx.Err
	if err = d.Check(); err == nil {
		t.spec.Timeout, err = SetupTimeout()
	}
	info := d.Info()
	everyone, err := agree.Gather(ctx, group, topic, introduction{info.ID, info.GPU, info.MemoryBytes, rand.Uint64()}, err)
	if err != nil {
		return t, err
	}
	t.team.Rank, t.name = group.Rank(), everyone[0].Name
	infos := make([]Info, len(everyone))
	for rank, r := range everyone {
		switch {
		case len(r.ID) > maxIDBytes || r.MemoryBytes <= 0 || r.MemoryBytes > maxMemoryBytes:
			return t, fmt.Errorf("rank %d describes its device as %.80q with %d bytes", group.Label(rank), r.ID, r.MemoryBytes)
		case r.GPU != everyone[0].GPU:
			return t, fmt.Errorf("the ranks mix cpu with GPUs: rank %d is on %s and rank %d on %s", group.Label(0), everyone[0].ID, group.Label(rank), r.ID)
		}
		infos[rank] = Info{ID: r.ID, MemoryBytes: r.MemoryBytes}
		t.team.IDs, t.team.Hosts = append(t.team.IDs, r.ID), append(t.team.Hosts, group.Host(rank))
	}
	t.spec.Shift = endpointShift(infos)
	err = d.within(func() (err error) {
		if err = d.CheckTransport(mode.Transport); err == nil {
			t.limits, err = d.backend.Limits(t.team, t.spec)
		}
		return err
	})
	limits, err := agree.Gather(ctx, group, topic+": limits", t.limits, err)
	if err != nil {
		return t, err
	}
	t.limits, err = commonLimits(limits, t.spec.Shift, group.Label)
	return t, err
}

// commonLimits returns the limits that suit every rank.
func commonLimits(limits []backend.Limits, shift uint32, label func(rank int) int) (backend.Limits, error) {
	common := backend.Limits{Shift: shift, OwnAccess: true}
	var kinds []string
	for rank, l := range limits {
		if unit := l.Granularity; unit < alignment || unit > maxGranularity || unit&(unit-1) != 0 {
			return common, fmt.Errorf("rank %d binds memory in units of %d bytes: want a power of two from %d to %d",
				label(rank), unit, alignment, maxGranularity)
		}
		common.Granularity, common.Shift = max(common.Granularity, l.Granularity), min(common.Shift, l.Shift)
		common.OwnAccess, common.PCIe = common.OwnAccess && l.OwnAccess, common.PCIe || l.PCIe
		for kind := range l.Cliques {
			kinds = append(kinds, kind)
		}
	}
	if size := int64(1) << common.Shift; size < common.Granularity {
		return common, fmt.Errorf("an endpoint can hold %d bytes, less than one binding of %d", size, common.Granularity)
	}
	slices.Sort(kinds)
	for _, kind := range slices.Compact(kinds) {
		first := -1
		for rank, l := range limits {
			switch id, known := l.Cliques[kind]; {
			case !known:
			case first < 0:
				first = rank
			case id != limits[first].Cliques[kind]:
				return common, fmt.Errorf("%w: the GPU of rank %d is in %.40s clique %d and that of rank %d in clique %d",
					ErrUnavailable, label(first), kind, limits[first].Cliques[kind], label(rank), id)
			}
		}
	}
	return common, nil
}

// NewSharedHeap returns this rank's part of a heap of exactly that mode, with one rank per process. It runs
// no kernel, so it does not show that data arrives.
//
// Like AllocShared and RegisterShared, it is collective: it blocks until every rank has called, a rank has
// gone, or ctx ends. If a rank fails, all return an error that names it, and may try again.
func NewSharedHeap(ctx context.Context, d *Device, mode Mode, group peers.Group) (_ *Heap, err error) {
	topic := fmt.Sprintf("a heap of %v", mode)
	agreed, err := negotiate(ctx, d, mode, group, topic)
	if err != nil {
		return nil, err
	}
	if mode.Host {
		d.report(unpinIfIdle())
	}
	interrupted, release := followContext(ctx)
	defer release()
	agreed.spec.Interrupted = interrupted
	var view backend.SharedView
	opened := d.within(func() (err error) {
		view, err = d.backend.NewSharedView(agreed.team, agreed.spec, agreed.limits)
		return err
	})
	if err = agree.On(ctx, group, topic+": endpoints", opened); err == nil {
		err = runStages(ctx, group, topic+": endpoints", slices.Values(view.Connect(ctx)))
	}
	if err != nil {
		if opened == nil {
			d.report(view.Close())
		}
		return nil, err
	}
	p := newPool([]*Device{d})
	h := &Heap{pool: p, endpoints: view.Endpoints()}
	p.view, p.timeout, p.granularity, p.offsets = view, agreed.spec.Timeout, agreed.limits.Granularity, spans.New(1<<h.endpoints.Shift)
	p.multicast.Store(mode.Multicast)
	p.team = newTeam(p, view, group, agreed.name)
	if d.info.GPU && !mode.Host {
		if err := p.team.rehearse(ctx, topic+": rehearsal"); err != nil {
			d.report(p.close())
			return nil, err
		}
	}
	p.team.listen()
	return h, nil
}

// runStages runs each stage on every rank before the next on any.
func runStages(ctx context.Context, group peers.Group, topic string, stages iter.Seq[backend.Stage]) error {
	var from []backend.Handles
	closeReceived := func() {
		for _, handles := range from {
			agree.Close(handles.Files)
		}
		from = nil
	}
	defer closeReceived()
	number := 0
	for stage := range stages {
		number++
		own, err := stage(from)
		closeReceived()
		names, files, err := agree.Pass(ctx, group, fmt.Sprintf("%s, stage %d", topic, number), own.Fabric, own.Files, err)
		if err != nil {
			return err
		}
		for rank := range names {
			from = append(from, backend.Handles{Fabric: names[rank], Files: files[rank]})
		}
	}
	return nil
}

var (
	errShared    = errors.New("the heap's ranks are in separate processes")
	errNotShared = errors.New("the heap's ranks are all in this process")
)

// AllocShared returns this rank's part of an allocation, as Alloc describes it. It is collective.
func (h *Heap) AllocShared(ctx context.Context, t DType, n int) (Buffer, error) {
	team := h.pool.team
	if team == nil {
		return Buffer{}, errNotShared
	}
	d := team.device
	bytes, err := byteSize(t, n)
	if err == nil {
		err = d.checkFits(t, n, bytes)
	}
	a, err := team.allocate(ctx, fmt.Sprintf("Alloc of %d x %v", n, t), request{bytes: bytes}, err)
	if err != nil {
		return Buffer{}, err
	}
	return Buffer{device: d, allocation: a, ptr: a.ptr, length: n, dtype: t}, nil
}

// RegisterShared makes foreign this rank's part of a window, as WindowRange.Attach does. It is collective.
// It needs a GPU, and memory that was created with the type of handle that the heap shares by.
func (h *Heap) RegisterShared(ctx context.Context, foreign Buffer) (Buffer, error) {
	team := h.pool.team
	if team == nil {
		return Buffer{}, errNotShared
	}
	bytes := foreign.Bytes()
	refusal := cmp.Or(foreign.Check(team.device), checkForeign(foreign), h.checkWindowSize(bytes))
	if !team.device.info.GPU {
		refusal = errors.New("on cpu, other processes cannot reach the caller's own memory: take symmetric memory from Alloc")
	}
	a, err := team.allocate(ctx, fmt.Sprintf("Register of %d bytes", bytes), request{bytes: bytes, foreign: foreign.ptr}, refusal)
	if err != nil {
		return Buffer{}, err
	}
	foreign.allocation = a
	return foreign, nil
}
