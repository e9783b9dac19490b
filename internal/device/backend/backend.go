// Package backend is what the device layer needs from a GPU or from its stand-in on the CPU. A backend
// trusts its arguments: checking them, pooling and lifetimes belong to package device.
package backend

import (
	"context"
	"errors"
	"io/fs"
	"time"

	"github.com/weft-gpu/weft/internal/cpurt"
	"github.com/weft-gpu/weft/internal/job/agree"
)

// Errors that the backends wrap. Package agree defines them, since it carries them between processes.
var (
	ErrUnavailable = agree.ErrUnavailable
	ErrOutOfMemory = agree.ErrOutOfMemory
)

// ErrNoMulticast is why the switch refused a multicast.
var ErrNoMulticast = errors.New("no multicast object is left: an NVSwitch has 128, which all processes and NCCL share")

// Ptr is an address that kernels can use.
type Ptr uintptr

// StreamHandle identifies a stream outside Weft.
type StreamHandle uintptr

// Info describes a device.
type Info struct {
	ID, Name, Reason, Driver, Compiler string
	GPU                                bool
	Arch, Multiprocessors              int
	MemoryBytes, CacheBytes            int64
}

// Traits are the facts about a device that only Weft itself needs.
type Traits struct {
	Granularity int64 // the unit of Memory sizes and View offsets
	Queues      int
	Staged      bool // whether the device's plain transport stages
	MPS         bool // whether the process is a client of the Multi-Process Service
}

// Device is one opened device. It is safe for concurrent use.
type Device interface {
	Info() Info
	Traits() Traits

	NewMemory(bytes int64) (Memory, error)
	// NewExportableMemory is NewMemory for memory that any team may later share.
	NewExportableMemory(bytes int64) (Memory, error)
	// NewHostMemory returns host memory that kernels and copies can reach.
	NewHostMemory(bytes int) (HostMapping, error)
	// Borrow returns the caller's own memory at p, to fill a Range of rangeBytes. Its first bytes are used.
	Borrow(p Ptr, bytes, rangeBytes int64) (Bindable, error)
	// CheckMode says why ranks, which are all of this backend, cannot have a mode. It creates nothing.
	CheckMode(ranks []Device, mode Mode) error
	// NewView returns the endpoints of ranks that have passed CheckMode.
	NewView(ctx context.Context, ranks []Device, spec ViewSpec) (View, error)
	// Limits says what this rank's hardware allows of a team's view, or why it cannot have the mode.
	Limits(team Team, spec ViewSpec) (Limits, error)
	// NewSharedView returns this rank's view, within limits that suit every rank.
	NewSharedView(team Team, spec ViewSpec, agreed Limits) (SharedView, error)
	// NewBeacon returns nil if the device cannot share memory with other hosts. interrupted is as in ViewSpec.
	NewBeacon(interrupted func() error) (Beacon, error)
	// CheckForeign refuses a non-empty range that kernels on this device are known not to reach.
	CheckForeign(p Ptr, bytes int64) error
	// Identify returns a number that changes, where the device can tell, when the address is given other memory.
	Identify(p Ptr) uint64
	// Within runs calls into another library on one thread that has the device's context current.
	Within(calls func() error) error

	NewStream() (Stream, error)
	WrapStream(handle StreamHandle) (Stream, error)
	// ThreadStream returns the default stream of whichever thread uses it.
	ThreadStream() (Stream, error)
	NewEvent(timed bool) (Event, error)
	// Synchronize waits for the work of every stream, whoever made it. On a GPU it invalidates a capture in progress.
	Synchronize() error

	Load(ctx context.Context, t Transport, sources []KernelSource) ([]Kernel, error)
	LoadProgram(ctx context.Context, spec ProgramSpec) ([]ProgramKernel, error)
	// Unload frees all that Load and LoadProgram made. On a GPU it waits for every running kernel, whoever launched it.
	Unload() error
	Close() error
}

// Memory is device memory that is not yet at any address. It lasts until it is released and unmapped.
type Memory interface {
	Bindable
	Map() (Mapping, error)
	// Replace puts it in the place of a mapping's memory, which has its size and is not in use. After an error the old
	// memory is still there.
	Replace(old Mapping) error
}

// Bindable is memory that a Range can hold. It lasts until it is released and no Range holds it.
type Bindable interface {
	Release() error
}

// Mapping is memory at an address.
type Mapping interface {
	Ptr() Ptr
	Unmap() error
}

// HostMapping is a Mapping that Go can reach too.
type HostMapping interface {
	Mapping
	Bytes() []byte
}

// Stream runs work in order. The caller serialises the calls on one Stream.
type Stream interface {
	Handle() StreamHandle
	Copy(dst, src Ptr, bytes int64) error
	Launch(l *Launch) error
	Record(e Event) error
	// RecordForeign records an event that other CUDA code made.
	RecordForeign(event uintptr) error
	Wait(e Event) error
	// AwaitAtLeast makes later work wait until the 64 bits at a host mapping's address, less a value, are not negative.
	AwaitAtLeast(word Ptr, value uint64) error
	// Idle must not be called during a capture.
	Idle() bool

	Capturing() (bool, error)
	// CaptureID is 0 outside a capture, and otherwise differs for each.
	CaptureID() (uint64, error)
	BeginCapture() error
	EndCapture() (Graph, error)
	DiscardCapture()

	// Destroy does not wait, and queued work still runs.
	Destroy() error
}

// Event stands for the work that was queued on a stream when it was last recorded. It is safe for
// concurrent use. One that was never recorded is done.
type Event interface {
	// Done also reports true if the work failed.
	Done() bool
	Wait(ctx context.Context) error
	// Since needs both events to be timed and done.
	Since(start Event) (time.Duration, error)
	Destroy() error
}

// Graph is captured work.
type Graph interface {
	Launch(s Stream) error
	Destroy() error
}

// KernelSource is one kernel, for every backend.
type KernelSource struct {
	Name                 string // its extern "C" name
	Text                 string
	Headers              []fs.FS  // in addition to Weft's device headers
	Defines              []string // in addition to the transport's
	Threads, SharedBytes int      // the most that a launch asks for; the shared memory is dynamic
	Host                 cpurt.Entry
}

// Kernel is a loaded kernel.
type Kernel interface {
	ResidentCTAs() int
}

// Launch is one kernel launch with the events around it.
type Launch struct {
	Kernel                     Kernel
	CTAs, Threads, SharedBytes int
	Args                       []byte
	Short, Overlap             bool
	Check                      cpurt.Check // zero, except on cpu
	Wait                       Event       // waited for first, unless nil
	Record                     Event       // recorded afterwards, unless nil
}
