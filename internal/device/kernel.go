package device

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/weft-gpu/weft/internal/cpurt"
	"github.com/weft-gpu/weft/internal/device/backend"
)

// MaxArgBytes is the most that a kernel's one parameter may hold.
const MaxArgBytes = 32764

// Kernel is a kernel that is ready to launch on one device.
type Kernel struct {
	device               *Device
	kernel               backend.Kernel
	name                 string
	threads, sharedBytes int
}

type kernelSets struct {
	turn chan struct{} // a lock on sets that a context can give up on
	sets map[setKey][]*Kernel
	// programs is under the same lock.
	programs map[programKey][]backend.ProgramKernel
}

// lock gives up when ctx ends.
func (s *kernelSets) lock(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case s.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *kernelSets) unlock() { <-s.turn }

type setKey struct {
	transport Transport
	name      string
}

// Load compiles and loads a set of kernels, leaving nothing for their first launch to do. Later calls with
// the same transport and setName return the same kernels without calling build. On a GPU the first call
// blocks until every running kernel has ended.
func (d *Device) Load(ctx context.Context, t Transport, setName string, build func() []KernelSource) ([]*Kernel, error) {
	if ctx == nil {
		return nil, errNoContext
	}
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.leave()
	if err := d.CheckTransport(t); err != nil {
		return nil, err
	}
	if err := d.kernels.lock(ctx); err != nil {
		return nil, err
	}
	defer d.kernels.unlock()
	if kernels, ok := d.kernels.sets[setKey{t, setName}]; ok {
		return kernels, nil
	}
	sources := build()
	loaded, err := d.backend.Load(ctx, t, sources)
	if err != nil {
		return nil, err
	}
	kernels := make([]*Kernel, len(sources))
	for i, source := range sources {
		kernels[i] = &Kernel{device: d, kernel: loaded[i], name: source.Name, threads: source.Threads, sharedBytes: source.SharedBytes}
	}
	d.kernels.sets[setKey{t, setName}] = kernels
	return kernels, nil
}

// InMode returns sources, changed to send packets as a mode needs.
func InMode(mode Mode, sources []KernelSource) []KernelSource {
	for i := range sources {
		sources[i].Defines = mode.Defines()
	}
	return sources
}

// ResidentCTAs returns how many of the kernel's largest CTAs the device can run at once.
func (k *Kernel) ResidentCTAs() int { return k.kernel.ResidentCTAs() }

// Launch describes one kernel launch.
type Launch struct {
	Kernel                     *Kernel
	CTAs, Threads, SharedBytes int
	// Args is the kernel's one parameter, a struct without Go pointers. It is copied before the call returns.
	Args []byte
	// Short says that Args is only the start of the parameter, and that the kernel reads no more.
	Short bool
	// Overlap says that the kernel waits for the one before it by itself, and may let the next start early. See [Stream.SetOverlap].
	Overlap bool
	// CanHold says that the kernel does not end after a failure while the rank's page tells it to hold its stream.
	CanHold bool
	// Check, if set, runs the kernel under a checking model. Only cpu has one.
	Check *cpurt.Check

	// weight, if it is more than CTAs, is how many of a collective's CTAs take as much of the GPU.
	weight int
}

func (l *Launch) check(d *Device) error {
	if l == nil || l.Kernel == nil || l.Kernel.device == nil {
		return errors.New("kernel is nil or was not made by Load")
	}
	switch k := l.Kernel; {
	case k.device != d:
		return otherDevice("kernel "+k.name, k.device, d)
	case l.CTAs < 1 || l.CTAs > math.MaxInt32:
		return fmt.Errorf("kernel %s: CTAs is %d: want 1 to %d", k.name, l.CTAs, math.MaxInt32)
	case l.Threads < 1 || l.Threads > k.threads:
		return fmt.Errorf("kernel %s: Threads is %d: want 1 to %d", k.name, l.Threads, k.threads)
	case l.SharedBytes < 0 || l.SharedBytes > k.sharedBytes:
		return fmt.Errorf("kernel %s: SharedBytes is %d: want 0 to %d", k.name, l.SharedBytes, k.sharedBytes)
	case l.Check != nil && d.info.GPU:
		return fmt.Errorf("kernel %s: the checking model runs only on cpu", k.name)
	case len(l.Args) > MaxArgBytes:
		return fmt.Errorf("kernel %s: Args has %d bytes: want at most %d", k.name, len(l.Args), MaxArgBytes)
	}
	return nil
}

// Launch queues a kernel. It blocks only if the stream's queue is full.
func (s *Stream) Launch(l *Launch) error {
	q, err := s.lock()
	if err != nil {
		return err
	}
	defer q.unlock()
	captured, err := q.capturing()
	if err = cmp.Or(err, l.check(q.device)); err != nil {
		return err
	}
	return q.launchKernel(l, captured, nil)
}

// launchKernel needs q.mu, and a launch that has been checked.
func (q *queue) launchKernel(l *Launch, captured bool, wait backend.Event) (err error) {
	var tail backend.Event
	if !captured {
		q.dirty = true
		if tail, err = q.tailEvent(); err != nil {
			return err
		}
	}
	q.launch = backend.Launch{
		Kernel:      l.Kernel.kernel,
		CTAs:        l.CTAs,
		Threads:     l.Threads,
		SharedBytes: l.SharedBytes,
		Args:        q.args[:copy(q.args, l.Args)],
		Short:       l.Short,
		Overlap:     q.overlaps(l),
		Wait:        wait,
		Record:      tail,
	}
	if l.Check != nil {
		q.launch.Check = *l.Check // Keeping the pointer would move the caller's Args to the heap.
	}
	return q.stream.Launch(&q.launch)
}
