package collectives_test

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/device"
	cta "github.com/weft-gpu/weft/internal/testutil/ctaexercise"
)

// chainBytes is the shared memory that the chain kernel keeps its vector in.
const chainBytes = 8 << 10

var ctaForms = []struct {
	dtype cftdev.DType
	op    collectives.Op
}{
	cta.SumFloat: {cftdev.Float32, collectives.Sum}, cta.SumBFloat: {cftdev.BFloat16, collectives.Sum}, cta.SumI64: {cftdev.Int64, collectives.Sum},
	cta.MinFloat: {cftdev.Float32, collectives.Min}, cta.MaxHalf: {cftdev.Float16, collectives.Max}, cta.MaxDouble: {cftdev.Float64, collectives.Max},
	cta.MinI32: {cftdev.Int32, collectives.Min}, cta.MaxU32: {cftdev.Uint32, collectives.Max}, cta.MinU64: {cftdev.Uint64, collectives.Min},
}

// ctaRig runs kernels that call a CTA's collectives on every rank of a team.
type ctaRig struct {
	*team
	random        *rand.Rand
	ctas          int
	threads       func(rank int) int
	slowRank      int
	elements      func(*rand.Rand, cftdev.DType, int) []byte
	contexts      []cftdev.Context
	script, chain *device.Kernel
}

func newCTARig(tm *team, threads int, needs collectives.Needs) *ctaRig {
	tm.t.Helper()
	r := &ctaRig{
		team: tm, random: rand.New(rand.NewPCG(uint64(len(tm.comms)), uint64(threads))), ctas: needs.Channels,
		threads: func(int) int { return threads }, slowRank: -1, elements: randomElements,
	}
	for _, c := range tm.comms {
		reservation := made(c.Reserve(tm.t.Context(), needs))(tm.t)
		tm.t.Cleanup(func() { require.NoError(tm.t, reservation.Free()) })
		r.contexts = append(r.contexts, reservation.Context())
	}
	first := tm.comms[0]
	mode := device.Mode{Transport: device.Transport(first.TransportInfo().Transport), PCIe: first.TransportInfo().PCIe}
	kernels := made((*device.Device)(first.Device()).Load(tm.t.Context(), mode.Transport, "cta "+mode.String(),
		func() []device.KernelSource {
			return device.InMode(mode, cta.Sources(r.contexts[0].CollectiveBytes(cta.MaxThreads)+chainBytes))
		}))(tm.t)
	r.script, r.chain = kernels[0], kernels[1]
	return r
}

// ctaJob is one launch on every rank, with its memory.
type ctaJob struct {
	*ctaRig
	kernel          *device.Kernel
	calls           []cta.Call
	laneBytes       int
	data, successes []cftdev.Buffer
	want            [][]byte
}

// job gives each call memory of its own, between guards. In place, its input and output start together.
func (r *ctaRig) job(inPlace bool, calls ...cta.Call) *ctaJob {
	r.t.Helper()
	j := &ctaJob{ctaRig: r, kernel: r.script, calls: slices.Clone(calls), laneBytes: 16}
	take := func(bytes int) uint32 {
		at := j.laneBytes
		j.laneBytes += (bytes/16 + 2) * 16
		return uint32(at)
	}
	for i := range j.calls {
		call := &j.calls[i]
		in, out := j.bytesOf(*call)
		if inPlace {
			call.In = take(max(in, out))
			call.Out = call.In
		} else {
			call.In, call.Out = take(in), take(out)
		}
	}
	j.data, j.successes = r.alloc(false, cftdev.Uint8, r.ctas*j.laneBytes), r.alloc(false, cftdev.Uint32, r.ctas*cta.MaxThreads)
	j.refill()
	return j
}

func (r *ctaRig) bytesOf(call cta.Call) (in, out int) {
	share := int(call.Count) * ctaForms[call.Form].dtype.Size()
	switch call.Action {
	case cta.AllReduce:
		return share, share
	case cta.ReduceScatter:
		return share * len(r.comms), share
	case cta.AllGather:
		return share, share * len(r.comms)
	default:
		return 0, 0
	}
}

// refill uploads new input, and works out what the memory must hold afterwards.
func (j *ctaJob) refill() {
	j.t.Helper()
	j.want = make([][]byte, len(j.comms))
	for rank := range j.want {
		j.want[rank] = make([]byte, j.ctas*j.laneBytes)
		for lane := range slices.Chunk(j.want[rank], j.laneBytes) {
			for _, call := range j.calls {
				in, _ := j.bytesOf(call)
				dtype := ctaForms[call.Form].dtype
				copy(lane[call.In:], j.elements(j.random, dtype, in/dtype.Size()))
			}
		}
		require.NoError(j.t, cftdev.Upload(j.streams[rank], j.data[rank], j.want[rank]))
	}
	for index := range j.ctas {
		for _, call := range j.calls {
			j.predict(index*j.laneBytes, call)
		}
	}
}

func (j *ctaJob) predict(lane int, call cta.Call) {
	in, out := j.bytesOf(call)
	inputs := make([][]byte, len(j.want))
	for rank, image := range j.want {
		input := image[lane+int(call.In):][:in]
		inputs[rank] = slices.Clone(input)
		clear(input)
	}
	result := slices.Concat(inputs...)
	if call.Action != cta.AllGather {
		result = reducedInRankOrder(call.Form, inputs)
	}
	for rank, image := range j.want {
		from := 0
		if call.Action == cta.ReduceScatter {
			from = rank * out
		}
		copy(image[lane+int(call.Out):], result[from:][:out])
	}
}

// reducedInRankOrder gives the exact bits. Every float sum among the forms is done in float32.
func reducedInRankOrder(form cta.Form, inputs [][]byte) []byte {
	dtype, op := ctaForms[form].dtype, ctaForms[form].op
	format, isFloat := floatFormats[dtype]
	result, column := make([]byte, len(inputs[0])), make([]uint64, len(inputs))
	for i := range len(result) / dtype.Size() {
		for rank, input := range inputs {
			column[rank] = element(input, dtype, i)
		}
		if !isFloat {
			setElement(result, dtype, i, reduction{dtype: dtype, op: op}.integers(column))
			continue
		}
		total := format.fold(op, column, func(a, b float64) float64 { return float64(float32(a) + float32(b)) })
		setElement(result, dtype, i, format.round(total))
	}
	return result
}

// oddElements returns zeros of both signs, subnormals, infinities, NaNs and the integers' extremes.
func oddElements(random *rand.Rand, dtype cftdev.DType, n int) []byte {
	sign := uint64(1) << (8*dtype.Size() - 1)
	values := []uint64{0, sign, 0, sign, 1, sign | 1, sign - 1, math.MaxUint64}
	if format, isFloat := floatFormats[dtype]; isFloat {
		values = append(values, format.infinity(), sign|format.infinity(), format.infinity()+1, format.largest())
	}
	data := make([]byte, n*dtype.Size())
	for i := range n {
		setElement(data, dtype, i, values[random.IntN(len(values))])
	}
	return data
}

func (j *ctaJob) launch(rank int) error {
	context, threads := j.contexts[rank], j.threads(rank)
	args := cta.Args{
		Context: context, Data: device.Ptr(j.data[rank].Ptr()), Successes: device.Ptr(j.successes[rank].Ptr()),
		LaneBytes: uint32(j.laneBytes), SharedBytes: uint32(context.CollectiveBytes(threads)), Count: uint32(len(j.calls)),
	}
	copy(args.Calls[:], j.calls)
	if rank == j.slowRank {
		args.Dawdle = 200
	}
	shared := int(args.SharedBytes)
	if j.kernel == j.chain {
		shared += chainBytes
	}
	return (*device.Stream)(j.streams[rank]).Launch(&device.Launch{
		Kernel: j.kernel, CTAs: j.ctas, Threads: threads, SharedBytes: shared, Args: args.Bytes(), Check: j.comms[rank].ModelCheck(),
	})
}

func (j *ctaJob) start(ranks ...int) {
	j.t.Helper()
	for rank := range j.comms {
		if ranks == nil || slices.Contains(ranks, rank) {
			require.NoError(j.t, j.launch(rank))
		}
	}
}

// succeeded returns how many calls returned true in a CTA, and requires that all of its threads agree.
func (j *ctaJob) succeeded(rank, index int) int {
	j.t.Helper()
	counts, threads := make([]uint32, j.successes[rank].Len()), j.threads(rank)
	require.NoError(j.t, cftdev.Download(j.streams[rank], counts, j.successes[rank]))
	counts = slices.Compact(counts[index*threads:][:threads])
	require.Len(j.t, counts, 1, "the threads of rank %d, CTA %d disagree", rank, index)
	return int(counts[0])
}

func (j *ctaJob) check() {
	j.t.Helper()
	j.wait()
	for rank, want := range j.want {
		for index := range j.ctas {
			require.Equal(j.t, len(j.calls), j.succeeded(rank, index))
		}
		require.NoError(j.t, sameBytes(j.download(rank, j.data[rank]), want, "the reference's"), "rank %d, calls %+v", rank, j.calls)
	}
}

func (j *ctaJob) run() {
	j.t.Helper()
	j.start()
	j.check()
}

// randomCalls returns calls of every kind, from empty to `most` elements in all shares together.
func (r *ctaRig) randomCalls(n, most int) []cta.Call {
	calls := make([]cta.Call, n)
	for i := range calls {
		call := cta.Call{Action: cta.Action(r.random.IntN(3)), Form: cta.Form(r.random.IntN(len(ctaForms)))}
		count := r.random.IntN(most+1) >> (r.random.IntN(4) * r.random.IntN(4))
		if call.Action != cta.AllReduce {
			call.Form, count = call.Form%3, count/len(r.comms)
		}
		call.Count = uint32(count)
		calls[i] = call
	}
	return calls
}

// chainJob runs the chain kernel on shares of that many elements.
func (r *ctaRig) chainJob(share int) *ctaJob {
	r.t.Helper()
	ranks := len(r.comms)
	j := r.job(true, cta.Call{Form: cta.MaxU32, Count: uint32(share*ranks + 4)})
	j.kernel, j.calls[0].Count = r.chain, uint32(share)
	sums := make([]uint64, len(j.want[0])/4)
	for rank := range j.want {
		j.want[rank] = randomElements(r.random, cftdev.Uint32, len(sums))
		require.NoError(r.t, cftdev.Upload(r.streams[rank], j.data[rank], j.want[rank]))
		for i := range sums {
			sums[i] += element(j.want[rank], cftdev.Uint32, i)
		}
	}
	for _, want := range j.want {
		for lane := 0; lane < len(sums); lane += j.laneBytes / 4 {
			for i := range share * ranks {
				mirrored := i/share*share + share - 1 - i%share
				setElement(want, cftdev.Uint32, lane+i, uint64(ranks)*sums[lane+mirrored]+1)
			}
		}
	}
	return j
}
