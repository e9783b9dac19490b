package trainer

import (
	"context"
	_ "embed"
	"errors"
	"math"
	"slices"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/examples/internal/lm"
)

//go:embed train.cu
var kernels string

var source = cftdev.Source{Name: "train.cu", Text: kernels, Headers: lm.Headers}

const (
	beta1, beta2 = float32(0.9), float32(0.99)
	decay        = float32(0.01)
	channels     = 4 // the optimiser's CTAs
)

// rank is what one rank keeps on its device. The passes run on the queue's stream, and the optimiser beside them.
type rank struct {
	*lm.Queue
	lm.Shape
	job  *Job
	comm *collectives.Comm
	step int

	side        *cftdev.Stream
	event       *cftdev.Event
	reservation *collectives.Reservation
	adamw       *cftdev.Kernel

	state           cftdev.Buffer // as in a checkpoint; only its weights are kept up to date
	w, dw           lm.Tensors[cftdev.Buffer]
	moments         [2][]cftdev.Buffer // AdamW's means and variances: this rank's share of each layer
	tokens, targets cftdev.Buffer

	x, normed                   []cftdev.Buffer // for each block, and then for the head
	hidden, active              []cftdev.Buffer // for each block
	logits, losses, loss        cftdev.Buffer
	dx, dNormed, dHidden, whole cftdev.Buffer
}

func newRank(ctx context.Context, comm *collectives.Comm, job *Job, s lm.Shape) (*rank, error) {
	q, err := lm.NewQueue(ctx, comm, source)
	if err != nil {
		return nil, err
	}
	r := &rank{Queue: q, Shape: s, job: job, comm: comm}
	r.side, err = comm.Device().NewStream()
	q.Keep(err)
	r.event, err = comm.Device().NewEvent()
	q.Keep(err)
	r.reservation, err = comm.Reserve(ctx, collectives.Needs{Channels: channels})
	q.Keep(err)
	r.adamw, err = q.Program.Kernel("adamw")
	q.Keep(err)

	r.state, r.whole = q.Floats(3*s.Parameters()), q.Floats(s.Parameters()+comm.Size())
	r.w, r.dw = lm.Split(s, r.state.Slice), lm.Split(s, q.Floats(s.Parameters()).Slice)
	for i := range r.moments {
		for _, layer := range r.w.Layers {
			r.moments[i] = append(r.moments[i], q.Floats((layer.Len()+comm.Size()-1)/comm.Size()))
		}
	}
	from, to := lm.Share(comm, job.Batch)
	rows := to - from
	r.tokens, r.targets = q.Alloc(cftdev.Uint8, rows*s.Context), q.Alloc(cftdev.Uint8, rows)
	for range s.Blocks + 1 {
		r.x, r.normed = append(r.x, q.Floats(rows*s.Width)), append(r.normed, q.Floats(rows*s.Width))
	}
	for range s.Blocks {
		r.hidden, r.active = append(r.hidden, q.Floats(rows*s.Hidden)), append(r.active, q.Floats(rows*s.Hidden))
	}
	r.logits, r.losses, r.loss = q.Floats(rows*lm.Vocabulary), q.Floats(rows), q.Floats(1)
	r.dx, r.dNormed, r.dHidden = q.Floats(rows*s.Width), q.Floats(rows*s.Width), q.Floats(rows*s.Hidden)
	if q.Err != nil {
		return nil, errors.Join(q.Err, r.close())
	}
	return r, nil
}

// close does not release the reservation, which the communicator does when it closes.
func (r *rank) close() error { return errors.Join(r.side.Close(), r.event.Close(), r.Close()) }

// train takes one step, and returns the global batch's mean loss before it.
func (r *rank) train(ctx context.Context) (float32, error) {
	r.step++
	from, to := lm.Share(r.comm, r.job.Batch)
	tokens, targets, err := r.job.Text.batch(r.step, from, to, r.Context)
	if err != nil {
		return 0, err
	}
	r.Keep(cftdev.Upload(r.Stream, r.tokens, tokens))
	r.Keep(cftdev.Upload(r.Stream, r.targets, targets))
	r.forward()
	r.backward()
	r.follow(r.Stream, r.side) // The next step needs the new weights.
	r.Keep(r.comm.AllReduce(r.Stream, r.loss, r.loss, collectives.Sum))
	loss := make([]float32, 1)
	err = fetch(ctx, r, loss, r.loss)
	return loss[0], err
}

func (r *rank) forward() {
	r.Embed(r.Shape, r.x[0], r.w.Embedding, r.tokens)
	for i, w := range r.w.Blocks {
		r.Norm(r.normed[i], r.x[i], w.Gain)
		r.Multiply(r.hidden[i], lm.Rows(r.normed[i], r.Width), lm.Rows(w.Up, r.Width).T())
		r.Silu(r.active[i], r.hidden[i])
		r.Keep(cftdev.Copy(r.Stream, r.x[i+1], r.x[i]))
		r.MultiplyAdd(r.x[i+1], lm.Rows(r.active[i], r.Hidden), lm.Rows(w.Down, r.Width))
	}
	r.Norm(r.normed[r.Blocks], r.x[r.Blocks], r.w.Gain)
	r.Multiply(r.logits, lm.Rows(r.normed[r.Blocks], r.Width), lm.Rows(r.w.Head, r.Width).T())
	// Rows are weighted by the global batch, so the ranks' gradients only need adding, however it is divided.
	r.Run("cross_entropy", r.logits.Len(), r.losses, r.logits, r.targets, 1/float32(r.job.Batch))
	r.Run("sum_rows", 1, r.loss, r.losses)
}

// backward hands each layer to the optimiser as soon as it is done with that layer's weights.
func (r *rank) backward() {
	r.backThroughNorm(r.Blocks, lm.Rows(r.logits, lm.Vocabulary), r.w.Head, r.dw.Head, r.w.Gain, r.dw.Gain)
	r.optimise(r.Blocks + 1)
	for i, w := range slices.Backward(r.w.Blocks) {
		dw, dx := r.dw.Blocks[i], lm.Rows(r.dx, r.Width)
		r.Multiply(dw.Down, lm.Rows(r.active[i], r.Hidden).T(), dx)
		r.Multiply(r.dHidden, dx, lm.Rows(w.Down, r.Width).T())
		r.Run("silu_backward", r.dHidden.Len(), r.dHidden, r.hidden[i])
		r.backThroughNorm(i, lm.Rows(r.dHidden, r.Hidden), w.Up, dw.Up, w.Gain, dw.Gain)
		r.optimise(i + 1)
	}
	r.Run("embed_backward", r.Context*r.Width, r.dw.Embedding, r.dx, r.tokens, r.Context, r.Width)
	r.optimise(0)
}

// backThroughNorm goes back through y = rmsnorm(x[i]) · matrixᵀ. The head sets dx, and a block adds to it.
func (r *rank) backThroughNorm(i int, dy lm.Matrix, matrix, dMatrix, gain, dGain cftdev.Buffer) {
	r.Multiply(dMatrix, dy.T(), lm.Rows(r.normed[i], r.Width))
	r.Multiply(r.dNormed, dy, lm.Rows(matrix, r.Width))
	r.Run("norm_backward", r.dx.Len(), r.dx, r.dNormed, r.x[i], gain, lm.Epsilon, i < r.Blocks)
	r.Run("sum_rows", r.Width, dGain, r.dNormed)
}

// optimise updates one layer, a bucket, on the side stream while the backward pass goes on.
func (r *rank) optimise(layer int) {
	if r.follow(r.side, r.Stream); r.Err != nil {
		return
	}
	peers := r.reservation.Context()
	grid := cftdev.Grid{Threads: r.Threads, SharedBytes: peers.CollectiveBytes(r.Threads)}
	grid.CTAs = min(channels, r.adamw.MaxCTAs(grid.Threads, grid.SharedBytes))
	bias := func(beta float32) float32 { return float32(1 - math.Pow(float64(beta), float64(r.step))) }
	r.Keep(r.adamw.Launch(r.side, grid, peers, r.w.Layers[layer], r.dw.Layers[layer], r.moments[0][layer], r.moments[1][layer],
		r.job.Rate, decay, beta1, beta2, bias(beta1), bias(beta2)))
}

// follow makes later work on s wait for what is now queued on leader.
func (r *rank) follow(s, leader *cftdev.Stream) {
	r.Keep(leader.Record(r.event))
	r.Keep(s.WaitEvent(r.event))
}

// fetch downloads src, if all the work before it succeeded.
func fetch[T cftdev.Element](ctx context.Context, r *rank, dst []T, src cftdev.Buffer) error {
	if r.Err == nil {
		r.Keep(r.comm.Wait(ctx, r.Stream))
	}
	if r.Err != nil {
		return r.Err
	}
	return cftdev.Download(r.Stream, dst, src)
}
