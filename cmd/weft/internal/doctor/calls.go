package doctor

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/selftest/exercise"
	"github.com/weft-gpu/weft/internal/selftest/reference"
)

const maxCount = 16 << 10

// shape is a call's buffers. count is the length of the shorter one, or of one peer's part.
type shape struct {
	dtype     cftdev.DType
	count     int
	symmetric bool
	inPlace   bool // where the two are equally long
}

func (s shape) String() string {
	memory := "plain"
	if s.symmetric {
		memory = "symmetric"
	}
	return fmt.Sprintf("%d %v in %s memory", s.count, s.dtype, memory)
}

// call is one collective, which sums if it reduces. Its root is the last rank.
type call struct {
	collective plan.Collective
	algorithm  collectives.Algorithm
	protocol   collectives.Protocol
	shape      shape
}

func (c call) String() string {
	return fmt.Sprintf("%v %v by protocol %v, %v", c.algorithm, c.collective, c.protocol, c.shape)
}

// arena is a rank's memory, as bytes.
type arena struct{ symmetric, plain bufferPair }

type bufferPair struct{ dst, src cftdev.Buffer }

// allocate gives each rank an arena, unless it has one.
func (w *worker) allocate(ctx context.Context) error {
	size := maxCount * cftdev.Float32.Size() * len(w.comms)
	for _, c := range w.comms[len(w.arenas):] {
		var a arena
		var problems [4]error
		a.symmetric.dst, problems[0] = c.Alloc(ctx, cftdev.Uint8, size)
		a.symmetric.src, problems[1] = c.Alloc(ctx, cftdev.Uint8, size)
		a.plain.dst, problems[2] = c.Device().Alloc(cftdev.Uint8, size)
		a.plain.src, problems[3] = c.Device().Alloc(cftdev.Uint8, size)
		if err := errors.Join(problems[:]...); err != nil {
			return err
		}
		w.arenas = append(w.arenas, a)
	}
	return nil
}

// trial is a call on every rank, with random inputs. Each rank must get what the collective gives it with that root.
type trial struct {
	collective plan.Collective
	root       func(rank int) int
	shape      shape
	seed       uint64
	enqueue    func(comm *collectives.Comm, s *cftdev.Stream, dst, src cftdev.Buffer) error
}

func (w *worker) check(ctx context.Context, c call, seed uint64) error {
	root := len(w.comms) - 1
	return w.try(ctx, trial{
		collective: c.collective, root: func(int) int { return root }, shape: c.shape, seed: seed,
		enqueue: func(comm *collectives.Comm, s *cftdev.Stream, dst, src cftdev.Buffer) error {
			return comm.Collective(s, c.collective, dst, src, collectives.Sum, root,
				collectives.WithAlgorithm(c.algorithm), collectives.WithProtocol(c.protocol))
		},
	})
}

// checkSendRecv expects each rank to get what a Broadcast from the rank before it would give.
func (w *worker) checkSendRecv(ctx context.Context) error {
	ranks := len(w.comms)
	before := func(rank int) int { return (rank + ranks - 1) % ranks }
	return w.try(ctx, trial{
		collective: plan.Broadcast, root: before, shape: shapes[1], seed: math.MaxUint64,
		enqueue: func(comm *collectives.Comm, s *cftdev.Stream, dst, src cftdev.Buffer) error {
			return comm.SendRecv(s, dst, before(comm.Rank()), src, (comm.Rank()+1)%ranks)
		},
	})
}

func (w *worker) checkBarrier(ctx context.Context) error {
	return w.inTurn(
		func(rank int) error { return w.comms[rank].Barrier(w.streams[rank]) },
		func(rank int) error { return w.comms[rank].Wait(ctx, w.streams[rank]) })
}

// inTurn ends each step on all ranks before the next, so that nothing blocks behind a kernel that waits for a peer.
func (w *worker) inTurn(steps ...func(rank int) error) error {
	for _, step := range steps {
		for rank := range w.comms {
			if err := step(rank); err != nil {
				return err
			}
		}
	}
	return nil
}

func (w *worker) try(ctx context.Context, t trial) error {
	c := reference.Call{Collective: t.collective, DType: device.DType(t.shape.dtype), Ranks: len(w.comms), Count: t.shape.count}
	in, out := c.Counts()
	c.InPlace = t.shape.inPlace && in == out
	pattern := reference.Draw(c, reference.ShortPeriod, rand.New(rand.NewPCG(t.seed, 1)))
	size, buffers := c.DType.Size(), make([]bufferPair, c.Ranks)
	return w.inTurn(
		func(rank int) error {
			raw := w.arenas[rank].plain
			if t.shape.symmetric {
				raw = w.arenas[rank].symmetric
			}
			if c.InPlace {
				raw.src = raw.dst
			}
			buffers[rank] = bufferPair{raw.dst.Slice(0, out*size), raw.src.Slice(0, in*size)}
			s := (*device.Stream)(w.streams[rank])
			return errors.Join(reference.Fill(s, device.Buffer(buffers[rank].dst), reference.Poison()),
				reference.Fill(s, device.Buffer(buffers[rank].src), pattern.Inputs[rank]))
		},
		func(rank int) error {
			dst, dstErr := w.ranks[rank].WrapBuffer(buffers[rank].dst.Ptr(), t.shape.dtype, out)
			src, srcErr := w.ranks[rank].WrapBuffer(buffers[rank].src.Ptr(), t.shape.dtype, in)
			if err := errors.Join(dstErr, srcErr); err != nil {
				return err
			}
			return t.enqueue(w.comms[rank], w.streams[rank], dst, src)
		},
		func(rank int) error { return w.comms[rank].Wait(ctx, w.streams[rank]) },
		func(rank int) error {
			got := make([]byte, out*size)
			if err := cftdev.Download(w.streams[rank], got, buffers[rank].dst); err != nil {
				return err
			}
			pattern.Root = t.root(rank)
			return exercise.Compare(rank, got, pattern.Output(rank, 0, len(got)))
		})
}
