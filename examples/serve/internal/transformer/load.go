package transformer

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/examples/internal/lm"
	"github.com/weft-gpu/weft/examples/serve/internal/cublas"
	"github.com/weft-gpu/weft/examples/serve/internal/hf"
)

const embeddingName, headName = "model.embed_tokens.weight", "lm_head.weight"

//go:embed *.cuh
var headers embed.FS

var source = cftdev.Source{Name: "transformer.cu", Headers: headers, Text: `
#include "experts.cuh"
#include "forward.cuh"
#include "measure.cuh"
#include "multiply.cuh"
#include "sample.cuh"
`}

// load allocates and fills every shard. What can be refused quickly is, before any weight is read.
func (e *Engine) load(ctx context.Context, open func() (*hf.Weights, error)) (err error) {
	if err := e.checkMemory(); err != nil {
		return err
	}
	for _, s := range e.shards {
		if err := s.allocate(ctx); errors.Is(err, cftdev.ErrOutOfMemory) {
			return fmt.Errorf("%w; %s", err, lessMemory)
		} else if err != nil {
			return err
		}
	}
	// Streams are dealt to the GPU's queues as they are made, so any that cuBLAS makes come after all of the ranks'.
	for _, s := range e.shards {
		if err := e.openCuBLAS(s); err != nil {
			return err
		}
	}
	var weights *hf.Weights
	if open != nil {
		if weights, err = open(); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, weights.Close()) }()
		if err := e.checkTensors(weights.Tensors); err != nil {
			return err
		}
	}
	for _, s := range e.shards {
		if err := s.fill(ctx, weights); err != nil {
			return err
		}
	}
	return nil
}

const lessMemory = "lower -batch or -context, or use more GPUs"

func (e *Engine) checkMemory() error {
	weights, rest := map[string]int{}, map[string]int{}
	for _, s := range e.shards {
		for _, a := range s.wanted {
			if id := s.comm.Device().Info().ID; a.pieces != nil {
				weights[id] += a.length * a.dtype.Size()
			} else {
				rest[id] += a.length * a.dtype.Size()
			}
		}
	}
	gib := func(bytes int) float64 { return float64(bytes) / (1 << 30) }
	for _, s := range e.shards {
		if d := s.comm.Device().Info(); weights[d.ID]+rest[d.ID] > int(d.MemoryBytes) {
			return fmt.Errorf("%w: %s has %.1f GiB, and its ranks need %.1f for weights and %.1f for the cache and the steps; %s",
				cftdev.ErrOutOfMemory, d.ID, gib(int(d.MemoryBytes)), gib(weights[d.ID]), gib(rest[d.ID]), lessMemory)
		}
	}
	return nil
}

// checkTensors requires the tensors that config.json implies, and no others: one that is not used would change the output.
func (e *Engine) checkTensors(tensors map[string]hf.Tensor) error {
	unused := maps.Clone(tensors)
	for _, s := range e.shards {
		for _, a := range s.wanted {
			for _, p := range a.pieces {
				switch t, ok := tensors[p.name]; {
				case !ok:
					return fmt.Errorf("the weights lack %s", p.name)
				case t.Rows != p.height || t.Columns != p.width:
					return fmt.Errorf("%s is %d x %d, and config.json implies %d x %d", p.name, t.Rows, t.Columns, p.height, p.width)
				}
				delete(unused, p.name)
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(unused)) {
		// Some files repeat a tied embedding, and old ones hold frequencies that transformers also computes afresh.
		if name == headName && unused[name].Equal(tensors[embeddingName]) || strings.HasSuffix(name, ".rotary_emb.inv_freq") {
			continue
		}
		return fmt.Errorf("the weights have %.80q, for which config.json has no place", name)
	}
	return nil
}

func (s *shard) allocate(ctx context.Context) error {
	q, err := lm.NewQueue(ctx, s.comm, source)
	if err != nil {
		return err
	}
	s.Queue = q
	s.Keep(q.Stream.SetOverlap(true)) // cuBLAS's kernels let the next one start early.
	for _, a := range s.wanted {
		*a.into = s.Alloc(a.dtype, a.length)
	}
	if s.Tied {
		s.head = s.embedding
	}
	// Peers reach symmetric memory in place, so a large fused call copies nothing.
	for _, into := range []*cftdev.Buffer{&s.partial, &s.residual} {
		*into, err = s.comm.Alloc(ctx, cftdev.BFloat16, s.sizes.Chunk*s.Width)
		s.Keep(err)
	}
	if s.Experts > 0 {
		s.router, err = s.comm.NewRouter(ctx, collectives.Mixture{
			Experts: s.Experts, TopK: s.TopK, Hidden: s.Width, MaxTokens: ceilDiv(s.sizes.Chunk, s.comm.Size()),
			DType: cftdev.BFloat16, Align: tileRows,
		})
		s.Keep(err)
	}
	s.products = plain{q}
	return s.Err
}

// openCuBLAS tells it to plan for twice the rank's share of the GPU. A product that expects all of it would take turns with
// those of the other ranks there. With only its share, multiprocessors are idle once the first ranks are done.
func (e *Engine) openCuBLAS(s *shard) error {
	info := s.comm.Device().Info()
	if !info.GPU {
		return nil
	}
	handle, err := cublas.Open(s.comm.Device(), s.Stream, s.workspace, 2*info.Multiprocessors/max(e.sharing[info.ID], 2))
	if err == nil {
		s.products = handle
	}
	return err
}

func (s *shard) fill(ctx context.Context, weights *hf.Weights) error {
	frequencies, angles := s.Frequencies(), make([]float32, 0, s.angles.Len())
	for position := range s.sizes.Context {
		for _, frequency := range frequencies {
			sin, cos := math.Sincos(float64(float32(position) * frequency)) // transformers too rounds the angle to float32.
			angles = append(angles, float32(cos), float32(sin))
		}
	}
	s.Keep(cftdev.Upload(s.Stream, s.angles, angles))
	for i, a := range s.wanted {
		if weights == nil && a.dtype == cftdev.BFloat16 {
			s.Run("noise", a.length, *a.into, i)
		} else if weights != nil && a.length > 0 && a.pieces != nil && s.Err == nil {
			s.upload(a, weights.Tensors)
			s.Keep(s.Stream.Sync(ctx)) // Waiting keeps only one buffer's worth on the host.
		}
	}
	s.Keep(s.Stream.Sync(ctx))
	return s.Err
}

func (s *shard) upload(a allocation, tensors map[string]hf.Tensor) {
	values := make([]uint16, a.length)
	rest := values
	for _, p := range a.pieces {
		t := tensors[p.name]
		for row := p.rows.from; row < p.rows.to; row++ {
			if !t.ReadRow(rest[:p.columns.len()], row, p.columns.from) {
				s.Keep(fmt.Errorf("the weights are damaged: row %d of %s has a value that is not finite", row, p.name))
				return
			}
			rest = rest[p.columns.len():]
		}
	}
	s.Keep(cftdev.Upload(s.Stream, *a.into, values))
}
