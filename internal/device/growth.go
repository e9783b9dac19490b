package device

import (
	"errors"

	"github.com/weft-gpu/weft/internal/device/backend"
)

const (
	maxSmallBytes = 1 << 20
	minArenaBytes = 2 << 20
	// An arena grows to at most this share of an endpoint, which bounds the memory that it holds unused.
	growthShare = 64
)

// class says which allocations share an arena. Small ones keep to themselves, so that they never keep a large arena alive.
type class uint8

const (
	private class = iota
	small
	large
)

// extras are what a new arena can do without.
type extras struct {
	Multicast bool
	// Spare is room for later allocations.
	Spare bool
}

// grows reports whether each arena takes a multicast object, so that there must be few. On fabric the endpoint has one for all.
func (p *pool) grows() bool {
	return p.multicast.Load() && p.view.Endpoints().Mode.Transport != Fabric
}

// classOf keeps the first large allocation apart: it is a communicator's scratch space, which says nothing of how
// much its user will take.
func (p *pool) classOf(bytes int64) class {
	switch {
	case bytes <= maxSmallBytes || p.inHost():
		return small
	case p.grows() && p.count > 0:
		return large
	default:
		return private
	}
}

func (p *pool) extras() extras { return extras{Multicast: p.multicast.Load(), Spare: p.grows()} }

// arenaBytes sizes a new arena for an allocation. With spare room it adds up to half to what its class has, in whole
// allocations of that size.
func (p *pool) arenaBytes(bytes int64, c class, e extras) int64 {
	if e.Spare && c != private {
		var held int64
		for _, a := range p.arenas {
			if a.class == c {
				held += a.bytes
			}
		}
		bytes *= max(1, min(held/2, p.endpointBytes()/growthShare)/bytes)
	}
	return roundUp(max(bytes, minArenaBytes), p.granularity)
}

func (p *pool) endpointBytes() int64 { return 1 << p.view.Endpoints().Shift }

// lacked returns the extras that may be why an arena could not be made.
func (p *pool) lacked(err error) extras {
	multicast := errors.Is(err, backend.ErrNoMulticast)
	return extras{Multicast: multicast && p.optional.Load(), Spare: !multicast && errors.Is(err, ErrOutOfMemory)}
}

// giveUp drops what a rank lacked, and reports whether that is worth another try.
func (e *extras) giveUp(lacked ...extras) bool {
	before := *e
	for _, l := range lacked {
		e.Multicast, e.Spare = e.Multicast && !l.Multicast, e.Spare && !l.Spare
	}
	return *e != before
}

// withExtras calls open, with fewer extras each time, until it makes an arena or none is left to blame.
func (p *pool) withExtras(open func(extras) (*arena, error)) (*arena, error) {
	for e := p.extras(); ; {
		a, err := open(e)
		if err == nil {
			p.arenas = append(p.arenas, a)
			p.note(a)
		}
		if !e.giveUp(p.lacked(err)) {
			return a, err
		}
	}
}

// note records that an arena went without multicast. If the endpoints start with it, they have none.
func (p *pool) note(a *arena) {
	if p.multicast.Load() && !a.multicast {
		p.ranOut.Store(true)
		p.multicast.Store(len(p.arenas) > 1)
	}
}

// MakeMulticastOptional lets memory go without multicast when the switch has no object left, where it would be
// refused. If that befalls the heap's first allocation, Endpoints has no multicast from then on. Every rank calls it
// before that allocation, and has to ask each buffer whether it has [Buffer.Multicast].
func (h *Heap) MakeMulticastOptional() { h.pool.optional.Store(true) }

// MulticastShortage returns ErrNoMulticast if some memory has gone without.
func (h *Heap) MulticastShortage() error {
	if h.pool.ranOut.Load() {
		return ErrNoMulticast
	}
	return nil
}

// ErrNoMulticast means that the switch has no multicast object left.
var ErrNoMulticast = backend.ErrNoMulticast

// Multicast reports whether the hardware's multicast reaches b, which is symmetric. It is the same on every rank.
func (b Buffer) Multicast() bool { return b.allocation != nil && b.allocation.block.arena.multicast }
