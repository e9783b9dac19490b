package collectives

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weft-gpu/weft/collectives/internal/health"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/transport"
)

// Transport is how a communicator's kernels reach their peers.
type Transport device.Transport

// The transports.
const (
	// AutoTransport takes the best that passes a probe on every rank: Fabric unless it is slower, then Mapped.
	AutoTransport Transport = 0
	// CPU carries out CFT's instructions in software. It is the only transport of the cpu device.
	CPU = Transport(device.CPU)
	// Mapped uses peer-mapped memory, or else pinned host memory, on sm_80 and later.
	Mapped = Transport(device.Mapped)
	// Fabric uses CFT's logical endpoints and instructions, on Blackwell and later. A link fault there
	// may kill the CUDA context.
	Fabric = Transport(device.Fabric)
)

// String returns "auto", "cpu", "mapped" or "fabric".
func (t Transport) String() string {
	if t == AutoTransport {
		return "auto"
	}
	return device.Transport(t).String()
}

// ParseTransport is the inverse of [Transport.String]. It ignores case.
func ParseTransport(name string) (Transport, error) { return parse("transport", name, Fabric) }

// WithTransport forces a transport. If it is unavailable, making the communicator fails and says why.
func WithTransport(t Transport) Option {
	return optionFunc(func(s *settings) error {
		if t > Fabric {
			return fmt.Errorf("unknown transport %v", t)
		}
		s.transport = device.Transport(t)
		return nil
	})
}

// TransportInfo tells how a communicator's ranks reach each other, and why not in some better way.
type TransportInfo struct {
	Transport Transport
	// HardwareMulticast and HardwareCounting are true where the transport does those operations itself,
	// or on cpu models hardware that does. Otherwise the device header emulates them, with the same results.
	HardwareMulticast, HardwareCounting bool
	// WideSums is true where the switch was seen to add 16-bit floats in float32. Only then is [Multimem] a default for them.
	WideSums bool
	// FabricTime and MappedTime are what the probe measured of each transport: the time for a warp to write 2 KiB to a peer,
	// fence, and read it back. They are zero unless it passed Fabric between GPUs of one host, and could time them.
	FabricTime, MappedTime time.Duration
	// HostMemory is true where Mapped's ranks meet in pinned host memory, as GPUs without peer access must. No buffer is
	// then symmetric: Alloc gives plain device memory, and Register and Window fail.
	HostMemory bool
	// PCIe is true where the driver reports no native atomics on a link, or NVML confirms none to a GPU that a process
	// does not see. Packets then have a flag in every 8 bytes, Counted calls run as Bulk, and a kernel of your own has
	// no reds or counters.
	PCIe bool
	// Skipped has a line for each better transport or capability that is not in use, with the reason.
	Skipped []string
	// Warnings has a line for each thing that will make calls slow, such as processes that take turns on a GPU.
	Warnings []string
	// Domains lists the ranks of each NVLink domain, or is nil if there is only one. With several, NCCL crosses between
	// them, and the transport, its capabilities and Skipped are those of this rank's domain.
	Domains [][]int
}

// TransportInfo returns what all of the communicator's ranks use. It never blocks.
func (c *Comm) TransportInfo() TransportInfo {
	if !c.valid() {
		return TransportInfo{}
	}
	heap := c.shared.team.Heap
	mode := heap.Endpoints().Mode
	info := TransportInfo{Transport: Transport(mode.Transport), HardwareMulticast: mode.Multicast, HardwareCounting: mode.Counted}
	info.HostMemory, info.PCIe = mode.Host, mode.PCIe
	info.Warnings = slices.Clone(c.shared.warnings)
	if mode.Host {
		info.Warnings = append(info.Warnings, "the ranks meet in host memory, so each byte crosses the host's links twice")
	}
	for _, ranks := range c.shared.domains() {
		info.Domains = append(info.Domains, slices.Clone(ranks))
	}
	info.Skipped, info.WideSums = c.shared.choice.Reasons(), c.shared.team.Machine().WideSums
	info.FabricTime, info.MappedTime = c.shared.choice.Fabric, c.shared.choice.Mapped
	switch shortage := heap.MulticastShortage(); {
	case shortage != nil && mode.Multicast:
		info.Warnings = append(info.Warnings, "some symmetric memory has no multicast: "+shortage.Error())
	case shortage != nil:
		info.Skipped = append(info.Skipped, transport.Skip{Mode: c.shared.choice.Mode, Reason: shortage.Error()}.String())
	}
	return info
}

func (s *settings) openHeap(ctx context.Context, devices []*device.Device) (*device.Heap, transport.Choice, error) {
	if s.mode == nil {
		return transport.Open(ctx, devices, s.transport)
	}
	heap, err := device.NewHeap(ctx, devices, *s.mode)
	return heap, transport.Choice{Mode: *s.mode}, err
}

// inheritHeap opens a heap for some of a parent's ranks, whose links have been tried already. It gives up
// multicast if they cannot have it, as a lone rank cannot.
func inheritHeap(ctx context.Context, choice transport.Choice, open func(device.Mode) (*device.Heap, error)) (*device.Heap, transport.Choice, error) {
	heap, err := open(choice.Mode)
	if err != nil && choice.Mode.Multicast && ctx.Err() == nil && !health.IsAbsence(err) {
		skip := transport.Skip{Mode: choice.Mode, Reason: strings.ReplaceAll(err.Error(), "\n", "; ")}
		choice.Skipped = append(slices.Clone(choice.Skipped), skip)
		choice.Mode.Multicast = false
		heap, err = open(choice.Mode)
	}
	return heap, choice, err
}

// regroup replaces a fresh heap by one with a multicast for each group, if the machine has those. The transport was
// chosen, and its links tried, for the whole team. It takes over the heap, even if it fails.
func (s *settings) regroup(ctx context.Context, ranks int, heap *device.Heap, choice transport.Choice,
	open func(device.Mode) (*device.Heap, error),
) (*device.Heap, transport.Choice, error) {
	size := s.Machine.GroupSize
	if !s.Machine.GroupMulticast || size == ranks {
		return heap, choice, nil
	}
	if err := errors.Join(s.Machine.Check(ranks), heap.Close()); err != nil {
		return nil, choice, err
	}
	return inheritHeap(ctx, choice, func(mode device.Mode) (*device.Heap, error) {
		mode.GroupSize, mode.Multicast = size, mode.Multicast && size > 1
		return open(mode)
	})
}
