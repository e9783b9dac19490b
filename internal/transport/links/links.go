// Package links checks that data really travels between ranks. A driver can grant access to a peer whose
// writes the platform then drops, and kernels that relied on it would only time out.
package links

/*
#include "source/link_args.h"
*/
import "C"

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"
	"unsafe"

	"github.com/weft-gpu/weft/internal/device"
)

// ErrBroken matches an error of Check in which a transfer gave a wrong result. Trying again would not help.
var ErrBroken = errors.New("broken link")

const (
	unitBytes   = 16
	memoryBytes = C.WEFT_LINK_BYTES
)

// step is one kind of transfer.
type step struct {
	code                               C.uint
	name                               string
	multicast, reads, counted, reduces bool
}

// steps includes a counted put even where it is emulated, since that takes an atomic, which a link may only claim to have.
func steps(mode device.Mode) []step {
	all := []step{
		{code: C.WEFT_LINK_PUT, name: "write"},
		{code: C.WEFT_LINK_GET, name: "read", reads: true},
		{code: C.WEFT_LINK_PUT_MASKED, name: "masked write"},
		{code: C.WEFT_LINK_RED, name: "reduction", reduces: true},
		{code: C.WEFT_LINK_PUT_COUNTED, name: "counted write", counted: true},
		{code: C.WEFT_LINK_MULTICAST_PUT, name: "multicast write", multicast: true},
		{code: C.WEFT_LINK_MULTICAST_PUT_COUNTED, name: "counted multicast write", multicast: true, counted: true},
		{code: C.WEFT_LINK_PULL_SUM, name: "multicast sum", multicast: true, reads: true},
	}
	return slices.DeleteFunc(all, func(s step) bool { return s.multicast && !mode.Multicast || mode.PCIe && (s.counted || s.reduces) })
}

type rank struct {
	index  int
	name   string
	kernel *device.Kernel
	stream *device.Stream
	memory device.Buffer // zero for a rank of another process

	outbox, counter uint64 // what these words of its memory should hold
}

type checker struct {
	heap    *device.Heap
	ranks   []*rank
	timeout time.Duration
	value   uint64         // of the latest transfer
	stuck   *device.Device // where a kernel may not have ended
}

// Check makes every kind of transfer of a mode between every ordered pair of ranks, one at a time and on a
// heap of its own, and reads each result back. An error names the pair and the direction.
//
// Its kernels wait for no others. One that does not end within device.SetupTimeout, perhaps because
// other kernels leave it no room, is an error.
func Check(ctx context.Context, devices []*device.Device, mode device.Mode) error {
	_, err := Trace(ctx, devices, mode, func(string) {})
	return err
}

// Trace is Check, but calls begin before each transfer, so that the caller can tell which one crashed or hung.
// It also reports how the switch adds floats.
func Trace(ctx context.Context, devices []*device.Device, mode device.Mode, begin func(transfer string)) (sums Sums, err error) {
	err = withChecker(ctx, devices, mode, func(c *checker) (err error) {
		if err := c.tryAll(ctx, begin); err != nil {
			return err
		}
		sums, err = c.trySums(ctx, c.ranks, begin)
		return err
	})
	return sums, err
}

// withChecker sets up ranks that are all in this process, for the length of use.
func withChecker(ctx context.Context, devices []*device.Device, mode device.Mode, use func(*checker) error) (err error) {
	// A random first value ensures that data left by an earlier check cannot pass this one.
	c := &checker{value: rand.Uint64()>>1 + 1}
	if c.timeout, err = device.SetupTimeout(); err != nil {
		return err
	}
	if c.heap, err = device.NewHeap(ctx, devices, mode); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.close()) }()
	if err := c.prepare(ctx, devices); err != nil {
		return err
	}
	return use(c)
}

func (c *checker) tryAll(ctx context.Context, begin func(transfer string)) error {
	for _, s := range steps(c.heap.Endpoints().Mode) {
		for _, from := range c.ranks {
			for _, targets := range c.targets(s, from) {
				begin(describe(s, from, targets))
				if err := c.try(ctx, s, from, targets); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (c *checker) prepare(ctx context.Context, devices []*device.Device) error {
	buffers, err := c.heap.Alloc(device.Uint8, memoryBytes)
	if err != nil {
		return err
	}
	for index, memory := range buffers {
		c.value++
		c.ranks = append(c.ranks, &rank{index: index, name: nameOf(devices, index), memory: memory, outbox: c.value})
	}
	for _, r := range c.ranks {
		if err := c.setUp(ctx, r); err != nil {
			return err
		}
	}
	return nil
}

// setUp loads the kernel for a rank of this process, makes its stream and fills its memory.
func (c *checker) setUp(ctx context.Context, r *rank) (err error) {
	d := r.memory.Device()
	if r.kernel, err = Load(ctx, d, c.heap.Endpoints().Mode.Transport); err != nil {
		return err
	}
	if r.stream, err = d.NewStream(); err != nil {
		return err
	}
	image := make([]byte, memoryBytes)
	binary.NativeEndian.PutUint64(image[C.WEFT_LINK_OUTBOX:], r.outbox)
	binary.NativeEndian.PutUint64(image[C.WEFT_LINK_OUTBOX+8:], ^r.outbox)
	for _, p := range sumProbes {
		own, _ := p.terms(r.index, len(c.ranks))
		copy(image[p.offset:], own)
	}
	// The kernel gives up before the host does.
	binary.NativeEndian.PutUint64(image[C.WEFT_LINK_WATCH:], uint64(device.Ticks(c.timeout/2)))
	return d.Write(r.memory, image)
}

// nameOf names a GPU and not its rank, since the result is reused for every group on the same GPUs.
func nameOf(devices []*device.Device, index int) string {
	id := devices[index].Info().ID
	if !devices[index].Info().GPU {
		return fmt.Sprintf("rank %d", index)
	}
	visible, _ := device.GPUs() // it cannot fail once a GPU is open
	return fmt.Sprintf("cuda:%d (%s)", slices.Index(visible, id), strings.TrimPrefix(id, "cuda:"))
}

// targets lists the ranks that each of a rank's transfers of one kind reaches.
func (c *checker) targets(s step, from *rank) (groups [][]*rank) {
	if s.multicast {
		return [][]*rank{c.ranks}
	}
	for _, to := range c.ranks {
		if to != from || c.heap.Endpoints().OwnAccess {
			groups = append(groups, []*rank{to})
		}
	}
	return groups
}

func describe(s step, from *rank, targets []*rank) string {
	other := "every rank"
	if len(targets) == 1 {
		other = targets[0].name
	}
	if s.reads {
		return fmt.Sprintf("a %s by %s from %s", s.name, from.name, other)
	}
	return fmt.Sprintf("a %s from %s to %s", s.name, from.name, other)
}

// try makes one transfer and looks at its result.
func (c *checker) try(ctx context.Context, s step, from *rank, targets []*rank) error {
	c.value++
	if err := c.transfer(ctx, s, from, targets); err != nil || s.reads {
		return err
	}
	for _, to := range targets {
		if err := c.checkArrival(s, from, to); err != nil {
			return err
		}
	}
	return nil
}

// complete makes one transfer, checks that it completed, and returns the memory of the rank that made it.
func (c *checker) complete(ctx context.Context, s step, from *rank, targets []*rank) (snapshot, error) {
	what := describe(s, from, targets)
	if err := c.run(ctx, s, from, targets[0]); err != nil {
		return nil, fmt.Errorf("%s: %w", what, err)
	}
	own, err := from.read()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", what, err)
	}
	if own.word(C.WEFT_LINK_DONE) != c.value {
		return nil, fmt.Errorf("%w: %s did not complete (error word %#x)", ErrBroken, what, own.word(C.WEFT_LINK_WATCH+8))
	}
	return own, nil
}

// transfer is complete, and also checks that a read returned the right data.
func (c *checker) transfer(ctx context.Context, s step, from *rank, targets []*rank) error {
	own, err := c.complete(ctx, s, from, targets)
	if err != nil || !s.reads {
		return err
	}
	var want [2]uint64
	for _, to := range targets {
		want = [2]uint64{want[0] + to.outbox, want[1] + ^to.outbox}
	}
	if own.unit(C.WEFT_LINK_FETCHED) != want {
		return fmt.Errorf("%w: %s returned wrong data", ErrBroken, describe(s, from, targets))
	}
	return nil
}

func (c *checker) checkArrival(s step, from, to *rank) error {
	what := describe(s, from, []*rank{to})
	if s.counted {
		to.counter += unitBytes
	}
	switch seen, err := to.read(); {
	case err != nil:
		return fmt.Errorf("%w: %s", err, what)
	case seen.unit(C.WEFT_LINK_INBOX) != [2]uint64{c.value, ^c.value}:
		return fmt.Errorf("%w: data was lost: %s", ErrBroken, what)
	case seen.word(C.WEFT_LINK_COUNTER) != to.counter:
		return fmt.Errorf("%w: the counter is %d, not %d: %s", ErrBroken, seen.word(C.WEFT_LINK_COUNTER), to.counter, what)
	}
	return nil
}

func (c *checker) run(ctx context.Context, s step, from, to *rank) error {
	e := c.heap.Endpoints()
	flag := map[bool]C.uint{true: 1}
	args := C.struct_weft_link_args{
		home: C.ulonglong(from.memory.Ptr()), base: C.ulonglong(e.Base), multicast: C.ulonglong(e.Multicast),
		shift: C.uint(e.Shift), ranks: C.uint(len(c.ranks)), rank: C.uint(from.index),
		multicasts: flag[e.Mode.Multicast], counts: flag[e.Mode.Counted], own_access: flag[e.OwnAccess],
		step: s.code, peer: C.uint(to.index), value: C.ulonglong(c.value),
	}
	c.stuck = from.memory.Device()
	err := from.stream.Launch(&device.Launch{
		Kernel: from.kernel, CTAs: 1, Threads: threads, SharedBytes: sharedBytes,
		Args: unsafe.Slice((*byte)(unsafe.Pointer(&args)), unsafe.Sizeof(args)),
	})
	if err != nil {
		return err
	}
	bounded, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	switch err := from.stream.Sync(bounded); {
	case err == nil:
		c.stuck = nil
		return nil
	case bounded.Err() != nil && ctx.Err() == nil:
		return fmt.Errorf("its kernel had not ended after %v; the link is stalled, or other kernels fill the GPU", c.timeout)
	default:
		return err
	}
}

// snapshot is a copy of a rank's memory.
type snapshot []byte

func (r *rank) read() (snapshot, error) {
	s := make(snapshot, memoryBytes)
	return s, r.memory.Device().Read(s, r.memory)
}

func (s snapshot) word(offset int) uint64    { return binary.NativeEndian.Uint64(s[offset:]) }
func (s snapshot) unit(offset int) [2]uint64 { return [2]uint64{s.word(offset), s.word(offset + 8)} }

func (c *checker) close() (err error) {
	for _, r := range c.ranks {
		if r.stream != nil {
			err = errors.Join(err, r.stream.Close())
		}
		if r.memory.Device() != nil {
			err = errors.Join(err, r.memory.Free())
		}
	}
	if c.stuck != nil {
		c.stuck.WhenIdle(nil, func() { _ = c.heap.Close() }) // Check has failed already, and may have returned.
		return err
	}
	return errors.Join(err, c.heap.Close())
}
