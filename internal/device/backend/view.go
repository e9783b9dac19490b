package backend

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weft-gpu/weft/internal/compile/kernelcache"
)

// Transport is how kernels reach other ranks. Zero stands for "auto" where a request allows it.
type Transport uint8

// The transports.
const (
	CPU Transport = iota + 1
	Mapped
	Fabric
)

func (t Transport) String() string {
	if t > Fabric {
		return fmt.Sprintf("Transport(%d)", t)
	}
	return [...]string{"auto", "cpu", "mapped", "fabric"}[t]
}

// Mode is a transport with what its hardware itself does. The device header emulates the rest.
type Mode struct {
	Transport          Transport
	Multicast, Counted bool
	// Host puts the endpoints of mapped in pinned host memory.
	Host bool `json:",omitempty"`
	// PCIe says that the links have no atomics, and that only 8 bytes arrive whole. A view sets it where the driver
	// says so, even if it was not asked for.
	PCIe bool `json:",omitempty"`
	// GroupSize, unless it is 0, gives each run of so many ranks a multicast of its own. It divides their number.
	GroupSize int `json:",omitempty"`
}

// Groups returns how many multicasts a team has, real or emulated.
func (m Mode) Groups(ranks int) int { return ranks / cmp.Or(m.GroupSize, ranks) }

func (m Mode) String() string {
	switch name := m.Transport.String(); {
	case m.GroupSize != 0:
		whole := m
		whole.GroupSize = 0
		return fmt.Sprintf("%v, in groups of %d", whole, m.GroupSize)
	case m.Multicast && m.Counted:
		return name + " with multicast and counted writes"
	case m.Multicast:
		return name + " with multicast"
	case m.Counted:
		return name + " with counted writes"
	case m.Host && m.PCIe:
		return name + " through host memory over PCIe"
	case m.Host:
		return name + " through host memory"
	case m.PCIe:
		return name + " over PCIe"
	default:
		return name
	}
}

// Defines returns the macros, beyond its transport's, that kernels which send packets in the mode are built with.
func (m Mode) Defines() []string {
	if m.PCIe {
		return []string{kernelcache.SplitPackets}
	}
	return nil
}

// Endpoints tells kernels where the ranks' memory is. Each endpoint is 1<<Shift bytes long.
//
// On mapped, rank r's offset o is at the address Base + r<<Shift + o, and every rank's at Multicast + o.
// On fabric and cpu, rank r's endpoint has the id Base + r, and Multicast is the multicast endpoint's id.
// Multicast means nothing unless Mode has it. It is that of the first group that has a rank in this process, and
// the other groups' follow it as the ranks' follow Base.
type Endpoints struct {
	Base, Multicast uint64
	Shift           uint32
	Mode            Mode
	// OwnAccess is whether a rank may address its own unicast endpoint.
	OwnAccess bool
	// GroupStart is the first rank of the group that Multicast reaches.
	GroupStart int
}

// Next returns the endpoints as the ranks of a later group in this process see them.
func (e Endpoints) Next(groups int) Endpoints {
	step := uint64(groups)
	if e.Mode.Transport == Mapped {
		step <<= e.Shift
	}
	e.Multicast, e.GroupStart = e.Multicast+step, e.GroupStart+groups*e.Mode.GroupSize
	return e
}

// ViewSpec is what a View is made from.
type ViewSpec struct {
	Mode    Mode
	Shift   uint32        // the endpoints are shorter if the hardware demands it
	Timeout time.Duration // for them to become ready
	// Interrupted ends the retries of a stalled driver call by returning an error.
	Interrupted func() error
}

// View lets every rank of a group reach the others' memory. It stays usable after their devices close.
// The caller serialises the calls that change a View or its Ranges.
type View interface {
	Endpoints() Endpoints
	// Granularity is a power of two that Ranges must be multiples of, besides the devices' own.
	Granularity() int64
	// NewRange leaves the range out of the multicast endpoints unless multicast is set. If it returns ErrNoMulticast,
	// it may work without.
	NewRange(offset, bytes int64, multicast bool) (*Range, error)
	// Close comes after every Range is closed.
	Close() error
}

// Range is the same offsets of every rank's endpoint, and of the multicast one.
type Range struct {
	// Setup takes back what the range needed before any memory was bound.
	Setup Undo
	// BindPart places a rank's memory, and adds to undo as it goes.
	BindPart func(rank int, memory Bindable, undo *Undo) error

	parts []part
}

type part struct {
	rank int
	undo Undo
}

// Bind fills one rank's part with memory of its device, or changes nothing.
func (r *Range) Bind(rank int, memory Bindable) error {
	var undo Undo
	if err := r.BindPart(rank, memory, &undo); err != nil {
		return errors.Join(err, undo.Close())
	}
	r.parts = append(r.parts, part{rank, undo})
	return nil
}

// Unbind empties one rank's part, if it is filled.
func (r *Range) Unbind(rank int) (err error) {
	if i := slices.IndexFunc(r.parts, func(p part) bool { return p.rank == rank }); i >= 0 {
		err = r.parts[i].undo.Close()
		r.parts = slices.Delete(r.parts, i, i+1)
	}
	return err
}

// Close unbinds every part and ends the range.
func (r *Range) Close() (err error) {
	for _, p := range r.parts {
		err = errors.Join(err, p.undo.Close())
	}
	r.parts = nil
	return errors.Join(err, r.Setup.Close())
}

// Undo is a list of steps to take back.
type Undo []func() error

// Add notes how to take back a step that has just succeeded.
func (u *Undo) Add(step func() error) { *u = append(*u, step) }

// Close takes every step back, the latest first, even if some fail.
func (u *Undo) Close() (err error) {
	for _, step := range slices.Backward(*u) {
		err = errors.Join(err, step())
	}
	*u = nil
	return err
}

// CloseIfFailed closes the list if *err is set, and adds what goes wrong to it.
func (u *Undo) CloseIfFailed(err *error) {
	if *err != nil {
		*err = errors.Join(*err, u.Close())
	}
}
