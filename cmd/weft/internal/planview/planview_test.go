package planview_test

import (
	"encoding/xml"
	"errors"
	"io"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cmd/weft/internal/planview"
	"github.com/weft-gpu/weft/collectives/plan"
)

var call = planview.Call{Bytes: 4096, DType: "float32", Op: "sum", Protocol: "bulk"}

func newPlan(t *testing.T, r plan.Request) *plan.Plan {
	t.Helper()
	p, err := plan.New(r)
	require.NoError(t, err)
	return p
}

func render(t *testing.T, p *plan.Plan, call planview.Call, ranks ...int) (text, json, svg string) {
	t.Helper()
	report, err := planview.New(p, call, time.Millisecond)
	require.NoError(t, err)
	var a, b, c strings.Builder
	require.NoError(t, errors.Join(report.WriteText(&a, ranks), report.WriteJSON(&b, ranks), report.WriteSVG(&c)))
	return a.String(), b.String(), c.String()
}

// parseSVG requires well-formed markup, and returns its text and height.
func parseSVG(t *testing.T, svg string) (text string, height float64) {
	t.Helper()
	for decoder := xml.NewDecoder(strings.NewReader(svg)); ; {
		token, err := decoder.Token()
		if errors.Is(err, io.EOF) {
			return text, height
		}
		require.NoError(t, err)
		switch token := token.(type) {
		case xml.CharData:
			text += strings.TrimSpace(string(token))
		case xml.StartElement:
			require.Contains(t, []string{"svg", "title", "style", "g", "rect", "circle", "path", "text"}, token.Name.Local)
			for _, attribute := range token.Attr {
				require.NotRegexp(t, `NaN|Inf|%!`, attribute.Value)
				if token.Name.Local == "svg" && attribute.Name.Local == "height" {
					height, err = strconv.ParseFloat(attribute.Value, 64)
					require.NoError(t, err)
				}
			}
		}
	}
}

func TestTextWritesRunsAsRanges(t *testing.T) {
	text, _, _ := render(t, newPlan(t, plan.Request{Collective: plan.AllReduce, Algorithm: plan.TwoShot, Ranks: 8, Direct: true}), call, 2)
	assert.Contains(t, text, `Rank 2 sends 7 KiB and receives 7 KiB
  step 0, after 0 exchanges
    move    slice 2: get 0-1:input[2] + input[2] + get 3-7:input[2] -> output[2], put 3-7:output[2], put 0-1:output[2]
    signal  delivered to 0-1 3-7
  step 1, after 2 exchanges
    wait    delivered from 0-1 3-7, step 0
`)
}

func TestJSONVersion1(t *testing.T) {
	_, json, _ := render(t, newPlan(t, plan.Request{Collective: plan.Reduce, Algorithm: plan.Ring, Ranks: 4, Machine: plan.Machine{GroupSize: 2}}), call, 2)
	assert.JSONEq(t, `{
		"format": "weft-plan", "version": 1, "collective": "Reduce", "algorithm": "ring", "protocol": "bulk", "ranks": 4, "root": 0,
		"group_size": 2, "group_multicast": false, "bytes": 4096, "dtype": "float32", "op": "sum", "reduction": "registers",
		"direct": false, "slices": 1, "slots": 1, "sets": 2, "exchanges": 3, "counters": 1,
		"rank_bytes": {"sent": [0, 4096, 4096, 4096], "received": [4096, 0, 4096, 4096], "sent_bound": 4096, "received_bound": 4096},
		"group_bytes": {"sent": [4096, 4096], "received": [4096, 4096], "sent_bound": 4096, "received_bound": 4096},
		"planning_seconds": 0.001, "proved": true,
		"schedules": [{"rank": 2, "steps": [{
			"after_exchanges": 1, "lag": 0,
			"waits": [{"kind": "delivered", "peer": 1, "step": 0, "back": 0}, {"kind": "released", "peer": 3, "step": 0, "back": 2}],
			"moves": [{
				"slice": 0,
				"sources": [{"by": "local", "rank": 2, "area": "mailbox", "index": 0}, {"by": "local", "rank": 2, "area": "input", "index": 0}],
				"destinations": [{"by": "put", "rank": 3, "area": "mailbox", "index": 0, "partial": true}]
			}],
			"signals": [{"kind": "delivered", "peer": 3, "step": 0, "back": 0}, {"kind": "released", "peer": 1, "step": 0, "back": 2}]
		}]}]
	}`, json)
}

func TestEveryFormatShowsARejection(t *testing.T) {
	p := newPlan(t, plan.Request{Collective: plan.AllReduce, Algorithm: plan.OneShot, Ranks: 3})
	move := &p.Schedules[2].Steps[1].Moves[0]
	move.Sources = move.Sources[1:]
	text, json, svg := render(t, p, call)
	picture, _ := parseSVG(t, svg)
	const reason = "leaves rank 2's output 0 without rank 0's contribution"
	assert.Contains(t, text, "REJECTED: plan: rank 2, step 1: "+reason)
	assert.Contains(t, json, `"proved":false,"fault":{"rank":2,"step":1,"reason":"`+reason)
	assert.Contains(t, picture, reason)

	p.Schedules[2].Steps[1].Waits = nil
	_, err := planview.New(p, call, 0)
	require.ErrorAs(t, err, new(*plan.Error))
}

func TestTextInAPictureStaysText(t *testing.T) {
	const markup = `</text><script>&"`
	_, _, svg := render(t, newPlan(t, plan.Request{Collective: plan.AllReduce, Algorithm: plan.Ring, Ranks: 2}),
		planview.Call{DType: markup, Op: markup, Protocol: markup})
	text, _ := parseSVG(t, svg)
	assert.Equal(t, 5, strings.Count(text, markup))
}

func TestPicturesAreWellFormedAndBounded(t *testing.T) {
	requests := []plan.Request{
		{Collective: plan.AllReduce, Algorithm: plan.OneShot, Ranks: 144},
		{Collective: plan.AllReduce, Algorithm: plan.Multimem, Ranks: 144, Reduction: plan.ByRed},
		{Collective: plan.AllReduce, Algorithm: plan.Ring, Ranks: 101},
		{Collective: plan.AllReduce, Algorithm: plan.Hierarchical, Ranks: 146, Machine: plan.Machine{GroupSize: 73}},
		{Collective: plan.AllReduce, Algorithm: plan.Tree, Ranks: plan.MaxRanks, Machine: plan.Machine{GroupSize: 2}},
	}
	for a := plan.OneShot; a <= plan.Hierarchical; a++ {
		for _, c := range plan.Collectives() {
			for _, ranks := range []int{1, 6} {
				if r := (plan.Request{Collective: c, Algorithm: a, Ranks: ranks, Machine: plan.Machine{GroupSize: 1 + ranks/3}}); r.Check() == nil {
					requests = append(requests, r)
				}
			}
		}
	}
	for _, r := range requests {
		_, _, svg := render(t, newPlan(t, r), call)
		text, height := parseSVG(t, svg)
		assert.Contains(t, text, "proved", "%+v", r)
		assert.Less(t, height, 900.0, "%+v", r)
		assert.Less(t, len(svg), 256<<10, "%+v", r)
	}
}
