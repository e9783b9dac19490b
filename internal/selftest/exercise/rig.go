package exercise

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/cpurt"
	"github.com/weft-gpu/weft/internal/device"
)

// coop is a group of cooperating threads. Its lane is its share of the data, sized so that the threads' work is uneven.
type coop struct {
	name               string
	threads, laneBytes int
}

var (
	threadCoop, warpCoop, ctaCoop = coop{"thread", 1, 48}, coop{"warp", 32, 528}, coop{"cta", launchThreads, 1040}
	coops                         = []coop{threadCoop, warpCoop, ctaCoop}
)

func (c coop) groups() int { return launchCTAs * launchThreads / c.threads }

// bytes is the size of all groups' lanes for one rank.
func (c coop) bytes() int { return c.groups() * c.laneBytes }

// Rig runs the kernels on every rank of a communicator, from one goroutine.
type Rig struct {
	// Model, if set, returns the checking model that a communicator's launches run under.
	Model func(*collectives.Comm) *cpurt.Check

	ranks  []*rank
	atomic bool // the links take reds and counted transfers
	rounds int  // how often a handoff or a barrier repeats in one launch
	random *rand.Rand
	frees  []func() error
}

type rank struct {
	comm            *collectives.Comm
	stream          *cftdev.Stream
	kernels         map[string]*device.Kernel
	context         cftdev.Context
	in, shared, out cftdev.Buffer
}

// NewRig loads the kernels for all of a communicator's ranks, each of which has a stream. The error matches
// cftdev.ErrUnavailable if they cannot be built, or the transport lacks what they need.
func NewRig(ctx context.Context, comms []*collectives.Comm, streams []*cftdev.Stream, rounds int) (*Rig, error) {
	r := &Rig{atomic: !comms[0].TransportInfo().PCIe, rounds: rounds, random: rand.New(rand.NewPCG(uint64(len(comms)), 2))}
	for i, c := range comms {
		if err := r.addRank(ctx, c, streams[i]); err != nil {
			return nil, errors.Join(err, r.Close())
		}
	}
	needs := collectives.Needs{Barriers: threadCoop.groups(), ManyCounters: true, Multicast: true, OwnAccess: true}
	if r.atomic {
		needs.Counters = threadCoop.groups()
	}
	if err := r.Reserve(ctx, needs); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

func (r *Rig) addRank(ctx context.Context, c *collectives.Comm, s *cftdev.Stream) error {
	kernels, err := (*device.Device)(c.Device()).Load(ctx, device.Transport(c.TransportInfo().Transport), "exercise", Sources)
	if err != nil {
		return err
	}
	added := &rank{comm: c, stream: s, kernels: map[string]*device.Kernel{}}
	for i, source := range Sources() {
		added.kernels[source.Name] = kernels[i]
	}
	for _, buffer := range []*cftdev.Buffer{&added.in, &added.shared, &added.out} {
		if *buffer, err = c.Alloc(ctx, cftdev.Uint8, max(c.Size(), 2)*threadCoop.bytes()); err != nil {
			return err
		}
		r.frees = append(r.frees, buffer.Free)
	}
	r.ranks = append(r.ranks, added)
	return nil
}

// Close frees the rig's memory once its queued kernels have ended.
func (r *Rig) Close() (err error) {
	for _, free := range r.frees {
		err = errors.Join(err, free())
	}
	r.frees = nil
	return err
}

// Reserve gives later launches fresh barriers and counters.
func (r *Rig) Reserve(ctx context.Context, needs collectives.Needs) error {
	for _, rank := range r.ranks {
		reservation, err := rank.comm.Reserve(ctx, needs)
		if err != nil {
			return err
		}
		rank.context, r.frees = reservation.Context(), append(r.frees, reservation.Free)
	}
	return nil
}

// Args returns args with one rank's context and windows.
func (r *Rig) Args(rank int, args Args) (Args, error) {
	own := r.ranks[rank]
	var err, inErr, sharedErr, outErr error
	reaching := device.Context(own.context)
	for _, b := range []cftdev.Buffer{own.in, own.shared, own.out} {
		if reaching, err = reaching.Reaching(device.Buffer(b)); err != nil {
			return args, err
		}
	}
	args.Context = cftdev.Context(reaching)
	args.In, inErr = own.comm.Window(own.in)
	args.Shared, sharedErr = own.comm.Window(own.shared)
	args.Out, outErr = own.comm.Window(own.out)
	return args, errors.Join(inErr, sharedErr, outErr)
}

// Launch queues a kernel on one rank.
func (r *Rig) Launch(rank int, kernel string, args Args) error {
	args, err := r.Args(rank, args)
	if err != nil {
		return err
	}
	own := r.ranks[rank]
	launch := device.Launch{Kernel: own.kernels[kernel], CTAs: launchCTAs, Threads: launchThreads, SharedBytes: launchSharedBytes, Args: args.Bytes()}
	if r.Model != nil {
		launch.Check = r.Model(own.comm)
	}
	return (*device.Stream)(own.stream).Launch(&launch)
}

// Run fills each rank's `in` and `shared`, zeroes the rest, runs a kernel, and returns the start of each `out`.
func (r *Rig) Run(ctx context.Context, kernel string, args Args, in, shared [][]byte, outBytes int) ([][]byte, error) {
	outs := make([][]byte, len(r.ranks))
	for _, step := range []func(i int, own *rank) error{
		func(i int, own *rank) error {
			return errors.Join(own.fill(own.in, in, i), own.fill(own.shared, shared, i), own.fill(own.out, nil, i))
		},
		func(i int, _ *rank) error { return r.Launch(i, kernel, args) },
		func(_ int, own *rank) error { return own.comm.Wait(ctx, own.stream) },
		func(i int, own *rank) error {
			outs[i] = make([]byte, outBytes)
			return cftdev.Download(own.stream, outs[i], own.out.Slice(0, outBytes))
		},
	} {
		for i, own := range r.ranks {
			if err := step(i, own); err != nil {
				return nil, fmt.Errorf("rank %d: %w", i, err)
			}
		}
	}
	return outs, nil
}

func (r *rank) fill(buffer cftdev.Buffer, contents [][]byte, index int) error {
	image := make([]byte, buffer.Len())
	if contents != nil {
		copy(image, contents[index])
	}
	return cftdev.Upload(r.stream, buffer, image)
}

// check calls Run, and compares each rank's `out` with what want returns for it.
func (r *Rig) check(ctx context.Context, kernel string, args Args, in, shared [][]byte, want func(rank int) []byte) error {
	outs, err := r.Run(ctx, kernel, args, in, shared, len(want(0)))
	for rank := 0; err == nil && rank < len(outs); rank++ {
		err = Compare(rank, outs[rank], want(rank))
	}
	return err
}

// randomBytes returns n bytes for each rank.
func (r *Rig) randomBytes(n int) [][]byte {
	data := make([][]byte, len(r.ranks))
	for rank := range data {
		data[rank] = mapWords(make([]byte, n), 8, func(int, uint64) uint64 { return r.random.Uint64() })
	}
	return data
}
