package collectives

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/device"
)

// WithGroupSize divides the ranks into groups of n consecutive ones, for [Hierarchical]. n must divide the
// number of ranks. Without it, equal runs of ranks that share a GPU are the groups, if there are several GPUs.
func WithGroupSize(n int) Option {
	return optionFunc(func(s *settings) error {
		if n < 1 {
			return fmt.Errorf("WithGroupSize(%d): want 1 or more", n)
		}
		s.Machine.GroupSize = n
		return nil
	})
}

// WithLevels sets the algorithms that [Hierarchical] uses inside a group and across groups. [AutoAlgorithm]
// is [TwoShot] inside and [Ring] across. Only the inner one may be [Multimem], which takes gets and puts
// unless [WithMachine] gives each group a multicast.
func WithLevels(inner, outer Algorithm) Option {
	return optionFunc(func(s *settings) error {
		s.Inner, s.Outer = inner, outer
		return plan.CheckLevels(s.Inner, s.Outer)
	})
}

// WithMachine tells the planner how the ranks are grouped and linked. A GroupSize of 0 changes no groups.
// GroupMulticast gives each group a multicast in place of the one for all ranks. [Hierarchical] then uses it inside
// the groups, [Multimem] is refused, and a multicast in a kernel of yours reaches the sender's group.
func WithMachine(m plan.Machine) Option {
	m = m.Clone()
	return optionFunc(func(s *settings) error {
		s.Machine.GroupSize, s.Machine.GroupMulticast, s.Machine.Links = cmp.Or(m.GroupSize, s.Machine.GroupSize), m.GroupMulticast, m.Links
		return nil
	})
}

// maxScenarioCount keeps a scenario's byte counts within 64 bits.
const maxScenarioCount = 1 << 44

// Scenario is a call that a communicator might make.
type Scenario struct {
	Collective plan.Collective
	// Ranks is from 1 to [plan.MaxRanks].
	Ranks, Root int
	DType       cftdev.DType
	// Op is ignored by collectives that have none.
	Op Op
	// Count is the number of elements in the shorter buffer, or for AllToAll those for one peer: up to 2^44.
	Count int
	// Symmetric says that both buffers are symmetric and aligned.
	Symmetric, InPlace bool
	// Hidden, if not 0, makes an AllReduce a [Comm.AllReduceRMSNorm] with rows of so many elements. Count is then
	// whole rows, Op is [Sum], and DType is float32, float16 or bfloat16.
	Hidden int
}

// Route is how a call would be carried out.
type Route struct {
	Plan     *plan.Plan
	Protocol Protocol
}

// Preview returns the route that a call would take, or the error that it would get, on hardware with all of
// CFT's operations, whatever transport the options name. It takes a communicator's options, with 64 CTAs unless
// they say otherwise. It needs no device, and never blocks. Automatic choices follow the size rule, or with
// [WithProfile] the cost model.
func Preview(s Scenario, options ...Option) (route Route, err error) {
	f, err := s.forecast(options)
	if err == nil {
		route.Plan, err = f.machine.Preview(&f.call)
	}
	if err != nil {
		return Route{}, fmt.Errorf("%v: %w", s.Collective, err)
	}
	route.Protocol = Protocol(f.call.Protocol)
	return route, nil
}

func (s Scenario) describe(choice engine.Choice) (d engine.Descriptor, err error) {
	choice.Channels = cmp.Or(choice.Channels, maxDefaultCTAs)
	if !s.Collective.MovesData() {
		return barrier(choice), nil
	}
	d = engine.Descriptor{Collective: s.Collective, DType: device.DType(s.DType), Count: int64(s.Count), Choice: choice}
	switch {
	case s.Ranks < 1 || s.Ranks > plan.MaxRanks:
		return d, fmt.Errorf("%d ranks: want 1 to %d", s.Ranks, plan.MaxRanks)
	case d.DType.Size() == 0:
		return d, fmt.Errorf("dtype %v is not valid", s.DType)
	case s.Count < 0 || s.Count > maxScenarioCount:
		return d, fmt.Errorf("count is %d: want 0 to %d", s.Count, maxScenarioCount)
	}
	if s.Collective.Rooted() {
		d.Root = s.Root
	}
	if s.Symmetric {
		d.Src.Allocation, d.Dst.Allocation = 2, 3
		if s.InPlace {
			d.Dst = d.Src
		}
	}
	if s.Collective.Reduces() {
		d.Op, _, err = s.Op.resolve(d.DType)
	}
	if s.Hidden != 0 && err == nil {
		err = s.describeNorm(&d)
	}
	return d, err
}

func (s Scenario) describeNorm(d *engine.Descriptor) error {
	switch t := d.DType; {
	case d.Collective != plan.AllReduce || d.Op != engine.Sum || t != device.Float32 && t != device.Float16 && t != device.BFloat16:
		return errors.New("hidden is set: want an AllReduce that sums float32, float16 or bfloat16")
	case s.Hidden < 1 || s.Hidden > engine.MaxHidden || s.Count%s.Hidden != 0:
		return fmt.Errorf("hidden is %d: want 1 to %d, and a count of whole rows", s.Hidden, engine.MaxHidden)
	}
	d.Fusion, d.Hidden, d.Converted, d.OffWords = engine.Norm, s.Hidden, d.DType, s.Hidden*d.DType.Size()%4 != 0
	if s.Symmetric { // Dst is the residual, which is never the input.
		d.Dst.Allocation = d.Src.Allocation + 1
	}
	return nil
}
