package gpu

import (
	"context"
	"fmt"
	"math/bits"
	"time"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/sys/cuda"
)

const (
	// An offset has 42 bits of the address that a fabric instruction forms.
	maxEndpointShift = 42
	// An endpoint with counted writes holds at most 256 GiB.
	maxCountedShift = 38
)

// fabricView is a logical endpoint per rank and, with the next ids, the multicast ones.
type fabricView struct {
	*view
	timeout time.Duration // for the endpoints to become ready
}

// endpointPlan is one endpoint to create or import.
type endpointPlan struct {
	context *cuda.Context
	id      cuda.Endpoint
	kind    cuda.EndpointKind
	name    string
	// Between processes, the owner creates it, and its handle has this index among the owner's.
	owner, index int
	group        multicastGroup // empty for a unicast endpoint
}

func newFabricView(ctx context.Context, common *view, timeout time.Duration) (backend.View, error) {
	v := &fabricView{common, timeout}
	if err := v.fitLimits(); err != nil {
		return nil, err
	}
	if err := v.reserve(); err != nil {
		return nil, err
	}
	err := v.each(func(plan endpointPlan) error {
		if err := v.create(plan); err != nil {
			return err
		}
		return v.join(plan)
	})
	if err != nil {
		return nil, err
	}
	return v, v.awaitReady(ctx)
}

// Connect waits for no endpoint before every rank has joined the multicast one, which is not ready till then.
func (v *fabricView) Connect(ctx context.Context) []backend.Stage {
	offer := func([]backend.Handles) (out backend.Handles, err error) {
		err = v.each(func(plan endpointPlan) error {
			if plan.owner != v.rank {
				return nil
			}
			if err := v.create(plan); err != nil {
				return err
			}
			handle, err := plan.context.ExportEndpoint(plan.id)
			out.Fabric = append(out.Fabric, backend.FabricHandle(handle))
			return err
		})
		return out, err
	}
	accept := func(from []backend.Handles) (backend.Handles, error) {
		return backend.Handles{}, v.each(func(plan endpointPlan) error {
			if plan.owner != v.rank {
				if err := v.adopt(plan, from[plan.owner].Fabric); err != nil {
					return err
				}
			}
			return v.join(plan)
		})
	}
	await := func([]backend.Handles) (backend.Handles, error) { return backend.Handles{}, v.awaitReady(ctx) }
	return []backend.Stage{offer, accept, await}
}

// each takes a step for every endpoint, in the order of their ids, until one fails.
func (v *fabricView) each(step func(endpointPlan) error) error {
	e := v.endpoints
	kind := cuda.EndpointKind{Counted: e.Mode.Counted, Shared: v.export != cuda.NoExport}
	var plans []endpointPlan
	for rank, name := range v.names {
		id := cuda.Endpoint(e.Base) + cuda.Endpoint(rank)
		plans = append(plans, endpointPlan{context: v.context(rank), id: id, kind: kind, name: "the endpoint on " + name, owner: rank})
	}
	kind.Members = v.members
	for _, g := range v.groups() {
		plans = append(plans, endpointPlan{g.contexts[0], cuda.Endpoint(g.endpoints.Multicast), kind, "the multicast endpoint", g.endpoints.GroupStart, 1, g})
	}
	for _, plan := range plans {
		switch err := step(plan); {
		case err != nil && plan.kind.Members > 0:
			return fmt.Errorf("%s: %w", plan.name, classifyMulticast(err))
		case err != nil:
			return fmt.Errorf("%s: %w", plan.name, classify(err))
		}
	}
	return nil
}

// fitLimits finds the size and the granularity that suit every endpoint.
func (v *fabricView) fitLimits() error {
	restricted, err := v.lacking(cuda.OwnEndpointAccess)
	if err != nil {
		return err
	}
	e := &v.endpoints
	e.OwnAccess, e.Shift = restricted == nil, min(e.Shift, maxEndpointShift)
	if e.Mode.Counted {
		e.Shift = min(e.Shift, maxCountedShift)
	}
	err = v.each(func(plan endpointPlan) error {
		return patiently(v.interrupted, func() error {
			alignment, largest, err := plan.context.EndpointLimits(plan.kind)
			if err != nil {
				return err
			}
			e.Shift = min(e.Shift, uint32(bits.Len64(uint64(largest)>>1)))
			return v.alignTo(alignment)
		})
	})
	if err == nil && 1<<e.Shift < v.granularity {
		err = fmt.Errorf("an endpoint can hold %d bytes, less than one binding of %d", int64(1)<<e.Shift, v.granularity)
	}
	return err
}

func (v *fabricView) reserve() error {
	e, count := &v.endpoints, len(v.ranks)+len(v.groups())
	first, err := v.contexts[0].ReserveEndpoints(count)
	if err != nil {
		return classify(err)
	}
	v.Add(func() error { return v.contexts[0].ReleaseEndpoints(first, count) })
	if e.Base = uint64(first); e.Mode.Multicast {
		e.Multicast = e.Base + uint64(len(v.ranks))
	}
	return nil
}

func (v *fabricView) create(plan endpointPlan) error {
	return v.own(plan, func() error { return plan.context.CreateEndpoint(plan.id, plan.kind, 1<<v.endpoints.Shift) })
}

func (v *fabricView) adopt(plan endpointPlan, handles []backend.FabricHandle) error {
	if plan.index >= len(handles) {
		return errNoHandle
	}
	return v.own(plan, func() error { return plan.context.ImportEndpoint(plan.id, cuda.FabricHandle(handles[plan.index])) })
}

// own makes a call that gives an id its endpoint, which the view then has to destroy.
func (v *fabricView) own(plan endpointPlan, call func() error) error {
	err := patiently(v.interrupted, call)
	if err == nil {
		v.Add(func() error { return plan.context.DestroyEndpoint(plan.id) })
	}
	return err
}

// join adds this process's GPUs to a multicast endpoint.
func (v *fabricView) join(plan endpointPlan) error {
	return plan.group.join(v.interrupted, func(context *cuda.Context) error { return context.JoinEndpoint(plan.id) })
}

func (v *fabricView) awaitReady(ctx context.Context) error {
	deadline := time.Now().Add(v.timeout)
	return v.each(func(plan endpointPlan) error {
		return backend.Poll(ctx, func() (ready bool, err error) {
			err = patiently(v.interrupted, func() (err error) {
				ready, err = plan.context.EndpointReady(plan.id)
				return err
			})
			if err == nil && !ready && time.Now().After(deadline) {
				err = fmt.Errorf("it was not ready after %v", v.timeout)
			}
			return ready, err
		})
	})
}

func (v *fabricView) NewRange(offset, bytes int64, multicast bool) (*backend.Range, error) {
	return &backend.Range{BindPart: v.rangeBinder(offset, bytes, multicast)}, nil
}

// Share hands nothing over: the peers reach whatever is bound to the endpoints that they have imported.
func (v *fabricView) Share(offset, bytes int64, multicast bool, own backend.Bindable, undo *backend.Undo) []backend.Stage {
	return []backend.Stage{func([]backend.Handles) (backend.Handles, error) {
		if err := v.checkExportable(own.(*memory)); err != nil {
			return backend.Handles{}, err
		}
		return backend.Handles{}, v.rangeBinder(offset, bytes, multicast)(v.rank, own, undo)
	}}
}

func (v *fabricView) rangeBinder(offset, bytes int64, multicast bool) func(int, backend.Bindable, *backend.Undo) error {
	e := v.endpoints
	return v.binder(func(rank int, handle cuda.Memory, undo *backend.Undo) error {
		context, ids := v.context(rank), []cuda.Endpoint{cuda.Endpoint(e.Base) + cuda.Endpoint(rank)}
		if multicast {
			ids = append(ids, cuda.Endpoint(e.Next(v.groupIndex(rank)).Multicast))
		}
		for _, id := range ids {
			switch err := patiently(v.interrupted, func() error { return context.BindEndpoint(id, offset, handle, bytes) }); {
			case err != nil && id != ids[0]:
				return classifyMulticast(err)
			case err != nil:
				return err
			}
			undo.Add(func() error { return context.UnbindEndpoint(id, offset, bytes) })
		}
		return nil
	})
}
