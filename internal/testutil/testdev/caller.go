package testdev

import (
	"runtime"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/sys/cuda"
)

// Caller acts as a program with CUDA code of its own, in a GPU's primary context. What it makes is freed
// when the test ends.
type Caller struct {
	*cuda.Context
	Driver *cuda.Driver
	GPU    *cuda.Device

	t testing.TB
}

// NewCaller returns a Caller on d's GPU. It skips the test if d is the cpu device.
func NewCaller(t testing.TB, d *cftdev.Device) *Caller {
	t.Helper()
	if !d.Info().GPU {
		Skip(t, GPU, "the device under test is cpu")
	}
	driver, err := cuda.Load()
	require.NoError(t, err)
	gpus, err := driver.Devices()
	require.NoError(t, err)
	c := &Caller{Driver: driver, t: t}
	for _, gpu := range gpus {
		if "cuda:"+gpu.UUID == d.Info().ID {
			c.GPU = gpu
		}
	}
	c.Context, err = c.GPU.Retain()
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, c.Release()) })
	return c
}

// Stream returns a stream that Weft did not make.
func (c *Caller) Stream() cftdev.StreamHandle {
	c.t.Helper()
	stream, err := c.NewStream()
	require.NoError(c.t, err)
	c.t.Cleanup(func() { require.NoError(c.t, c.DestroyStream(stream)) })
	return cftdev.StreamHandle(stream)
}

// Memory returns device memory that Weft did not allocate.
func (c *Caller) Memory(bytes int64) cftdev.Ptr {
	c.t.Helper()
	address, err := c.Alloc(bytes)
	require.NoError(c.t, err)
	c.t.Cleanup(func() { require.NoError(c.t, c.Free(address)) })
	return cftdev.Ptr(address)
}

// ExportableMemory returns one whole cuMemCreate allocation, which a kind of handle can share with other processes.
// Its size is a multiple of the GPU's granularity.
func (c *Caller) ExportableMemory(bytes int64, export cuda.Export) cftdev.Ptr {
	c.t.Helper()
	memory, err := c.CreateMemory(bytes, export)
	require.NoError(c.t, err)
	c.t.Cleanup(func() { require.NoError(c.t, c.ReleaseMemory(memory)) })
	granularity, err := c.Granularity(export)
	require.NoError(c.t, err)
	address, err := c.Reserve(bytes, granularity)
	require.NoError(c.t, err)
	c.t.Cleanup(func() { require.NoError(c.t, c.Unreserve(address, bytes)) })
	require.NoError(c.t, c.Map(address, bytes, memory, []*cuda.Device{c.GPU}))
	c.t.Cleanup(func() { require.NoError(c.t, c.Unmap(address, bytes)) })
	return cftdev.Ptr(address)
}

// WindowMemory returns memory that Weft did not allocate and that can be a window on d, be it a GPU or cpu.
// Its size is a multiple of 2 MiB. It is freed when the test ends.
func WindowMemory(t testing.TB, d *cftdev.Device, bytes int64) cftdev.Ptr {
	t.Helper()
	if d.Info().GPU {
		return NewCaller(t, d).ExportableMemory(bytes, cuda.NoExport)
	}
	memory, err := unix.Mmap(-1, 0, int(bytes), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(memory)) })
	return cftdev.Ptr(unsafe.Pointer(&memory[0]))
}

// Capture captures what record queues on a stream, in CUDA's strictest mode. It returns the number of nodes
// and a function that queues one replay on that stream.
func (c *Caller) Capture(handle cftdev.StreamHandle, record func()) (nodes int, replay func()) {
	c.t.Helper()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	stream := cuda.Stream(handle)
	require.NoError(c.t, c.BeginCapture(stream, cuda.GlobalCapture))
	var graph cuda.Graph
	var err error
	func() {
		// A capture left open by a failed check would fail every later test too.
		defer func() { graph, err = c.EndCapture(stream) }()
		record()
	}()
	require.NoError(c.t, err)
	nodes, err = c.GraphNodes(graph)
	require.NoError(c.t, err)
	exec, err := c.Instantiate(graph)
	require.NoError(c.t, err)
	require.NoError(c.t, c.DestroyGraph(graph))
	c.t.Cleanup(func() { require.NoError(c.t, c.DestroyGraphExec(exec)) })
	return nodes, func() { require.NoError(c.t, c.LaunchGraph(exec, stream)) }
}
