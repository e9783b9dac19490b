package trainer

import (
	"context"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/examples/internal/lm"
)

// restore gives every rank the newest checkpoint that any has. After a failure some may be a checkpoint behind, and a replacement may have none.
func (r *rank) restore(ctx context.Context, own *lm.Checkpoint) error {
	ranks := r.comm.Size()
	bid, bids := []int64{int64(own.Step*ranks + r.comm.Rank())}, r.Alloc(cftdev.Int64, 1)
	r.Keep(cftdev.Upload(r.Stream, bids, bid))
	r.Keep(r.comm.AllReduce(r.Stream, bids, bids, collectives.Max))
	if err := fetch(ctx, r, bid, bids); err != nil {
		return err
	}
	r.step = int(bid[0]) / ranks
	r.Keep(cftdev.Upload(r.Stream, r.state, own.State))
	r.Keep(r.comm.Broadcast(r.Stream, r.state, r.state, int(bid[0])%ranks))
	r.eachMoment(func(layer, share cftdev.Buffer) {
		from := min(r.comm.Rank()*share.Len(), layer.Len())
		to := min(from+share.Len(), layer.Len())
		r.Keep(cftdev.Copy(r.Stream, share.Slice(0, to-from), layer.Slice(from, to)))
	})
	return r.Err
}

// checkpoint gathers the optimiser's shares, so that every rank has all that it takes to go on.
func (r *rank) checkpoint(ctx context.Context) (*lm.Checkpoint, error) {
	r.eachMoment(func(layer, share cftdev.Buffer) {
		r.Keep(r.comm.AllGather(r.Stream, r.whole.Slice(0, r.comm.Size()*share.Len()), share))
		r.Keep(cftdev.Copy(r.Stream, layer, r.whole.Slice(0, layer.Len())))
	})
	c := lm.NewCheckpoint(r.Shape)
	c.Step = r.step
	return c, fetch(ctx, r, c.State, r.state)
}

// eachMoment visits each layer's means and variances in r.state, with this rank's share of them.
func (r *rank) eachMoment(visit func(layer, share cftdev.Buffer)) {
	for i, shares := range r.moments {
		all := r.state.Slice((i+1)*r.Parameters(), (i+2)*r.Parameters())
		for j, layer := range lm.Split(r.Shape, all.Slice).Layers {
			visit(layer, shares[j])
		}
	}
}
