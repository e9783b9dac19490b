package collectives_test

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/exercise"
)

// coop is a kind of group, with a lane long enough that every thread has work and some have more.
type coop struct {
	name               string
	threads, laneBytes int
}

var (
	threadCoop, warpCoop, ctaCoop = coop{"thread", 1, 48}, coop{"warp", 32, 528}, coop{"cta", exercise.Threads, 1040}
	coops                         = []coop{threadCoop, warpCoop, ctaCoop}
)

func (c coop) groups() int { return exercise.CTAs * exercise.Threads / c.threads }

// bytes is the size of all groups' lanes for one rank.
func (c coop) bytes() int { return c.groups() * c.laneBytes }

// rig runs the exercises on every rank of a team.
type rig struct {
	*team
	random          *rand.Rand
	kernels         map[string]*device.Kernel
	contexts        []cftdev.Context
	in, shared, out []cftdev.Buffer
}

// eachRig runs a test on the device as it is. On cpu it also does so with each capability emulated.
func eachRig(t *testing.T, ranks int, test func(*testing.T, *rig)) {
	t.Helper()
	variants := map[string][]collectives.Option{"as it is": nil}
	if !onGPU(t) {
		variants["emulated multicast"] = []collectives.Option{collectives.WithHardware(false, true)}
		variants["emulated counting"] = []collectives.Option{collectives.WithHardware(true, false)}
		variants["both emulated"] = []collectives.Option{collectives.WithHardware(false, false)}
		if ranks <= 3 && !testing.Short() { // The model's time grows with the square of the threads.
			model := collectives.WithModel(collectives.Model{Seed: 1})
			variants["under the model"] = []collectives.Option{model}
			variants["both emulated, under the model"] = []collectives.Option{model, collectives.WithHardware(false, false)}
		}
	}
	for name, options := range variants {
		t.Run(name, func(t *testing.T) { test(t, newRig(newTeam(t, ranks, options...))) })
	}
}

func newRig(tm *team) *rig {
	tm.t.Helper()
	ranks, first := len(tm.comms), tm.comms[0]
	r := &rig{team: tm, random: rand.New(rand.NewPCG(uint64(ranks), 2)), kernels: map[string]*device.Kernel{}}
	kernels, err := (*device.Device)(first.Device()).Load(
		tm.t.Context(), device.Transport(first.TransportInfo().Transport), "exercise", exercise.Sources)
	require.NoError(tm.t, err)
	for i, source := range exercise.Sources() {
		r.kernels[source.Name] = kernels[i]
	}
	size := max(ranks, 2) * threadCoop.bytes()
	r.in, r.shared, r.out = tm.alloc(true, cftdev.Uint8, size), tm.alloc(true, cftdev.Uint8, size), tm.alloc(true, cftdev.Uint8, size)
	r.reserve(collectives.Needs{Barriers: threadCoop.groups(), Counters: threadCoop.groups(), ManyCounters: true, Multicast: true, OwnAccess: true})
	return r
}

// reserve gives later launches fresh barriers and counters.
func (r *rig) reserve(needs collectives.Needs) {
	r.t.Helper()
	r.contexts = nil
	for _, c := range r.comms {
		reservation, err := c.Reserve(r.t.Context(), needs)
		require.NoError(r.t, err)
		r.t.Cleanup(func() { require.NoError(r.t, reservation.Free()) })
		r.contexts = append(r.contexts, reservation.Context())
	}
}

func (r *rig) window(rank int, b cftdev.Buffer) cftdev.Window {
	r.t.Helper()
	window, err := r.comms[rank].Window(b)
	require.NoError(r.t, err)
	return window
}

// launch queues a kernel on one rank.
func (r *rig) launch(rank int, kernel string, args exercise.Args) {
	r.t.Helper()
	args.Context = r.contexts[rank]
	args.In, args.Shared, args.Out = r.window(rank, r.in[rank]), r.window(rank, r.shared[rank]), r.window(rank, r.out[rank])
	require.NoError(r.t, (*device.Stream)(r.streams[rank]).Launch(&device.Launch{
		Kernel: r.kernels[kernel], CTAs: exercise.CTAs, Threads: exercise.Threads, SharedBytes: exercise.SharedBytes, Args: args.Bytes(),
		Check: r.comms[rank].ModelCheck(),
	}), kernel)
}

// run fills each rank's `in` and `shared`, zeroes the rest, runs a kernel, and returns the start of each `out`.
func (r *rig) run(kernel string, args exercise.Args, in, shared [][]byte, outBytes int) [][]byte {
	r.t.Helper()
	for rank, s := range r.streams {
		for buffer, contents := range map[cftdev.Buffer][][]byte{r.in[rank]: in, r.shared[rank]: shared, r.out[rank]: nil} {
			image := make([]byte, buffer.Len())
			if contents != nil {
				copy(image, contents[rank])
			}
			require.NoError(r.t, cftdev.Upload(s, buffer, image))
		}
		r.launch(rank, kernel, args)
	}
	r.wait()
	outs := make([][]byte, len(r.comms))
	for rank := range outs {
		outs[rank] = r.download(rank, r.out[rank].Slice(0, outBytes))
	}
	return outs
}

// randomBytes returns n bytes for each rank.
func (r *rig) randomBytes(n int) [][]byte {
	data := make([][]byte, len(r.comms))
	for rank := range data {
		data[rank] = randomElements(r.random, cftdev.Uint8, n)
	}
	return data
}

// mapWords returns a new slice in which each little-endian word of the given size is change(index, word).
func mapWords(data []byte, size int, change func(i int, word uint64) uint64) []byte {
	changed := slices.Clone(data)
	for i := range len(data) / size {
		copy(changed[i*size:], binary.LittleEndian.AppendUint64(nil, change(i, wordAt(data, size, i)))[:size])
	}
	return changed
}

func wordAt(data []byte, size, i int) uint64 {
	var padded [8]byte
	copy(padded[:], data[i*size:][:size])
	return binary.LittleEndian.Uint64(padded[:])
}
