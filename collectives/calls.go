package collectives

import (
	"fmt"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/device"
)

// AllReduce reduces every rank's src, element by element, into every rank's dst. They have the same
// dtype and length, and are the same buffer or do not overlap.
//
// Like all collectives it only enqueues, and blocks only if the stream's queue is full. Once the call
// has finished on s, src may be overwritten. Each rank needs a stream of its own.
func (c *Comm) AllReduce(s *cftdev.Stream, dst, src cftdev.Buffer, op Op, options ...CallOption) error {
	return c.call(plan.AllReduce, s, dst, src, op, options)
}

// AllGather writes rank r's src to the r-th part of every rank's dst, bit for bit. dst has src's dtype
// and is Size() times as long. src is this rank's part of dst or does not overlap it.
// It only enqueues, as [Comm.AllReduce] does.
func (c *Comm) AllGather(s *cftdev.Stream, dst, src cftdev.Buffer, options ...CallOption) error {
	return c.call(plan.AllGather, s, dst, src, Op{}, options)
}

// ReduceScatter reduces the r-th part of every rank's src into rank r's dst. src has dst's dtype and
// is Size() times as long. dst is this rank's part of src or does not overlap it.
// It only enqueues, as [Comm.AllReduce] does.
func (c *Comm) ReduceScatter(s *cftdev.Stream, dst, src cftdev.Buffer, op Op, options ...CallOption) error {
	return c.call(plan.ReduceScatter, s, dst, src, op, options)
}

func (c *Comm) call(collective plan.Collective, s *cftdev.Stream, dst, src cftdev.Buffer, op Op, options []CallOption) error {
	if err := c.enqueue(collective, (*device.Stream)(s), device.Buffer(dst), device.Buffer(src), op, options); err != nil {
		return fmt.Errorf("%v: %w", collective, err)
	}
	return nil
}

func (c *Comm) enqueue(collective plan.Collective, s *device.Stream, dst, src device.Buffer, op Op, options []CallOption) error {
	if !c.valid() {
		return errNoComm
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.Err(); err != nil {
		return err
	}
	if err := s.Check(c.device); err != nil {
		return err
	}
	call := engine.Call{Descriptor: engine.Descriptor{Collective: collective, Choice: c.defaults}}
	for _, option := range options {
		if err := option.apply(&call.Choice); err != nil {
			return err
		}
	}
	call.Channels = min(call.Channels, c.defaults.Channels)
	if err := c.describeBuffers(&call, dst, src); err != nil {
		return err
	}
	if collective != plan.AllGather {
		var err error
		if call.Op, call.Scale, err = op.resolve(call.DType); err != nil {
			return err
		}
	}
	c.stream.Store(s)
	return c.engine.Enqueue(s, call, dst, src)
}

// operand is a buffer with the name that errors give it.
type operand struct {
	device.Buffer
	name string
}

func (c *Comm) describeBuffers(call *engine.Call, dst, src device.Buffer) error {
	// whole is parts times as long as part, and in place this rank's part lies at index in it.
	whole, part, parts, index := operand{dst, "dst"}, operand{src, "src"}, c.Size(), c.rank
	for _, o := range [...]operand{whole, part} {
		if err := o.Check(c.device); err != nil {
			return fmt.Errorf("%s: %w", o.name, err)
		}
	}
	switch call.Collective {
	case plan.AllReduce:
		parts, index = 1, 0
	case plan.ReduceScatter:
		whole, part = part, whole
	case plan.AllGather:
	}
	if dst.DType() != src.DType() {
		return fmt.Errorf("dst is %v and src is %v: want the same dtype", dst.DType(), src.DType())
	}
	if whole.Len()%parts != 0 || whole.Len()/parts != part.Len() {
		return lengthError(whole, part, parts)
	}
	inPlace := part.Ptr() == whole.Ptr()+device.Ptr(int64(index)*part.Bytes())
	if !inPlace && overlaps(dst, src) {
		return fmt.Errorf("dst and src overlap: in place, %s must start at element %d of %s", part.name, index*part.Len(), whole.name)
	}

	call.DType, call.Count = src.DType(), int64(part.Len())
	call.Input, call.Output = src.Ptr(), dst.Ptr()
	call.Src, call.Dst = c.window(src), c.window(dst)
	// In place, each rank's part has an offset of its own, so ranks compare only the whole buffer's.
	if shared := c.window(whole.Buffer); inPlace && parts > 1 && shared.Allocation != 0 {
		call.Src, call.Dst, call.InPlace = shared, shared, true
	}
	return nil
}

func lengthError(whole, part operand, parts int) error {
	if parts == 1 {
		return fmt.Errorf("%s has %d elements and %s has %d: want the same length", whole.name, whole.Len(), part.name, part.Len())
	}
	return fmt.Errorf("%s has %d elements: want %d ranks times the %d of %s", whole.name, whole.Len(), parts, part.Len(), part.name)
}

func overlaps(a, b device.Buffer) bool {
	return a.Ptr() < b.Ptr()+device.Ptr(b.Bytes()) && b.Ptr() < a.Ptr()+device.Ptr(a.Bytes())
}

func (c *Comm) window(b device.Buffer) engine.Window {
	allocation, offset, _ := c.group.team.Heap.Locate(b, c.rank)
	return engine.Window{Allocation: allocation, Offset: offset}
}
