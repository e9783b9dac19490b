package gpu

import (
	"context"
	"fmt"
	"math/bits"
	"time"

	"github.com/weft-gpu/weft/internal/cuda"
	"github.com/weft-gpu/weft/internal/device/backend"
)

const (
	// An offset has 42 bits of the address that a fabric instruction forms.
	maxEndpointShift = 42
	// An endpoint with counted writes holds at most 256 GiB.
	maxCountedShift = 38
)

// fabricView is a logical endpoint per rank and, with the next id, the multicast one.
type fabricView struct{ *view }

// endpointPlan is one endpoint to create.
type endpointPlan struct {
	context *cuda.Context
	kind    cuda.EndpointKind
	name    string
}

func newFabricView(ctx context.Context, common *view, timeout time.Duration) (backend.View, error) {
	v := &fabricView{common}
	e, plans := &v.endpoints, v.plan()
	restricted, err := v.lacking(cuda.OwnEndpointAccess)
	if err != nil {
		return nil, err
	}
	e.OwnAccess = restricted == nil
	if err := v.fitLimits(plans); err != nil {
		return nil, err
	}
	first, err := v.contexts[0].ReserveEndpoints(len(plans))
	if err != nil {
		return nil, classify(err)
	}
	v.Add(func() error { return v.contexts[0].ReleaseEndpoints(first, len(plans)) })
	e.Base = uint64(first)
	if e.Mode.Multicast {
		e.Multicast = e.Base + uint64(len(v.ranks))
	}
	for i, plan := range plans {
		if err := v.create(first+cuda.Endpoint(i), plan); err != nil {
			return nil, fmt.Errorf("%s: %w", plan.name, classify(err))
		}
	}
	deadline := time.Now().Add(timeout)
	for i, plan := range plans {
		err := backend.Poll(ctx, func() (ready bool, err error) {
			err = patiently(func() (err error) {
				ready, err = plan.context.EndpointReady(first + cuda.Endpoint(i))
				return err
			})
			if err == nil && !ready && time.Now().After(deadline) {
				err = fmt.Errorf("it was not ready after %v", timeout)
			}
			return ready, err
		})
		if err != nil {
			return nil, fmt.Errorf("%s: %w", plan.name, err)
		}
	}
	return v, nil
}

// plan lists the endpoints in the order of their ids.
func (v *fabricView) plan() (plans []endpointPlan) {
	mode := v.endpoints.Mode
	for rank, gpu := range v.ranks {
		name := fmt.Sprintf("the endpoint on %v", v.gpus[gpu].hardware)
		plans = append(plans, endpointPlan{v.context(rank), cuda.EndpointKind{Counted: mode.Counted}, name})
	}
	if mode.Multicast {
		kind := cuda.EndpointKind{Members: len(v.gpus), Counted: mode.Counted}
		plans = append(plans, endpointPlan{v.contexts[0], kind, "the multicast endpoint"})
	}
	return plans
}

// fitLimits finds the size and the granularity that suit every endpoint.
func (v *fabricView) fitLimits(plans []endpointPlan) error {
	e := &v.endpoints
	e.Shift = min(e.Shift, maxEndpointShift)
	if e.Mode.Counted {
		e.Shift = min(e.Shift, maxCountedShift)
	}
	for _, plan := range plans {
		var alignment, largest int64
		err := patiently(func() (err error) {
			alignment, largest, err = plan.context.EndpointLimits(plan.kind)
			return err
		})
		if err == nil {
			err = v.alignTo(alignment)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", plan.name, err)
		}
		e.Shift = min(e.Shift, uint32(bits.Len64(uint64(largest)>>1)))
	}
	if 1<<e.Shift < v.granularity {
		return fmt.Errorf("an endpoint can hold %d bytes, less than one binding of %d", int64(1)<<e.Shift, v.granularity)
	}
	return nil
}

func (v *fabricView) create(id cuda.Endpoint, plan endpointPlan) error {
	if err := patiently(func() error { return plan.context.CreateEndpoint(id, plan.kind, 1<<v.endpoints.Shift) }); err != nil {
		return err
	}
	v.Add(func() error { return plan.context.DestroyEndpoint(id) })
	for i, context := range v.contexts[:plan.kind.Members] {
		if err := patiently(func() error { return context.JoinEndpoint(id) }); err != nil {
			return fmt.Errorf("on %v: %w", v.gpus[i].hardware, err)
		}
	}
	return nil
}

func (v *fabricView) NewRange(offset, bytes int64) (*backend.Range, error) {
	e := v.endpoints
	return &backend.Range{BindPart: v.binder(func(rank int, handle cuda.Memory, undo *backend.Undo) error {
		context, ids := v.context(rank), []cuda.Endpoint{cuda.Endpoint(e.Base) + cuda.Endpoint(rank)}
		if e.Mode.Multicast {
			ids = append(ids, cuda.Endpoint(e.Multicast))
		}
		for _, id := range ids {
			if err := patiently(func() error { return context.BindEndpoint(id, offset, handle, bytes) }); err != nil {
				return err
			}
			undo.Add(func() error { return context.UnbindEndpoint(id, offset, bytes) })
		}
		return nil
	})}, nil
}
