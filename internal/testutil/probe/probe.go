// Package probe is a small kernel for the device layer's tests. It can hold a stream up, show the order in
// which launches ran, and write to another rank.
package probe

/*
#cgo CXXFLAGS: -std=c++17 -O2 -Wall -I${SRCDIR}/../../../cftdev/include
void* weft_probe_entry(void);
*/
import "C"

import (
	"embed"
	"io/fs"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	_ "github.com/weft-gpu/weft/cftdev/include" // Rebuilds this package when the header changes.
	"github.com/weft-gpu/weft/internal/cpurt"
	"github.com/weft-gpu/weft/internal/device"
)

const (
	threads     = 32
	sharedBytes = 20 << 10
	// timeout ends a kernel that a failing test leaves waiting.
	timeout = 30 * time.Second
)

//go:embed source
var source embed.FS

// Headers holds the kernel's source files.
func Headers() fs.FS {
	headers, _ := fs.Sub(source, "source") // the name is valid
	return headers
}

// Sources returns the kernel for Device.Load.
func Sources() []device.KernelSource {
	return []device.KernelSource{{
		Name:        "probe",
		Text:        `#include "probe.cuh"` + "\n",
		Headers:     []fs.FS{Headers()},
		Threads:     threads,
		SharedBytes: sharedBytes,
		Host:        cpurt.NewEntry(C.weft_probe_entry()),
	}}
}

// Args mirrors ProbeArgs in source/probe_args.h.
type Args struct {
	watch          device.Ptr
	Gate, From, To device.Ptr
	Digit          uint64
	Base, Shift    uint64
	Peer, Offset   uint64
}

// Probe is the kernel, loaded on one device.
type Probe struct {
	device *device.Device
	kernel *device.Kernel
	watch  *device.Pinned
}

// Load loads the kernel on d. Closing d aborts the launches that are waiting.
func Load(t testing.TB, d *device.Device) *Probe {
	t.Helper()
	kernels, err := d.Load(t.Context(), d.Plain(), "probe", Sources)
	require.NoError(t, err)
	watch, err := d.AllocPinned(32)
	require.NoError(t, err)
	control := word(watch)
	control.Store(uint64(device.Ticks(timeout)))
	d.OnClose(func() { control.Or(device.AbortBit) })
	return &Probe{device: d, kernel: kernels[0], watch: watch}
}

func word(p *device.Pinned) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&p.Bytes()[0])) }

// Launch describes a launch with args, which it keeps pointing at.
func (p *Probe) Launch(args *Args) device.Launch {
	args.watch = p.watch.Ptr()
	return device.Launch{
		Kernel:      p.kernel,
		CTAs:        1,
		Threads:     threads,
		SharedBytes: sharedBytes,
		Args:        unsafe.Slice((*byte)(unsafe.Pointer(args)), unsafe.Sizeof(*args)),
	}
}

// Run queues a launch on s.
func (p *Probe) Run(t testing.TB, s *device.Stream, args Args) {
	t.Helper()
	launch := p.Launch(&args)
	require.NoError(t, s.Launch(&launch))
}

// Gate returns a value for Args.Gate and the function that lets the kernel through.
func (p *Probe) Gate(t testing.TB) (gate device.Ptr, open func()) {
	t.Helper()
	flag, err := p.device.AllocPinned(8)
	require.NoError(t, err)
	return flag.Ptr(), func() { word(flag).Store(1) }
}

// Hold queues a kernel that keeps s busy until release is called.
func (p *Probe) Hold(t testing.TB, s *device.Stream) (release func()) {
	t.Helper()
	gate, open := p.Gate(t)
	p.Run(t, s, Args{Gate: gate})
	return open
}
