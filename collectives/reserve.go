package collectives

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/internal/device"
)

const (
	maxBarriers = 4096
	maxCounters = 4096
	maxChannels = 1024

	defaultChannelBytes = 256 << 10
	maxChannelBytes     = 16 << 20
	maxAllChannelBytes  = 1 << 30
)

// Needs is what a kernel written against the device header asks of a communicator.
type Needs struct {
	// Barriers is how many it uses, up to 4096.
	Barriers int
	// Counters is how many it uses. A rank keeps at most 32 reserved, which the hardware prefers.
	Counters int
	// ManyCounters lifts that limit, to 4096 for this reservation.
	ManyCounters bool
	// Channels is how many of its CTAs call allReduce, allGather or reduceScatter, up to 1024. They are the first ones.
	Channels int
	// ChannelBytes is about how much scratch space each channel gets: 256 KiB if it is 0, at most 16 MiB, and at most
	// 1 GiB for all. It limits no count: a call that does not fit takes several rounds.
	ChannelBytes int
	// Multicast says that it uses multicast forms or pullRed, emulated if need be. The checking model stops a kernel
	// that uses them without saying so.
	Multicast bool
	// OwnAccess says that it transfers to or from its own rank's endpoint, which not all hardware allows. The checking
	// model enforces it too.
	OwnAccess bool
	// HardwareMulticast and HardwareCounting refuse emulation. The first also refuses a launch with a window that
	// was made when the switch had no multicast object left.
	HardwareMulticast, HardwareCounting bool
}

// Reservation holds the barriers, counters and channels of one rank's kernels.
type Reservation struct {
	comm     *Comm
	context  cftdev.Context
	memory   device.Buffer
	counters int
}

// Reserve sets aside what a kernel needs, or says which capability is missing and why. Every rank must
// ask for the same. It is ordered and blocks as [Comm.Alloc] does.
//
// A wait that fails in such a kernel fails the communicator, as in a collective. Unless it comes from
// [Comm.Compile], the kernel must have ended before the communicator is closed.
func (c *Comm) Reserve(ctx context.Context, needs Needs) (*Reservation, error) {
	r, err := c.reserve(ctx, needs)
	return r, failed("Reserve", err)
}

func (c *Comm) reserve(ctx context.Context, needs Needs) (*Reservation, error) {
	if err := c.ready(ctx); err != nil {
		return nil, err
	}
	if err := c.checkNeeds(needs); err != nil {
		return nil, err
	}
	needs.ChannelBytes = needs.channelBytes()
	channels := device.NewChannels(c.Size(), needs.Channels, needs.ChannelBytes, device.ReservedBytes(c.Size(), needs.Counters, needs.Barriers))
	live := c.counters.Add(int64(needs.Counters))
	r := &Reservation{comm: c, counters: needs.Counters}
	var err error
	if live > engine.LiveCounters && needs.Counters > 0 && !needs.ManyCounters {
		err = fmt.Errorf("the rank would have %d counters, and the hardware prefers at most %d: free a reservation or set ManyCounters",
			live, engine.LiveCounters)
	} else {
		r.memory, err = c.alloc(ctx, "Reserve", fmt.Sprintf("%+v", needs), device.Uint8, channels.End(), true)
	}
	if err != nil {
		c.counters.Add(-int64(needs.Counters))
		return nil, err
	}
	c.engine.Order().ExposeAll()
	heap := c.shared.team.Heap
	window, err := heap.Window(r.memory, c.rank)
	if err != nil {
		return nil, errors.Join(err, r.Free())
	}
	plain := heap.Context(c.rank, c.engine.Watch(), window, needs.Counters, needs.Barriers)
	plain, err = plain.Asking(needs.Multicast, needs.HardwareMulticast, needs.OwnAccess).Reaching(r.memory)
	if err != nil {
		return nil, errors.Join(err, r.Free())
	}
	r.context = cftdev.Context(plain.WithChannels(channels, c.engine.PortBytes()))
	return r, nil
}

func (n Needs) channelBytes() int { return cmp.Or(n.ChannelBytes, defaultChannelBytes) }

func (c *Comm) checkNeeds(needs Needs) error {
	endpoints := c.shared.team.Heap.Endpoints()
	lacks := func(what string) error {
		return fmt.Errorf("%w: the %v transport %s here (%q)", cftdev.ErrUnavailable, endpoints.Mode.Transport, what, c.TransportInfo().Skipped)
	}
	switch err := c.launcher.CheckOneDomain("a kernel reaches only its own domain"); {
	case err != nil:
		return err
	case needs.Barriers < 0 || needs.Barriers > maxBarriers:
		return fmt.Errorf("needs.Barriers is %d: want 0 to %d", needs.Barriers, maxBarriers)
	case needs.Counters < 0 || needs.Counters > maxCounters:
		return fmt.Errorf("needs.Counters is %d: want 0 to %d", needs.Counters, maxCounters)
	case needs.Channels < 0 || needs.Channels > maxChannels:
		return fmt.Errorf("needs.Channels is %d: want 0 to %d", needs.Channels, maxChannels)
	case needs.ChannelBytes < 0 || needs.ChannelBytes > maxChannelBytes:
		return fmt.Errorf("needs.ChannelBytes is %d: want 0 to %d", needs.ChannelBytes, maxChannelBytes)
	case needs.Channels*needs.channelBytes() > maxAllChannelBytes:
		return fmt.Errorf("needs.Channels is %d and needs.ChannelBytes is %d: want at most %d bytes in all",
			needs.Channels, needs.ChannelBytes, maxAllChannelBytes)
	case needs.HardwareMulticast && !endpoints.Mode.Multicast:
		return lacks("emulates multicast")
	case needs.HardwareCounting && !endpoints.Mode.Counted:
		return lacks("emulates counted transfers")
	case needs.Counters > 0 && endpoints.Mode.PCIe:
		return lacks("runs over PCIe, without the atomics that counters take,")
	case needs.OwnAccess && !endpoints.OwnAccess:
		return lacks("gives a rank no access to its own endpoint")
	case needs.Multicast && !endpoints.Mode.Multicast && !endpoints.OwnAccess:
		return lacks("has no multicast, nor the access to a rank's own endpoint that emulating it takes,")
	}
	return nil
}

// Context returns the kernel's argument. It is valid until Free, or until the communicator closes.
func (r *Reservation) Context() cftdev.Context {
	if r == nil {
		return cftdev.Context{}
	}
	return r.context
}

// Free gives the reservation up once the work queued so far has ended. It never blocks.
func (r *Reservation) Free() error {
	if r == nil {
		return errors.New("reservation is nil")
	}
	if err := r.memory.Free(); err != nil {
		return fmt.Errorf("reservation: %w", err)
	}
	r.comm.counters.Add(-int64(r.counters))
	return nil
}

// Window returns a symmetric buffer of this rank as a kernel names it. The buffer must start on a
// 16-byte boundary. With [TransportInfo.HostMemory] it fails with [cftdev.ErrUnavailable]. It never blocks.
func (c *Comm) Window(b cftdev.Buffer) (cftdev.Window, error) {
	var window device.Window
	err := c.Err()
	if err == nil {
		err = device.Buffer(b).Check(c.device)
	}
	if err == nil {
		window, err = c.shared.team.Heap.Window(device.Buffer(b), c.teamRank)
	}
	if err != nil {
		return cftdev.Window{}, fmt.Errorf("Window: %w", err)
	}
	return cftdev.Window(window), nil
}
