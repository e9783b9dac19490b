package transformer

import (
	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/examples/internal/lm"
)

// Calls says how the ranks' parts are added up. Only Fused serves requests.
type Calls int

const (
	// Fused makes one AllReduceRMSNorm.
	Fused Calls = iota
	// Separate makes an AllReduce, and then a kernel adds the residual and normalises.
	Separate
	// Omitted runs only that kernel, and makes no other collective either, so its tokens are wrong.
	Omitted
)

// tileRows is the number of rows in each of the experts' products.
const tileRows = 16

// front returns the first rows of a buffer.
func front(b cftdev.Buffer, rows, width int) cftdev.Buffer { return b.Slice(0, rows*width) }

// forward queues one step of n rows. Each block reads normed, and leaves this rank's part of its output in partial.
func (s *shard) forward(n int) error {
	s.zero(front(s.residual, n, s.Width))
	s.Run("embed", n*s.Width, front(s.partial, n, s.Width), s.history, s.embedding, s.rows, s.tokens.from, s.Width, s.sizes.Context)
	for i := range s.layers {
		l := &s.layers[i]
		s.addAndNormalise(n, l.attentionNorm)
		s.attention(n, l)
		s.addAndNormalise(n, l.mlpNorm)
		if s.IsSparse(i) {
			s.mixture(n, l)
		} else {
			s.mlp(n, l)
		}
	}
	s.addAndNormalise(n, s.lastNorm)
	s.sample(n)
	return s.Err
}

// addAndNormalise adds every rank's partial to the residual, and sets normed to its norm.
func (s *shard) addAndNormalise(n int, weight cftdev.Buffer) {
	normed, partial, residual := front(s.normed, n, s.Width), front(s.partial, n, s.Width), front(s.residual, n, s.Width)
	if s.calls == Fused {
		norm := collectives.RMSNorm{Residual: residual, Weight: weight, Epsilon: s.Epsilon}
		s.Keep(s.comm.AllReduceRMSNorm(s.Stream, normed, partial, norm, s.limit))
		return
	}
	if s.calls == Separate {
		s.Keep(s.comm.AllReduce(s.Stream, partial, partial, collectives.Sum, s.limit))
	}
	s.runCTAs("add_norm", n, 512, normed, residual, partial, weight, s.Epsilon)
}

func (s *shard) attention(n int, l *layer) {
	heads, kvHeads, width := s.heads.len(), s.kvHeads.len(), s.heads.len()*s.HeadWidth
	if heads == 0 {
		s.zero(front(s.partial, n, s.Width))
		return
	}
	qkv, attended := front(s.qkv, n, s.qkvWidth()), front(s.attended, n, width)
	s.multiply(qkv, front(s.normed, n, s.Width), l.qkv, s.Width)
	s.Run("rotate", 32*qkv.Len()/s.HeadWidth, qkv, l.cache, l.bias, l.qNorm, l.kNorm, s.angles, s.rows,
		heads, kvHeads, s.HeadWidth, s.sizes.Context, s.Epsilon)
	s.runCTAs("attend", n*heads, 128, attended, qkv, l.cache, s.rows,
		heads, kvHeads, s.HeadWidth, s.sizes.Context, s.group(), s.heads.from%s.group())
	s.multiply(front(s.partial, n, s.Width), attended, l.out, width)
}

func (s *shard) mlp(n int, l *layer) {
	units := s.units.len()
	if units == 0 {
		s.zero(front(s.partial, n, s.Width))
		return
	}
	gated, active := front(s.gated, n, 2*units), front(s.active, n, units)
	s.multiply(gated, front(s.normed, n, s.Width), l.gateUp, s.Width)
	s.Run("swiglu", active.Len()/8, active, gated, units)
	s.multiply(front(s.partial, n, s.Width), active, l.down, units)
}

// mixture sends this rank's share of the rows to their experts. The other rows of partial are zero, so the next
// sum gives every rank all of them.
func (s *shard) mixture(n int, l *layer) {
	from, to := lm.Share(s.comm, n)
	own := to - from
	tokens := collectives.Tokens{
		Data: s.normed.Slice(from*s.Width, to*s.Width), Experts: front(s.chosen, own, s.TopK), Weights: front(s.shares, own, s.TopK),
	}
	if own > 0 {
		scores := front(s.routing, own, s.Experts)
		s.multiply(scores, tokens.Data, l.router, s.Width)
		s.Run("route", 32*own, tokens.Experts, tokens.Weights, scores, s.Experts, s.TopK, s.Renormalise)
	}
	s.zero(front(s.partial, n, s.Width))

	rows, units := s.tiles(n)*tileRows, s.ExpertUnits
	x, gated, active := front(s.expertIn, rows, s.Width), front(s.expertGated, rows, 2*units), front(s.expertActive, rows, units)
	if s.calls != Omitted {
		s.Keep(s.router.Dispatch(s.Stream, collectives.Rows{Data: x, Counts: s.counts, Offsets: s.offsets}, tokens, s.limit))
	}
	if rows > 0 {
		s.multiplyTiles(gated, x, l.gateUp, 2*units, s.Width)
		s.Run("swiglu", active.Len()/8, active, gated, units)
		s.multiplyTiles(x, active, l.down, s.Width, units)
	}
	if s.calls != Omitted {
		s.Keep(s.router.Combine(s.Stream, s.partial.Slice(from*s.Width, to*s.Width), x, cftdev.Buffer{}, s.limit))
	}
}

// tiles returns the most that this rank's experts can need for n tokens. Each expert may leave one partly empty.
func (s *shard) tiles(n int) int {
	rows := n * min(s.TopK, s.experts.len())
	return min(rows, rows/tileRows+s.experts.len())
}

// sample computes this rank's share of the logits for each sequence's last row. Rank 0 gathers them and draws.
func (s *shard) sample(n int) {
	n = min(n, s.sizes.Batch)
	picked, logits := front(s.picked, n, s.Width), front(s.logits, n, s.tokenShare)
	s.Run("pick_rows", picked.Len(), picked, s.normed, s.lasts, s.Width)
	s.multiply(logits, picked, s.head, s.Width)
	var all cftdev.Buffer
	if s.comm.Rank() == 0 {
		all = front(s.allLogits, s.comm.Size(), logits.Len())
	}
	if s.calls != Omitted {
		s.Keep(s.comm.Gather(s.Stream, all, logits, 0, s.limit))
	}
	if s.comm.Rank() == 0 {
		s.runCTAs("sample", n, 1024, s.next.Slice(0, n), s.scores, all, s.settings, s.lasts, s.rows, s.history,
			s.Vocabulary, s.tokenShare, s.sizes.Context)
	}
}

func (s *shard) zero(b cftdev.Buffer) { s.Run("zero", b.Len(), b) }

// runCTAs launches a kernel whose CTAs each work on one thing, with the shared memory that attend needs.
func (s *shard) runCTAs(name string, things, threads int, args ...any) {
	grid := cftdev.Grid{CTAs: things, Threads: threads}
	if !s.comm.Device().Info().GPU {
		grid = cftdev.Grid{CTAs: min(things, 2), Threads: s.Threads}
	}
	grid.SharedBytes = 128 + 4*(2*s.HeadWidth+9*grid.Threads)
	s.Launch(name, grid, args...)
}
