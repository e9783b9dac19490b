package collectives_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/exercise"
)

var forms = []exercise.Form{0, exercise.Multicast, exercise.Counted, exercise.Multicast | exercise.Counted}

func TestGoAndTheHeaderAgreeOnTheArguments(t *testing.T) {
	require.Len(t, new(exercise.Args).Bytes(), exercise.KernelArgsBytes())
}

func TestPutsAndGets(t *testing.T) {
	eachRig(t, 3, func(t *testing.T, r *rig) {
		for _, c := range coops {
			all := len(r.comms) * c.bytes()
			gather := func(action exercise.Action, form exercise.Form, mask uint32) {
				in, before := r.randomBytes(c.bytes()), r.randomBytes(all)
				args := exercise.Args{Action: action, Form: form, Mask: mask, LaneBytes: uint32(c.laneBytes)}
				for rank, got := range r.run("transfers_"+c.name, args, in, before, all) {
					want := slices.Concat(in...)
					for i := range want {
						if mask>>(i%16)&1 == 0 {
							want[i] = before[rank][i]
						}
					}
					require.NoError(t, sameBytes(got, want, "the reference's"), "%s, action %d, form %d, rank %d", c.name, action, form, rank)
				}
			}
			for _, form := range forms {
				gather(exercise.Put, form, 0xffff)
			}
			gather(exercise.PutMasked, 0, 0x007f)
			gather(exercise.PutMasked, exercise.Multicast, 0x8421)
			gather(exercise.Get, 0, 0xffff)
		}
	})
}

// The device header's Op.
const (
	opSum = iota
	opMin
	opMax
	opAnd
	opOr
	opXor
)

// reducible is an element type of red and pullRed.
type reducible struct {
	name      string
	size      int
	signed    bool
	format    floatFormat // zero for integers
	lastOp    uint32
	red, pull bool
}

var reducibles = []reducible{
	{"u32", 4, false, floatFormat{}, opXor, true, true},
	{"i32", 4, true, floatFormat{}, opXor, true, true},
	{"u64", 8, false, floatFormat{}, opXor, true, true},
	{"i64", 8, true, floatFormat{}, opXor, true, true},
	{"f16", 2, true, floatFormats[cftdev.Float16], opMax, true, true},
	{"bf16", 2, true, floatFormats[cftdev.BFloat16], opMax, true, true},
	{"f32", 4, true, floatFormats[cftdev.Float32], opSum, true, true},
	{"f64", 8, true, floatFormats[cftdev.Float64], opSum, true, false},
	{"e4m3", 1, true, floatFormat{4, 3}, opMax, false, true},
	{"e5m2", 1, true, floatFormat{5, 2}, opMax, false, true},
}

// encode returns the bits of a value that the format holds exactly.
func (f floatFormat) encode(value float64) uint64 {
	var bits uint64
	for bit := f.signBit() / 2; bit != 0; bit /= 2 {
		if f.decode(bits|bit) <= math.Abs(value) {
			bits |= bit
		}
	}
	if value < 0 {
		bits |= f.signBit()
	}
	return bits
}

// draw returns any integer, or a float that is 1 or 2 steps either side of zero: sums of four of those
// are exact in every format and order. The step is subnormal for every other element if asked.
func (e reducible) draw(random *rand.Rand, i int, subnormals bool) uint64 {
	if e.format == (floatFormat{}) {
		return random.Uint64()
	}
	step := 1.0
	if subnormals && i%2 == 0 {
		step = e.format.smallest()
	}
	return e.format.encode(step * pick(random, []float64{-2, -1, 1, 2}))
}

func (e reducible) combine(op uint32, a, b uint64) uint64 {
	less := a < b
	if unused := 64 - 8*e.size; e.format != (floatFormat{}) {
		if op == opSum {
			return e.format.encode(e.format.decode(a) + e.format.decode(b))
		}
		less = e.format.decode(a) < e.format.decode(b)
	} else if e.signed {
		less = int64(a<<unused) < int64(b<<unused)
	}
	if op == opMin || op == opMax {
		return map[bool]uint64{true: a, false: b}[less == (op == opMin)]
	}
	return [...]uint64{opSum: a + b, opAnd: a & b, opOr: a | b, opXor: a ^ b}[op]
}

func (r *rig) checkReduction(kernel string, c coop, e reducible, args exercise.Args) {
	r.t.Helper()
	// A switch may flush subnormals.
	subnormals := !onGPU(r.t) || !r.comms[0].TransportInfo().HardwareMulticast
	fill := func() (data [][]byte) {
		for range r.comms {
			data = append(data, mapWords(make([]byte, c.bytes()), e.size, func(i int, _ uint64) uint64 { return e.draw(r.random, i, subnormals) }))
		}
		return data
	}
	in, before := fill(), fill()
	args.LaneBytes = uint32(c.laneBytes)
	for rank, got := range r.run(kernel, args, in, before, c.bytes()) {
		start, rest := before[rank], in
		if args.Action == exercise.PullRed {
			start, rest = in[0], in[1:]
		}
		want := mapWords(start, e.size, func(i int, word uint64) uint64 {
			for _, data := range rest {
				word = e.combine(args.Op, word, wordAt(data, e.size, i))
			}
			return word
		})
		require.NoError(r.t, sameBytes(got, want, "the reference's"),
			"%s, action %d, op %d, form %d, rank %d", kernel, args.Action, args.Op, args.Form, rank)
	}
}

func TestEveryReductionTheHardwareHas(t *testing.T) {
	eachRig(t, 3, func(_ *testing.T, r *rig) {
		for _, e := range reducibles {
			for op := range e.lastOp + 1 {
				for _, form := range forms {
					if e.red {
						r.checkReduction("reductions_"+e.name, warpCoop, e, exercise.Args{Action: exercise.Red, Op: op, Form: form})
					}
				}
				if e.pull {
					r.checkReduction("reductions_"+e.name, warpCoop, e, exercise.Args{Action: exercise.PullRed, Op: op})
				}
			}
		}
	})
}

func TestReductionsByThreadWarpAndCTA(t *testing.T) {
	eachRig(t, 3, func(_ *testing.T, r *rig) {
		for _, c := range coops {
			for _, form := range forms {
				r.checkReduction("transfers_"+c.name, c, reducibles[0], exercise.Args{Action: exercise.Red, Form: form})
			}
			if c != threadCoop {
				r.checkReduction("transfers_"+c.name, c, reducibles[0], exercise.Args{Action: exercise.PullRed})
			}
		}
	})
}

func TestAQueueKeepsWithinTheLimitsOnBytesInFlight(t *testing.T) {
	r := newRig(newTeam(t, 2))
	for action, limit := range map[exercise.Action]int{exercise.Red: 16 << 20, exercise.Get: 1 << 20} {
		rounds := limit/ctaCoop.laneBytes + 100
		in := r.randomBytes(ctaCoop.bytes())
		args := exercise.Args{Action: action, LaneBytes: uint32(ctaCoop.laneBytes), Rounds: uint32(rounds)}
		for rank, got := range r.run("flood_cta", args, in, nil, ctaCoop.bytes()) {
			want := in[1-rank]
			if action == exercise.Red {
				want = mapWords(want, 8, func(_ int, word uint64) uint64 { return word * uint64(rounds) })
			}
			require.NoError(t, sameBytes(got, want, "the reference's"), fmt.Sprint("action ", action))
		}
	}
}
