package main

import (
	"context"
	_ "embed"
	"math/rand/v2"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/examples/internal/lm"
)

//go:embed mesh.cu
var kernels string

var source = cftdev.Source{Name: "mesh.cu", Text: kernels, Headers: lm.Headers}

const (
	layers, width      = 4, 16
	microBatches, rows = 4, 8 // rows of each, over all shards
	rate               = float32(2)
)

// rank is one point of the mesh. Its rank in pipeline is its stage, and that in peers is its shard.
type rank struct {
	*lm.Queue
	world, pipeline, peers *collectives.Comm

	shard, dShard cftdev.Buffer // the rank's part of the stage's weights
	w, dw         cftdev.Buffer // all of them
	// x and dx have each micro-batch's input to each layer, and then its output.
	x, dx             [microBatches][]cftdev.Buffer
	targets           [microBatches]cftdev.Buffer
	zeros, loss, mean cftdev.Buffer
}

// newRank returns a rank that can abort, even with an error.
func newRank(ctx context.Context, world *collectives.Comm, stage, shard int) (r *rank, err error) {
	r = &rank{world: world}
	// Loading a kernel waits for the GPU's running ones. No rank gets past SplitByColor before all have loaded theirs.
	if r.Queue, err = lm.NewQueue(ctx, world, source); err != nil {
		return r, err
	}
	if r.pipeline, err = world.SplitByColor(ctx, shard, stage, collectives.WithName("pipeline")); err != nil {
		return r, err
	}
	if r.peers, err = world.SplitByColor(ctx, stage, shard, collectives.WithName("shards")); err != nil {
		return r, err
	}
	own := part(r.pipeline, noise(0, layers*width*width, 0.4))
	r.shard, r.dShard = r.upload(part(r.peers, own)), r.Floats(len(own)/r.peers.Size())
	r.w, r.dw = r.Floats(len(own)), r.Floats(len(own))
	r.zeros, r.loss, r.mean = r.upload(make([]float32, len(own))), r.Floats(1), r.Floats(1)
	for m := range uint64(microBatches) {
		input := part(r.peers, noise(1+m, rows*width, 1))
		r.targets[m] = r.upload(part(r.peers, noise(100+m, rows*width, 0.5)))
		for range 1 + layers/r.pipeline.Size() {
			r.x[m], r.dx[m] = append(r.x[m], r.upload(input)), append(r.dx[m], r.Floats(len(input)))
		}
	}
	return r, r.Err
}

// train captures one step, with the calls of all three communicators, and replays it.
func (r *rank) train(ctx context.Context) ([]float32, error) {
	graph, err := r.Stream.Capture(r.step)
	losses := make([]float32, steps)
	for i := 0; i < steps && err == nil; i++ {
		if err = graph.Launch(r.Stream); err == nil {
			err = r.world.Wait(ctx, r.Stream) // It returns a failure of the other two as well.
		}
		if err == nil {
			err = cftdev.Download(r.Stream, losses[i:i+1], r.mean)
		}
	}
	return losses, err
}

// step runs the micro-batches one forward, one backward. A stage's backward passes lag by the number of stages after it.
func (r *rank) step() error {
	r.Keep(cftdev.Copy(r.Stream, r.dw, r.zeros))
	r.Keep(cftdev.Copy(r.Stream, r.loss, r.zeros.Slice(0, 1)))
	r.Keep(r.peers.AllGather(r.Stream, r.w, r.shard))
	stage, out := r.pipeline.Rank(), len(r.x[0])-1
	lag := r.pipeline.Size() - 1 - stage
	for f := range microBatches + lag + 1 {
		b := f - lag
		r.trade(stage-1, at(&r.x, f, 0), at(&r.dx, b-1, 0))
		if f < microBatches {
			r.forward(f)
		}
		r.trade(stage+1, at(&r.dx, b, out), at(&r.x, f, out))
		if b >= 0 && b < microBatches {
			r.backward(b)
		}
	}
	r.Keep(r.peers.ReduceScatter(r.Stream, r.dShard, r.dw, collectives.Sum))
	r.Run("descend", r.shard.Len(), r.shard, r.dShard, rate)
	r.Keep(r.world.AllReduce(r.Stream, r.mean, r.loss, collectives.Sum))
	return r.Err
}

// trade receives from a stage and sends to it, as far as it and the buffers exist. Both go in one call, since a
// Send ends only once its Recv has begun.
func (r *rank) trade(stage int, dst, src *cftdev.Buffer) {
	switch {
	case stage < 0 || stage >= r.pipeline.Size():
	case dst != nil && src != nil:
		r.Keep(r.pipeline.SendRecv(r.Stream, *dst, stage, *src, stage))
	case dst != nil:
		r.Keep(r.pipeline.Recv(r.Stream, *dst, stage))
	case src != nil:
		r.Keep(r.pipeline.Send(r.Stream, *src, stage))
	}
}

func (r *rank) forward(m int) {
	x, out := r.x[m], len(r.x[m])-1
	for i := range out {
		r.Multiply(x[i+1], lm.Rows(x[i], width), lm.Rows(layer(r.w, i), width).T())
		r.Run("activate", x[i+1].Len(), x[i+1])
	}
	if r.pipeline.Rank() == r.pipeline.Size()-1 {
		r.Run("squared_error", x[out].Len(), r.loss, r.dx[m][out], x[out], r.targets[m], 1/float32(microBatches*rows*width))
	}
}

func (r *rank) backward(m int) {
	x, dx := r.x[m], r.dx[m]
	for i := len(x) - 2; i >= 0; i-- {
		r.Run("activate_backward", x[i+1].Len(), dx[i+1], x[i+1])
		r.MultiplyAdd(layer(r.dw, i), lm.Rows(dx[i+1], width).T(), lm.Rows(x[i], width))
		r.Multiply(dx[i], lm.Rows(dx[i+1], width), lm.Rows(layer(r.w, i), width))
	}
}

func (r *rank) abort(cause error) {
	for _, c := range []*collectives.Comm{r.world, r.pipeline, r.peers} {
		c.Abort(cause)
	}
}

func (r *rank) upload(values []float32) cftdev.Buffer {
	b := r.Floats(len(values))
	r.Keep(cftdev.Upload(r.Stream, b, values))
	return b
}

// at returns a micro-batch's buffer for a layer, or nil if there is no such micro-batch.
func at(buffers *[microBatches][]cftdev.Buffer, m, layer int) *cftdev.Buffer {
	if m < 0 || m >= microBatches {
		return nil
	}
	return &buffers[m][layer]
}

func layer(weights cftdev.Buffer, i int) cftdev.Buffer {
	return weights.Slice(i*width*width, (i+1)*width*width)
}

// part returns a rank's share of the values.
func part(c *collectives.Comm, values []float32) []float32 {
	from, to := lm.Share(c, len(values))
	return values[from:to]
}

// noise is the same on every rank.
func noise(seed uint64, n int, amplitude float32) []float32 {
	random, values := rand.New(rand.NewPCG(seed, 0)), make([]float32, n)
	for i := range values {
		values[i] = amplitude * (2*random.Float32() - 1)
	}
	return values
}
