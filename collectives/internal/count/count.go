// Package count runs one call on cpu as a machine of GPUs would, checks its result, and counts what it puts on
// the links. docs/counts.md gives the method.
package count

import (
	"context"
	"fmt"
	"math"

	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/internal/cpurt"
	"github.com/weft-gpu/weft/internal/device"
)

// Limits on the longer buffers of all ranks together. A call of up to wholeBytes is run whole. The samples of a
// longer one shrink to sampleBytes, or as near as they can.
const wholeBytes, sampleBytes, mostBytes = 256 << 20, 64 << 20, 3 << 30

// deepestBlock is the most that a warp moves at once.
const deepestBlock = 4 << 10

// Request is a call and the machine to count it on.
type Request struct {
	Mode   device.Mode
	Ranks  int
	Config engine.Config
	// The call's windows say only whether its buffers are symmetric.
	Call    engine.Descriptor
	InPlace bool
	// Scale returns a ScaledSum's factor as the kernels take it.
	Scale func(factor int64) uint64
	// WholeBytes, if positive, replaces the limits on what is run.
	WholeBytes int64
}

// Result is what a call counts.
type Result struct {
	cpurt.Counts
	engine.Choice
	engine.Launch
	LeastBytes int64
	// Ran is the largest cut that was run. If it is not the launch's, the counts are scaled up.
	Ran engine.Cut
}

// Run counts a call. It blocks while it compiles the kernel and runs it.
func Run(ctx context.Context, request Request) (result Result, err error) {
	r, err := openRig(ctx, request)
	defer r.close(&err)
	if err != nil {
		return result, err
	}
	call := engine.Call{Descriptor: request.Call}
	if err := r.team.Ranks[0].Route(&call); err != nil {
		return result, err
	}
	least, err := r.team.LeastBytes(&call)
	if err != nil {
		return result, err
	}
	result = Result{Choice: call.Choice, Launch: r.team.Launch(call), LeastBytes: int64(math.Round(least))}
	whole, ran := result.Cut, call
	if result.Ran = request.shrink(call, result.Launch); result.Ran != whole {
		ran = call.Sample(result.Ran)
	}
	if bytes := request.bytes(ran); bytes > mostBytes {
		return result, fmt.Errorf("its smallest sample has %d MiB in all ranks' buffers: want at most %d", bytes>>20, mostBytes>>20)
	}
	if err := r.allocate(ran); err != nil {
		return result, err
	}
	if result.Counts, err = r.run(ctx, ran); err != nil || result.Ran == whole {
		return result, err
	}
	// A pass may be part empty, so data follows the elements and not the cut.
	data := float64(result.DataBytes) * float64(call.Count) / float64(ran.Count)
	known := result.Counts
	result.Counts, err = extrapolate(result.Ran, whole, 0, func(cut engine.Cut) (cpurt.Counts, error) {
		if cut == result.Ran {
			return known, nil
		}
		return r.run(ctx, call.Sample(cut))
	})
	result.DataBytes = int64(math.Round(data))
	return result, err
}

func (r *Request) bytes(call engine.Call) int64 { return call.Bytes(r.Ranks) * int64(r.Ranks) }

// The ways in which a cut shrinks, in order.
const (
	byRounds = iota
	byPiece
	byCTAs
	dimensions
)

func extent(cut *engine.Cut, dimension int) *int64 {
	return [dimensions]*int64{&cut.Rounds, &cut.PieceBytes, &cut.CTAs}[dimension]
}

// shrink returns the largest cut to run. Half of each extent that it lowers is still enough for the counts to
// grow evenly: both sets of mailboxes are used, and every warp has whole blocks.
func (r *Request) shrink(call engine.Call, launch engine.Launch) engine.Cut {
	cut, whole, sampled := launch.Cut, int64(wholeBytes), int64(sampleBytes)
	if r.WholeBytes > 0 {
		whole, sampled = r.WholeBytes, r.WholeBytes
	}
	if r.bytes(call) <= whole {
		return cut
	}
	leastPiece := 2 * int64(launch.Warps) * deepestBlock
	if call.Protocol == engine.Packet {
		leastPiece = leastPiece / 4 * 3 // Whole packets, whether they hold 12 bytes or 8.
	}
	if r.Ranks == 2 {
		leastPiece *= 3 // The direct kernel takes a pair's inputs 3 KiB at a time.
	}
	for dimension, least := range [dimensions]int64{4, leastPiece, 2} {
		for at := extent(&cut, dimension); *at > least && r.bytes(call.Sample(cut)) > sampled; {
			lower := least
			for 2*lower < *at {
				lower *= 2
			}
			*at = lower
		}
	}
	return cut
}

// extrapolate scales counts up from a sample and its half, in a line along each dimension from the given one on.
func extrapolate(sample, whole engine.Cut, dimension int, run func(engine.Cut) (cpurt.Counts, error)) (cpurt.Counts, error) {
	if dimension == dimensions {
		return run(sample)
	}
	counts, err := extrapolate(sample, whole, dimension+1, run)
	from, to := *extent(&sample, dimension), *extent(&whole, dimension)
	if err != nil || from == to {
		return counts, err
	}
	*extent(&sample, dimension) /= 2
	half, err := extrapolate(sample, whole, dimension+1, run)
	grow := func(count *int64, atHalf int64) {
		*count += int64(math.Round(float64(max(0, *count-atHalf)) * float64(to-from) / float64(from/2)))
	}
	grow(&counts.ControlBytes, half.ControlBytes)
	grow(&counts.MessagesSent, half.MessagesSent)
	grow(&counts.MessagesReceived, half.MessagesReceived)
	grow(&counts.Submits, half.Submits)
	grow(&counts.Fences, half.Fences)
	if dimension != byCTAs { // CTAs run side by side.
		grow(&counts.Crossings, half.Crossings)
		grow(&counts.ChainFences, half.ChainFences)
	}
	return counts, err
}
