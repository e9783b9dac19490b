package transformer

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/examples/internal/lm/lmtest"
	"github.com/weft-gpu/weft/examples/serve/internal/cublas"
	"github.com/weft-gpu/weft/examples/serve/internal/hf"
	"github.com/weft-gpu/weft/examples/serve/internal/servetest"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

var greedy = Sampling{TopP: 1, Penalty: 1}

// On a GPU a step takes milliseconds, so a deadlock need not take the default timeout to show.
func testRanks(t *testing.T, n int) []*collectives.Comm {
	device := testdev.Shared(t)
	if device.Info().GPU {
		return lmtest.Ranks(t, device, n, collectives.WithTimeout(10*time.Second))
	}
	return lmtest.Ranks(t, device, n)
}

func tryEngine(t *testing.T, comms []*collectives.Comm, folder *hf.Folder, sizes Sizes) (*Engine, error) {
	config, err := folder.Config(t.Context())
	require.NoError(t, err)
	return New(t.Context(), comms, config, sizes, func() (*hf.Weights, error) { return folder.Weights(t.Context()) })
}

func testEngine(t *testing.T, comms []*collectives.Comm, m servetest.Model) *Engine {
	e, err := tryEngine(t, comms, m.Folder, Sizes{Batch: 3, Chunk: 24, Context: len(m.Tokens)})
	servetest.Require(t, err)
	t.Cleanup(func() { require.NoError(t, e.Close()) })
	return e
}

// logitsOf returns those of each part of the step that has just run.
func logitsOf(t *testing.T, e *Engine, parts []Part) [][]float32 {
	s := e.shards[0]
	rows, _, _, err := s.describe(parts)
	require.NoError(t, err)
	sequences := min(len(rows)/3, s.sizes.Batch)
	all := make([]float32, len(e.shards)*sequences*s.tokenShare)
	require.NoError(t, cftdev.Download(s.Stream, all, s.allLogits.Slice(0, len(all))))
	logits := make([][]float32, len(parts))
	for i := range logits {
		for rank := range e.shards {
			logits[i] = append(logits[i], all[(rank*sequences+i)*s.tokenShare:][:s.tokenShare]...)
		}
		logits[i] = logits[i][:s.Vocabulary]
	}
	return logits
}

// compare runs a model's first tokens one at a time. Beside them a slot first holds other tokens, and then takes the same
// ones in chunks. The errors must be of the size of those that transformers itself makes in bfloat16.
func compare(t *testing.T, e *Engine, m servetest.Model, tokens int, step func([]Part) ([]int32, error)) {
	var squares, worst float64
	count, chunked := 0, 0
	for position := range tokens {
		parts := []Part{{Slot: 2, Tokens: m.Tokens[:position+1], From: position, Sampling: greedy}}
		if position == 0 {
			parts = append(parts, Part{Tokens: m.Tokens[3:8], Sampling: greedy})
		} else if chunked < tokens {
			to := min(chunked+[]int{23, 2, 11}[position%3], tokens)
			parts, chunked = slices.Insert(parts, 0, Part{Tokens: m.Tokens[:to], From: chunked, Sampling: greedy}), to
		}
		next, err := step(parts)
		require.NoError(t, err)
		for i, logits := range logitsOf(t, e, parts) {
			require.Equal(t, slices.Index(logits, slices.Max(logits)), int(next[i]))
			if position == 0 && i == 1 {
				continue
			}
			last := len(parts[i].Tokens) - 1
			for j, want := range m.Logits[last] {
				off := math.Abs(float64(logits[last%m.Stride+j*m.Stride]) - want)
				squares, worst, count = squares+off*off, max(worst, off), count+1
			}
		}
	}
	rms := math.Sqrt(squares / float64(count))
	t.Logf("%d logits: RMS error %.4f, worst %.4f; transformers in bfloat16 has %.4f and %.4f", count, rms, worst, m.RMS, m.Worst)
	assert.Less(t, rms, 2*m.RMS)
	assert.Less(t, worst, 3*m.Worst)
}

// With 3 ranks a group of heads is split. With 8, some ranks have no heads, no units or no experts.
func TestLogitsMatchTransformers(t *testing.T) {
	for _, ranks := range []int{1, 2, 3, 8} {
		t.Run(fmt.Sprint(ranks, " ranks"), func(t *testing.T) {
			comms := testRanks(t, ranks)
			for _, m := range servetest.Models(t) {
				t.Run(m.Name, func(t *testing.T) {
					e := testEngine(t, comms, m)
					compare(t, e, m, len(m.Tokens), e.Step)
				})
			}
		})
	}
}

func TestSeparateCallsMatchAndOmittedOnesAreNotMade(t *testing.T) {
	m, comms := servetest.Tiny(t, "llama3"), testRanks(t, 3)
	e := testEngine(t, comms, m)
	require.NoError(t, e.Capture(Separate))
	compare(t, e, m, len(m.Tokens), e.Step)

	for calls, want := range map[Calls]int{Fused: 6, Separate: 6, Omitted: 0} {
		require.NoError(t, e.Capture(calls))
		before := callsOf(comms[1])
		_, err := e.Step([]Part{{Tokens: m.Tokens[:1], Sampling: greedy}})
		require.NoError(t, err)
		assert.Equal(t, want, callsOf(comms[1])-before, "two for each layer, one for the embedding and one for the logits")
	}
}

func callsOf(comm *collectives.Comm) (calls int) {
	for _, usage := range comm.Stats().Operations {
		calls += int(usage.Calls)
	}
	return calls
}

// atOnce lets the stand-in, which knows no streams, see the work that was queued before it.
type atOnce struct {
	*cublas.Handle
	stream *cftdev.Stream
}

func (a atOnce) Multiply(y, x, w cftdev.Buffer, depth int) error {
	return errors.Join(a.stream.Sync(context.Background()), a.Handle.Multiply(y, x, w, depth))
}

func (a atOnce) MultiplyEach(y, x, w cftdev.Buffer, rows, columns, depth int) error {
	return errors.Join(a.stream.Sync(context.Background()), a.Handle.MultiplyEach(y, x, w, rows, columns, depth))
}

func TestLogitsMatchThroughAStandInForCuBLAS(t *testing.T) {
	device := testdev.Shared(t)
	if device.Info().GPU {
		t.Skip("the other tests use the real one")
	}
	servetest.StandInForCuBLAS(t)
	m := servetest.Tiny(t, "mixed")
	e := testEngine(t, lmtest.Ranks(t, device, 3), m)
	for _, s := range e.shards {
		handle, err := cublas.Open(device, s.Stream, s.Alloc(cftdev.Uint8, 1<<16), 0)
		require.NoError(t, err)
		s.products = atOnce{handle, s.Stream}
	}
	compare(t, e, m, len(m.Tokens), func(parts []Part) ([]int32, error) { return e.step(parts, (*shard).forward) })
}

// The other tests on cpu have tiles of one position, or only one tile.
func TestAttentionSpansTiles(t *testing.T) {
	m := servetest.Tiny(t, "qwen3")
	e := testEngine(t, testRanks(t, 1), m)
	e.shards[0].Threads = 32
	require.NoError(t, e.Capture(Fused))
	compare(t, e, m, len(m.Tokens), e.Step)
}

func TestKernelsPassTheCheckingModel(t *testing.T) {
	if testdev.Shared(t).Info().GPU {
		t.Skip("the model runs on cpu")
	}
	m := servetest.Tiny(t, "mixed")
	e := testEngine(t, lmtest.CheckedRanks(t, 2), m)
	compare(t, e, m, 3, e.Step)
	require.NoError(t, e.Capture(Separate))
	checkDraws(t, e, m, 1)
}

func TestTimingAStepRunsItTwiceAndLeavesItsResult(t *testing.T) {
	m, comms := servetest.Tiny(t, "llama3"), lmtest.Ranks(t, testdev.Shared(t), 2)
	e := testEngine(t, comms, m)
	parts, before := []Part{{Tokens: m.Tokens[:3], Sampling: greedy}}, callsOf(comms[1])
	began := time.Now()
	taken, err := e.Time(parts)
	require.NoError(t, err)
	assert.Positive(t, taken)
	assert.Less(t, taken, time.Since(began))
	assert.Equal(t, 12, callsOf(comms[1])-before)

	timed := logitsOf(t, e, parts)
	_, err = e.Step(parts)
	require.NoError(t, err)
	assert.Equal(t, logitsOf(t, e, parts), timed)
}

// shapes notes the shape of each product.
type shapes struct {
	products
	seen map[[4]int]bool
}

func (p shapes) Multiply(y, x, w cftdev.Buffer, depth int) error {
	p.seen[[4]int{y.DType().Size(), x.Len(), w.Len(), depth}] = true
	return p.products.Multiply(y, x, w, depth)
}

func (p shapes) MultiplyEach(y, x, w cftdev.Buffer, rows, columns, depth int) error {
	p.seen[[4]int{-y.Len(), rows, columns, depth}] = true
	return p.products.MultiplyEach(y, x, w, rows, columns, depth)
}

func TestARankRunsEveryProductOfItsGraphsAloneFirst(t *testing.T) {
	m, comms := servetest.Tiny(t, "mixed"), lmtest.Ranks(t, testdev.Shared(t), 3)
	e := testEngine(t, comms, m)
	warmed, captured := map[[4]int]bool{}, map[[4]int]bool{}
	for _, s := range e.shards {
		own := s.products
		s.products = shapes{own, warmed}
		require.NoError(t, s.warmUp(t.Context()))
		require.Zero(t, callsOf(s.comm))
		s.products = shapes{own, captured}
	}
	require.NoError(t, e.Capture(Fused))
	require.NotEmpty(t, captured)
	assert.Equal(t, captured, warmed)
	compare(t, e, m, 10, e.Step)
}
