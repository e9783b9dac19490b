package device

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/weft-gpu/weft/internal/device/backend"
)

const (
	counterBytes = 256
	unitBytes    = 16
)

// Window has the bytes of the device header's Window.
type Window struct {
	address       Ptr
	offset, bytes uint64
}

// Window returns where b lies in every rank's endpoint.
func (h *Heap) Window(b Buffer, rank int) (Window, error) {
	_, offset, ok := h.Locate(b, rank)
	switch {
	case !ok && h.endpoints.Mode.Host:
		return Window{}, ErrNoWindows
	case !ok:
		return Window{}, errors.New("buffer is not this rank's symmetric memory")
	case offset%unitBytes != 0:
		return Window{}, fmt.Errorf("buffer starts %d bytes past a 16-byte boundary, and a window must start on one", offset%unitBytes)
	}
	return Window{b.Ptr(), uint64(offset), uint64(b.Bytes())}, nil
}

// Bytes returns the window's size.
func (w Window) Bytes() int64 { return int64(w.bytes) }

// Context has the bytes of the device header's Context.
type Context struct {
	base, multicast                  uint64
	shift, ranks, rank, capabilities uint32
	watch                            Watch
	reserved                         Window
	counters, barriers               uint32
	multicastRanks, reachableRanks   uint32
	channels                         Channels
	// These are the header's forHost.
	transport        uint16
	refusesEmulation bool
	portBytes        uint32
}

// ReservedBytes returns the symmetric memory that counters and barriers take. It must start as zeros.
func ReservedBytes(ranks, counters, barriers int) int {
	// A kernel that names a counter which was not reserved is given the first.
	return max(counterBytes, counters*counterBytes+barriers*(ranks+1)*unitBytes)
}

// Context describes one rank to a kernel.
func (h *Heap) Context(rank int, watch Watch, reserved Window, counters, barriers int) Context {
	e, ranks := h.EndpointsOf(rank), uint32(h.size())
	c := Context{
		base: e.Base, multicast: e.Multicast, shift: e.Shift, ranks: ranks, rank: uint32(rank), capabilities: e.Capabilities(),
		watch: watch, reserved: reserved, counters: uint32(counters), barriers: uint32(barriers),
		multicastRanks: cmp.Or(uint32(e.Mode.GroupSize), ranks), reachableRanks: 1, transport: uint16(e.Mode.Transport),
	}
	if e.Mode.Transport == Mapped {
		c.reachableRanks = ranks
	}
	return c
}

// Asking returns the context of a kernel that has asked for multicast, for the hardware's own, or for access to its own
// endpoint. The checking model stops a kernel that uses more.
func (c Context) Asking(multicast, hardwareMulticast, ownAccess bool) Context {
	// Emulation takes access to the rank's own endpoint.
	c.refusesEmulation = hardwareMulticast || multicast && c.capabilities&backend.OwnAccess == 0
	if multicast || hardwareMulticast {
		c.capabilities |= backend.MulticastAsked
	}
	if !ownAccess {
		c.capabilities &^= backend.OwnAccess
	}
	return c
}

// Reaching returns the context of a kernel that uses b, which is symmetric. It emulates multicast if b has none.
func (c Context) Reaching(b Buffer) (Context, error) {
	switch {
	case b.Multicast() || c.capabilities&backend.HardwareMulticast == 0:
	case c.refusesEmulation:
		return c, fmt.Errorf("%w: the kernel needs the hardware's multicast, and when its memory was made %w", ErrUnavailable, ErrNoMulticast)
	default:
		c.capabilities &^= backend.HardwareMulticast
	}
	return c, nil
}

// Ranks returns the context's rank, the number of ranks, and the sizes of its two kinds of group.
func (c Context) Ranks() (rank, size, multicast, reachable int) {
	return int(c.rank), int(c.ranks), int(c.multicastRanks), int(c.reachableRanks)
}

// Translate returns the endpoint, and the offset in it, of an offset in a peer's copy of a window.
func (c Context) Translate(w Window, offset int64, peer int) (endpoint uint32, at int64, err error) {
	switch {
	case peer < 0 || peer >= int(c.ranks):
		return 0, 0, fmt.Errorf("peer is %d, and there are %d ranks", peer, c.ranks)
	case offset < 0 || offset > w.Bytes():
		return 0, 0, fmt.Errorf("offset is %d, and the window has %d bytes", offset, w.bytes)
	}
	endpoint = uint32(peer)
	if Transport(c.transport) != Mapped {
		endpoint += uint32(c.base)
	}
	return endpoint, int64(w.offset) + offset, nil
}
