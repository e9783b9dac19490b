package sweep

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/weft-gpu/weft/bench/internal/probes"
	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/device/backend"
)

// computeLimit is how long the compute kernel may run, unless --timeout says otherwise.
const computeLimit = 10 * time.Second

// computeSMs returns the multiprocessors of a GPU that are left when each budgeted CTA has one to itself.
func computeSMs(multiprocessors, ranks, budget int) (int, error) {
	if left := multiprocessors - ranks*budget; left > 0 {
		return left, nil
	}
	return 0, fmt.Errorf("--beside-compute: %d ranks of %d CTAs leave none of %d SMs; give a lower --max-ctas", ranks, budget, multiprocessors)
}

// computeLoad is the compute kernel of one GPU. It runs only during a timed repeat, because
// capturing and loading could block behind it, and processes that share a GPU take turns.
type computeLoad struct {
	kernel *device.Kernel
	stream *cftdev.Stream
	flags  *device.Pinned
	stop   *atomic.Uint32
	states []atomic.Uint32 // by CTA
}

// addCompute makes every repeat that t times run beside a compute kernel.
func (t *team) addCompute(ctx context.Context, budget int) error {
	if !t.Ranks[0].Device.Info().GPU {
		return errors.New("--beside-compute: needs a GPU, and the device is cpu")
	}
	kernels, err := t.load(ctx, "compute kernel", probes.Compute())
	if err != nil {
		return err
	}
	for _, r := range t.Ranks {
		sharing := t.ranksOn(r.Device)
		if sharing[0] != r {
			continue
		}
		ctas, err := computeSMs(r.Device.Info().Multiprocessors, len(sharing), budget)
		if err != nil {
			return err
		}
		load := &computeLoad{kernel: kernels[r.Slot]}
		if load.flags, err = (*device.Device)(r.Device).AllocPinned(4 * (1 + ctas)); err != nil {
			return err
		}
		words := unsafe.Slice((*atomic.Uint32)(unsafe.Pointer(&load.flags.Bytes()[0])), 1+ctas)
		load.stop, load.states = &words[0], words[1:]
		if load.stream, err = r.Device.NewStream(); err != nil {
			return err
		}
		t.compute = append(t.compute, load)
	}
	return nil
}

// besideCompute runs work from when every compute kernel is resident, and fails if one ended before work did.
func (t *team) besideCompute(ctx context.Context, limit time.Duration, work func() error) (err error) {
	for _, load := range t.compute {
		defer func() { err = errors.Join(err, load.end(ctx, limit)) }()
		if err := load.start(ctx, limit); err != nil {
			return fmt.Errorf("starting the compute kernel: %w", err)
		}
	}
	return work()
}

func (l *computeLoad) start(ctx context.Context, limit time.Duration) error {
	l.stop.Store(0)
	for i := range l.states {
		l.states[i].Store(0)
	}
	args := probes.ComputeArgs{Stop: l.flags.Ptr(), States: l.flags.Ptr() + 4, Nanoseconds: uint64(limit), Run: uint64(time.Now().UnixNano())}
	launch := device.Launch{Kernel: l.kernel, CTAs: len(l.states), Threads: probes.ComputeThreads, Args: probes.Bytes(&args)}
	if err := (*device.Stream)(l.stream).Launch(&launch); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return backend.Poll(ctx, func() (bool, error) { return l.count(0) == 0, nil })
}

func (l *computeLoad) end(ctx context.Context, limit time.Duration) error {
	l.stop.Store(1)
	if err := l.stream.Sync(ctx); err != nil {
		return err
	}
	if l.count(probes.ComputeExpired) > 0 {
		return fmt.Errorf("the compute kernel reached its limit of %s before the repeat ended; give a longer --timeout", limit)
	}
	return nil
}

func (l *computeLoad) count(state uint32) (n int) {
	for i := range l.states {
		if l.states[i].Load() == state {
			n++
		}
	}
	return n
}
