package collectives_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

func onGPU(t *testing.T) bool { return testdev.Shared(t).Info().GPU }

func pick[T any](random *rand.Rand, from []T) T { return from[random.IntN(len(from))] }

// sample draws everything about a trial but its collective, algorithm and protocol. The longer buffer
// has at most maxBytes, and every order of magnitude is as likely as the next.
func sample(random *rand.Rand, ranks, maxBytes int, tr trial) trial {
	tr.dtype = pick(random, dtypes)
	tr.op, tr.scaled, tr.root = pick(random, opsFor(tr.dtype)), random.IntN(10) == 0, random.IntN(ranks)
	if random.IntN(3) == 0 { // These have kernels of their own.
		tr.dtype, tr.op, tr.scaled = pick(random, dtypes[:3]), collectives.Sum, false
	}
	if tr.losesTheMean() {
		tr.op = collectives.Sum
	}
	tr.deterministic = !tr.hops() && random.IntN(4) == 0
	most := maxBytes / tr.dtype.Size() / tr.collective.Parts(ranks)
	tr.count = int(math.Pow(float64(most), random.Float64())) - random.IntN(2)
	tr.inPlace = random.IntN(3) == 0
	tr.maxCTAs = pick(random, []int{0, 0, 1, 2, 3})
	switch random.IntN(4) {
	case 0: // The zero-copy path, with whole units.
		tr.count -= tr.count % (16 / tr.dtype.Size())
		fallthrough
	case 1:
		tr.src.symmetric, tr.dst.symmetric = true, true
	case 2:
		tr.src.symmetric, tr.dst.symmetric = random.IntN(2) == 0, random.IntN(2) == 0
	default:
		tr.src = placement{random.IntN(2) == 0, random.IntN(5)}
		tr.dst = placement{random.IntN(2) == 0, random.IntN(5)}
	}
	return tr
}

// eachSchedule visits every collective with every forced algorithm and protocol, and with neither forced.
func eachSchedule(visit func(trial)) {
	for _, collective := range plan.DataCollectives() {
		visit(trial{collective: collective})
		for _, r := range routes {
			if plan.Serves(r.algorithm, collective) {
				visit(trial{collective: collective, algorithm: r.algorithm, protocol: r.protocol})
			}
		}
	}
}

// hostWidths are the CTA widths that tests use on cpu: a lone thread, a narrow warp, and two warps.
var hostWidths = []int{1, 4, 64}

func TestConformance(t *testing.T) {
	testdev.Parallel(t)
	maxBytes, samples, options := 128<<10, 3, []collectives.Option{collectives.WithMaxCTAs(3)}
	if onGPU(t) {
		maxBytes, samples, options = 1<<20, 6, nil
	}
	if testing.Short() {
		samples = 1
	}
	for i, ranks := range []int{1, 2, 3, 4, 5, 6, 8, 11, 16} {
		t.Run(fmt.Sprintf("%d ranks", ranks), func(t *testing.T) {
			width := collectives.WithHostThreads(hostWidths[i%len(hostWidths)])
			b := newBench(newTeam(t, ranks, append(options, width)...), maxBytes)
			eachSchedule(func(tr trial) {
				for range samples {
					b.run(sample(b.random, ranks, maxBytes, tr))
				}
			})
		})
	}
}

// Trials go through Comm.Collective, so this checks the methods that it stands for.
func TestEachCollectiveIsAMethod(t *testing.T) {
	b := newBench(newTeam(t, 3), 1024)
	for _, collective := range plan.DataCollectives() {
		tr := trial{collective: collective, dtype: cftdev.Int32, op: collectives.Max, root: 1, count: 5}
		inputs := b.randomInputs(tr)
		require.NoError(t, tr.verify(b.outputsOf(tr, inputs, func(rank int, st staged) error {
			arguments := []reflect.Value{reflect.ValueOf(b.streams[rank]), reflect.ValueOf(st.dst), reflect.ValueOf(st.src)}
			if collective.Reduces() {
				arguments = append(arguments, reflect.ValueOf(tr.op))
			}
			if collective.Rooted() {
				arguments = append(arguments, reflect.ValueOf(tr.root))
			}
			err, _ := reflect.ValueOf(b.comms[rank]).MethodByName(collective.String()).Call(arguments)[0].Interface().(error)
			return err
		}), inputs), tr)
	}
}

func TestEveryTypeAndOp(t *testing.T) {
	testdev.Parallel(t)
	const ranks, count = 6, 208
	b := newBench(newTeam(t, ranks), ranks*8*count)
	eachSchedule(func(tr trial) {
		if tr.collective != plan.AllReduce {
			return
		}
		tr.src.symmetric, tr.dst.symmetric = true, true
		for _, tr.dtype = range dtypes {
			for i, op := range append(opsFor(tr.dtype), collectives.Op{}) {
				// Whole units in place are what a ring needs to use reds.
				tr.op, tr.scaled, tr.count, tr.inPlace = op, op == collectives.Op{}, count, true
				if tr.protocol == collectives.Packet || tr.protocol == collectives.Bulk && i%2 == 0 {
					tr.count, tr.inPlace = count-5, false
				}
				if !tr.losesTheMean() {
					b.run(tr)
				}
			}
		}
	})
}

// The kernels that are specialised for one plan must send just what the plan says: a rank that follows
// the plan itself has to get on with them, and the bits must not change.
func TestSpecialisedKernelsMatchTheirPlans(t *testing.T) {
	testdev.Parallel(t)
	const maxBytes = 64 << 10
	for _, ranks := range []int{2, 3, 4, 5, 6, 7, 8, 9, 13} {
		t.Run(fmt.Sprintf("%d ranks", ranks), func(t *testing.T) {
			options := []collectives.Option{collectives.WithMaxCTAs(3), collectives.WithHostThreads(hostWidths[ranks%len(hostWidths)])}
			written := newBench(newTeam(t, ranks, options...), 2*maxBytes)
			mixed := newBench(newTeam(t, ranks, append(options, collectives.WithInterpreters(0, 3, 4))...), 2*maxBytes)
			eachSchedule(func(tr trial) {
				if tr.protocol == collectives.Counted || tr.algorithm > collectives.TwoShot || !slices.Contains(grouped, tr.collective) {
					return
				}
				for _, dtype := range dtypes[:3] {
					tr = sample(mixed.random, ranks, maxBytes/2, tr)
					tr.dtype, tr.op, tr.scaled, tr.count = dtype, collectives.Sum, false, min(tr.count, maxBytes/4/ranks)&^1
					tr.src.offset, tr.dst.offset = tr.src.offset&^1, tr.dst.offset&^1
					if tr.protocol == collectives.Bulk {
						tr.count, tr.src, tr.dst = tr.count&^7+8, placement{symmetric: true}, placement{symmetric: true}
					}
					inputs := mixed.randomInputs(tr)
					outputs := mixed.outputs(tr, inputs)
					require.NoError(t, tr.verify(outputs, inputs), tr)
					require.Equal(t, outputs, written.outputs(tr, inputs), tr)
				}
			})
		})
	}
}

// The fabric transport interprets packets only with the general kernel, so that must copy any type too.
func TestTheGeneralKernelsServeEveryCall(t *testing.T) {
	testdev.Parallel(t)
	b := newBench(newTeam(t, 3, collectives.WithGeneralKernels()), 3*8*1001)
	eachSchedule(func(tr trial) {
		tr.op, tr.count = collectives.Sum, 1001
		for _, tr.dtype = range dtypes[:4] {
			b.run(tr)
		}
	})
}

// A message several times the size of the scratch space reuses each slot, on credit.
func TestMessagesLargerThanScratch(t *testing.T) {
	testdev.Parallel(t)
	const ranks = 4
	size, options := 600<<10, []collectives.Option{collectives.WithMailBytes(64 << 10)}
	if onGPU(t) {
		size, options = 3<<20, []collectives.Option{collectives.WithMailBytes(256 << 10)}
	}
	b := newBench(newTeam(t, ranks, append(options, collectives.WithMaxCTAs(2), collectives.WithHostThreads(4))...), size)
	var inputs, want [][]byte
	eachSchedule(func(tr trial) {
		tr.dtype, tr.op, tr.root, tr.count = cftdev.Int64, collectives.Sum, 1, size/8/tr.collective.Parts(ranks)-1
		if tr.algorithm == collectives.AutoAlgorithm {
			inputs = b.randomInputs(tr)
			want = b.outputs(tr, inputs)
			require.NoError(t, tr.verify(want, inputs), tr)
			return
		}
		tr.inPlace = !tr.collective.Output().RootOnly && b.random.IntN(2) == 0
		for rank, got := range b.outputs(tr, inputs) {
			require.NoError(t, sameBytes(got, want[rank], "the checked result's"), "rank %d: %v", rank, tr)
		}
	})
}

func TestSeveralGPUs(t *testing.T) {
	var devices []*cftdev.Device
	for _, name := range testdev.RequireGPUs(t, 2) {
		d, err := cftdev.Open(name)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, d.Close()) })
		devices = append(devices, d)
	}
	const maxBytes = 8 << 20
	b := newBench(newTeamOn(t, append(devices, devices[0])), maxBytes)
	eachSchedule(func(tr trial) {
		for range 8 {
			b.run(sample(b.random, len(b.comms), maxBytes, tr))
		}
	})
}

// Offsets inside a CTA's piece are 32-bit, and a ragged tail takes a pass of its own over them.
func TestALongRaggedMessageOnOneCTA(t *testing.T) {
	testdev.RequireGPU(t)
	if testing.Short() {
		t.Skip("it moves 2 GiB")
	}
	newChain(newTeam(t, 2, collectives.WithMaxCTAs(1)), 1<<27-1).run()
}
