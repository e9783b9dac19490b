package tuneview

import (
	"encoding/json"
	"fmt"
	"io"
	"math"
	"strings"

	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/tuning"
	"github.com/weft-gpu/weft/tuning/costmodel"
	"github.com/weft-gpu/weft/tuning/search"
)

const smallestPredicted, largestPredicted = 1 << 10, 1 << 30

// Prediction is a forecast as it is printed.
type Prediction struct {
	Format     string `json:"format"`
	Version    int    `json:"version"`
	Predicted  bool   `json:"predicted"`
	Machine    string `json:"machine"`
	Basis      string `json:"basis"`
	Collective string `json:"collective"`
	Ranks      int    `json:"ranks"`
	DType      string `json:"dtype"`
	Op         string `json:"op,omitempty"`
	Buffers    string `json:"buffers"`
	Sizes      []row  `json:"sizes"`
	// Crossovers has the fastest plan and protocol from each size on, and Untuned the automatic choice.
	Crossovers []crossover `json:"crossovers"`
	Untuned    []crossover `json:"untuned"`
}

type row struct {
	Bytes      int64      `json:"bytes"`
	Algorithms []estimate `json:"algorithms"`
	Untuned    estimate   `json:"untuned"`
}

type estimate struct {
	Algorithm    string  `json:"algorithm"`
	Protocol     string  `json:"protocol"`
	Microseconds float64 `json:"predicted_us"`
}

type crossover struct {
	FromBytes int64  `json:"from_bytes"`
	Algorithm string `json:"algorithm"`
	Protocol  string `json:"protocol"`
}

func estimateOf(c tuning.Candidate) estimate {
	return estimate{c.Algorithm.String(), c.Protocol.String(), math.Round(100*c.Predicted) / 100}
}

// NewPrediction works a forecast out at some sizes, or by default from 1 KiB to 1 GiB.
func NewPrediction(f *collectives.Forecast, profile *costmodel.Profile, s collectives.Scenario, op string, sizes []int64) *Prediction {
	p := &Prediction{
		Format: "weft-prediction", Version: 1, Predicted: true,
		Machine: profile.Name, Basis: profile.Basis, Collective: s.Collective.String(), Ranks: s.Ranks,
		DType: s.DType.String(), Buffers: tuning.Plain.String(),
	}
	if s.Collective.Reduces() {
		p.Op = op
	}
	if s.Symmetric {
		p.Buffers = tuning.Symmetric.String()
	}
	if sizes == nil {
		for bytes := int64(smallestPredicted); bytes <= largestPredicted; bytes *= 4 {
			sizes = append(sizes, bytes)
		}
	}
	for _, bytes := range sizes {
		r := row{Bytes: bytes, Untuned: estimateOf(f.Untuned(bytes))}
		for _, c := range f.Algorithms(bytes) {
			r.Algorithms = append(r.Algorithms, estimateOf(c))
		}
		p.Sizes = append(p.Sizes, r)
	}
	p.Untuned = crossovers(f.Untuned)
	p.Crossovers = crossovers(func(bytes int64) (fastest tuning.Candidate) {
		const gain = 0.98 // Algorithms that send the same bytes would otherwise take turns.
		for i, c := range f.Algorithms(bytes) {
			if i == 0 || c.Predicted < gain*fastest.Predicted {
				fastest = c
			}
		}
		return fastest
	})
	return p
}

func crossovers(at func(bytes int64) tuning.Candidate) (all []crossover) {
	for _, r := range search.Divide(smallestPredicted, largestPredicted, func(bytes int64) tuning.Range {
		c := at(bytes)
		return tuning.Range{Choice: tuning.Choice{Algorithm: c.Algorithm, Protocol: c.Protocol}}
	}) {
		all = append(all, crossover{r.FromBytes, r.Choice.Algorithm.String(), r.Choice.Protocol.String()})
	}
	return all
}

// WriteJSON writes one object.
func (p *Prediction) WriteJSON(w io.Writer) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(p)
}

// WriteText writes a table of times, and the crossovers.
func (p *Prediction) WriteText(w io.Writer) error {
	page := newPage()
	page.line("PREDICTED, not measured: %s of %s on %s, %d ranks, %s buffers",
		p.Collective, strings.TrimSpace(p.DType+" "+p.Op), p.Machine, p.Ranks, p.Buffers)
	page.line("The profile is %s.", p.Basis)
	page.line("\nPredicted microseconds, with each algorithm's best protocol")
	for i, r := range p.Sizes {
		header, cells := "  size", "  "+size(r.Bytes)
		for _, e := range r.Algorithms {
			header, cells = header+"\t"+e.Algorithm, cells+fmt.Sprintf("\t%.1f %s", e.Microseconds, e.Protocol)
		}
		if i == 0 {
			page.line("%s\tuntuned", header)
		}
		page.line("%s\t%.1f %s", cells, r.Untuned.Microseconds, r.Untuned.Algorithm)
	}
	list := func(title string, all []crossover) {
		page.line("\n%s", title)
		for _, c := range all {
			page.line("  from %s\t%s, %s", size(c.FromBytes), c.Algorithm, c.Protocol)
		}
	}
	list("Predicted crossovers", p.Crossovers)
	list("What a communicator picks without a table", p.Untuned)
	return page.writeTo(w)
}
