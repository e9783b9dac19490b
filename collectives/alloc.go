package collectives

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/job/agree"
)

// Alloc returns n elements of symmetric memory, with unspecified contents. Every rank must make the
// same Alloc, Register and Reserve calls in the same order; one that differs gets [ErrMismatch] and may
// try again. With [TransportInfo.HostMemory] it is plain device memory instead.
//
// The memory comes from a pool and lasts until Free or the device's Close, even if the communicator
// closes first. To any other communicator it is plain memory. Alloc may block while the pool grows,
// but waits neither for kernels nor for ranks in this process.
//
// In a communicator from [Join] it waits for every rank, and they all get the same error. If one does not
// come within the timeout, or ctx ends during the wait, the communicator fails. A call that is refused at once,
// for a ctx that has ended say, does not count as coming.
func (c *Comm) Alloc(ctx context.Context, t cftdev.DType, n int) (cftdev.Buffer, error) {
	buffer, err := c.alloc(ctx, "Alloc", fmt.Sprintf("%d x %v", n, t), device.DType(t), n, false)
	return c.own(buffer, failed("Alloc", err))
}

// own records a new symmetric buffer as the rank's, so that Close can withdraw it from a stalled peer.
func (c *Comm) own(buffer device.Buffer, err error) (cftdev.Buffer, error) {
	if err != nil {
		return cftdev.Buffer{}, err
	}
	if buffer.Symmetric() {
		c.engine.Order().Own(buffer)
	}
	return cftdev.Buffer(buffer), nil
}

func (c *Comm) alloc(ctx context.Context, call, request string, t device.DType, n int, reserved bool) (buffer device.Buffer, err error) {
	if err := c.ready(ctx); err != nil {
		return buffer, err
	}
	if c.shared.health.Monitor != nil {
		return c.allocJoined(ctx, call+"("+request+")", t, n, reserved)
	}
	allocate := c.shared.team.Heap.Alloc
	if c.staysOnDevice(reserved) {
		allocate = c.shared.team.Heap.AllocPlain
	}
	create := func() (shares []share, err error) {
		buffers, err := allocate(t, n)
		for _, b := range buffers {
			shares = append(shares, share{buffer: b})
			if reserved {
				err = errors.Join(err, b.Device().Zero(b))
			}
		}
		if err != nil {
			for _, b := range buffers {
				err = errors.Join(err, engine.FreeIfOpen(b))
			}
		}
		return shares, err
	}
	err = c.shared.pendingAllocs.claim(c.rank, request, create, func(s share) error {
		buffer = s.buffer
		return nil
	})
	return buffer, c.publicIfFailure(err)
}

func (c *Comm) allocJoined(ctx context.Context, request string, t device.DType, n int, reserved bool) (buffer device.Buffer, err error) {
	err = c.health.CollectiveStep(c.warnOfWaits(ctx), request, func(ctx context.Context) (err error) {
		if c.staysOnDevice(reserved) {
			return c.allocPlain(ctx, &buffer, t, n)
		}
		buffer, err = c.shared.team.Heap.AllocShared(ctx, t, n)
		if err = c.inEveryDomain(ctx, &buffer, err); err != nil || !reserved {
			return err
		}
		// No peer may write to it before it is zero.
		if err = agree.On(ctx, c.shared.health.Monitor, "zeroing", c.device.Zero(buffer)); err != nil {
			err = errors.Join(err, engine.FreeIfOpen(buffer))
		}
		return err
	})
	return buffer, err
}

// staysOnDevice reports whether an allocation is plain memory. Host memory would slow the caller's own kernels.
func (c *Comm) staysOnDevice(reserved bool) bool {
	return !reserved && c.shared.team.Heap.Endpoints().Mode.Host
}

// allocPlain makes the exchanges of an Alloc, since other domains may have symmetric memory.
func (c *Comm) allocPlain(ctx context.Context, buffer *device.Buffer, t device.DType, n int) (err error) {
	*buffer, err = c.device.Alloc(t, n)
	agreed := agree.On(ctx, c.shared.health.Monitor.Domain, "plain memory", err)
	if agreed != nil && err == nil {
		agreed, *buffer = errors.Join(agreed, engine.FreeIfOpen(*buffer)), device.Buffer{}
	}
	return c.inEveryDomain(ctx, buffer, agreed)
}

// Register makes the caller's own memory symmetric, and returns it as such. foreign comes from
// [cftdev.Device.WrapBuffer], and has the same size on every rank. On a GPU it starts a cuMemCreate
// allocation that is as large as foreign rounded up to the allocation granularity; on cpu it is any
// 16-byte aligned memory that is not Go's. Between processes the allocation must be exportable, and cpu refuses.
// With [TransportInfo.HostMemory] it fails with [cftdev.ErrUnavailable]; collectives take foreign as it is.
//
// Freeing the result leaves the memory to its owner, who must keep it until every rank has freed its
// own. Register is ordered and blocks as [Comm.Alloc] does, so a peer may not have registered yet when
// it returns. Collectives allow for that; a kernel of your own must pass a barrier before it uses the window.
func (c *Comm) Register(ctx context.Context, foreign cftdev.Buffer) (cftdev.Buffer, error) {
	buffer, err := c.register(ctx, device.Buffer(foreign))
	return c.own(buffer, failed("Register", err))
}

func (c *Comm) register(ctx context.Context, foreign device.Buffer) (buffer device.Buffer, err error) {
	if err := c.ready(ctx); err != nil {
		return buffer, err
	}
	if err := foreign.Check(c.device); err != nil {
		return buffer, err
	}
	if c.shared.health.Monitor != nil {
		err = c.health.CollectiveStep(c.warnOfWaits(ctx), fmt.Sprintf("Register(%d bytes)", foreign.Bytes()), func(ctx context.Context) (err error) {
			buffer, err = c.shared.team.Heap.RegisterShared(ctx, foreign)
			return c.inEveryDomain(ctx, &buffer, err)
		})
		return buffer, err
	}
	create := func() ([]share, error) {
		window, err := c.shared.team.Heap.ReserveWindow(foreign.Bytes())
		return slices.Repeat([]share{{window: window}}, c.Size()), err
	}
	err = c.shared.pendingAllocs.claim(c.rank, fmt.Sprintf("a window of %d bytes", foreign.Bytes()), create, func(s share) (err error) {
		buffer, err = s.window.Attach(c.rank, foreign)
		return err
	})
	return buffer, c.publicIfFailure(err)
}

// ready returns an error unless both the communicator and ctx are live.
func (c *Comm) ready(ctx context.Context) error {
	if err := c.Err(); err != nil {
		return err
	}
	if ctx == nil {
		return errNoContext
	}
	return ctx.Err()
}
