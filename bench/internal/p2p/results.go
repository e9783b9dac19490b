package p2p

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weft-gpu/weft/bench/internal/report"
	"github.com/weft-gpu/weft/bench/internal/rig"
)

const format, version = "weft-p2p", 1

// The values of [Cell.Status].
const (
	// Measured is a pair whose transfers all ended.
	Measured = "measured"
	// NoAccess is a pair that the driver does not connect.
	NoAccess = "no-access"
	// Failed is a pair that the driver connects, and that lost data at set-up or stopped answering.
	Failed = "failed"
	// Unfinished is a pair that the run stopped short of.
	Unfinished = "unfinished"
)

// everyPeer stands for one end of a [Outlier] that is a whole row or column.
const everyPeer = -1

// Results is everything that [Run] measured. docs/p2p.md describes its JSON form.
type Results struct {
	// Format is "weft-p2p", and Version that of this layout.
	Format  string    `json:"format"`
	Version int       `json:"version"`
	Started time.Time `json:"started"`
	// Config has its defaults filled in.
	Config Config `json:"config"`
	// Devices lists each device once, and Why says how they were chosen.
	Devices []rig.Device `json:"devices"`
	Why     string       `json:"why"`
	// Ranks holds the ID of each rank's device. Every From and To is an index into it.
	Ranks     []string          `json:"ranks"`
	Transport report.Transport  `json:"transport"`
	Versions  map[string]string `json:"versions"`
	// Cells has every ordered pair of different ranks, by From and then To.
	Cells    []Cell    `json:"cells"`
	Outliers []Outlier `json:"outliers"`
	Wrong    []Wrong   `json:"wrong"`
}

// Cell is one direction of one pair: data travels from From to To.
type Cell struct {
	From int `json:"from"`
	To   int `json:"to"`
	// Class is the pairs that it is compared with. It is empty for ranks on one device, which are not compared.
	Class  string `json:"class,omitempty"`
	Status string `json:"status"`
	// Reason explains [NoAccess] and [Failed].
	Reason string `json:"reason,omitempty"`
	// Latency is half a round trip, in microseconds. Like every figure, it is nil if it is not known.
	Latency *float64 `json:"latency_us"`
	// The bandwidths are in 10⁹ bytes per second. Put and Get have the link to themselves. BothWays is a put
	// while To puts to From, and AllAtOnce a put while every rank puts to every other.
	Put       *float64 `json:"put_gbps"`
	Get       *float64 `json:"get_gbps"`
	BothWays  *float64 `json:"both_ways_gbps"`
	AllAtOnce *float64 `json:"all_at_once_gbps"`
}

// Outlier is a pair or a GPU that stayed much slower than the median of its class when it was measured again.
type Outlier struct {
	// Measure is "latency", "put", "get", "both-ways" or "all-at-once".
	Measure string `json:"measure"`
	// To is -1 if From is slow to every peer, and From is -1 if To is slow from every peer.
	// The other fields are then those of the worst pair.
	From   int     `json:"from"`
	To     int     `json:"to"`
	Class  string  `json:"class"`
	Figure float64 `json:"figure"`
	Median float64 `json:"median"`
}

// String is one line that names the ranks and gives both figures. It does not block.
func (o Outlier) String() string {
	m := measure(o.Measure)
	who := fmt.Sprintf("rank %d to rank %d is slow:", o.From, o.To)
	switch {
	case o.To == everyPeer:
		who = fmt.Sprintf("the GPU of rank %d is slow to every peer: at worst", o.From)
	case o.From == everyPeer:
		who = fmt.Sprintf("the GPU of rank %d is slow from every peer: at worst", o.To)
	case m == latency:
		who = fmt.Sprintf("ranks %d and %d are slow:", o.From, o.To)
	}
	return fmt.Sprintf("%s: %s %s %s, and the median of class %q is %s",
		m, who, formatFigure(o.Figure), m.unit(), o.Class, formatFigure(o.Median))
}

// Wrong is the payloads of one measure and direction that did not arrive as they were sent.
type Wrong struct {
	// Measure is as in [Outlier].
	Measure string `json:"measure"`
	From    int    `json:"from"`
	To      int    `json:"to"`
	// Payloads counts them, and Units their wrong pieces: of 16 bytes, or for latency of 8.
	Payloads int   `json:"payloads"`
	Units    int64 `json:"units"`
}

// String is one line that names the ranks and the direction. It does not block.
func (w Wrong) String() string {
	return fmt.Sprintf("%s: wrong data from rank %d to rank %d (payloads: %d, units: %d)", w.Measure, w.From, w.To, w.Payloads, w.Units)
}

// pair is a direction between two ranks.
type pair struct{ from, to int }

func (p pair) reversed() pair { return pair{p.to, p.from} }

func (p pair) within(ranks []int) bool {
	return slices.Contains(ranks, p.from) && slices.Contains(ranks, p.to)
}

// peerIndex is the place of p.to among the ranks other than p.from.
func (p pair) peerIndex() int {
	if p.to > p.from {
		return p.to - 1
	}
	return p.to
}

func (r *Results) cell(p pair) *Cell { return &r.Cells[p.from*(len(r.Ranks)-1)+p.peerIndex()] }

// openPairs returns the directions that are still being measured.
func (r *Results) openPairs() (open []pair) {
	for _, c := range r.Cells {
		if c.Status == Unfinished {
			open = append(open, c.pair())
		}
	}
	return open
}

// exclude ends the measuring of a pair, in both directions.
func (r *Results) exclude(p pair, status, reason string) {
	for _, c := range []*Cell{r.cell(p), r.cell(p.reversed())} {
		c.Status, c.Reason = status, reason
	}
}

// wrongIndex returns -1 if no payload was wrong.
func (r *Results) wrongIndex(m measure, p pair) int {
	return slices.IndexFunc(r.Wrong, func(w Wrong) bool { return measure(w.Measure) == m && w.From == p.from && w.To == p.to })
}

// noteWrong takes the wrong units of one payload.
func (r *Results) noteWrong(m measure, p pair, units int) {
	if units == 0 {
		return
	}
	if r.wrongIndex(m, p) < 0 {
		r.Wrong = append(r.Wrong, Wrong{Measure: string(m), From: p.from, To: p.to})
	}
	w := &r.Wrong[r.wrongIndex(m, p)]
	w.Payloads++
	w.Units += int64(units)
}

func (c *Cell) pair() pair { return pair{c.From, c.To} }

func (c *Cell) figure(m measure) **float64 {
	return map[measure]**float64{latency: &c.Latency, put: &c.Put, get: &c.Get, bothWays: &c.BothWays, allAtOnce: &c.AllAtOnce}[m]
}

func (r *Results) verdict() error {
	var problems []error
	for _, w := range r.Wrong {
		problems = append(problems, errors.New(w.String()))
	}
	for _, c := range r.Cells {
		if c.Status == Failed && c.From < c.To {
			problems = append(problems, fmt.Errorf("ranks %d and %d failed: %s", c.From, c.To, c.Reason))
		}
	}
	if !slices.ContainsFunc(r.Cells, func(c Cell) bool { return c.Status != NoAccess }) {
		problems = append(problems, fmt.Errorf("no pair can use the %s transport: %s", r.Transport.Name, r.Cells[0].Reason))
	}
	return errors.Join(problems...)
}

// measure is one of the matrices.
type measure string

const (
	latency   measure = "latency"
	put       measure = "put"
	get       measure = "get"
	bothWays  measure = "both-ways"
	allAtOnce measure = "all-at-once"
)

var allMeasures = []measure{latency, put, get, bothWays, allAtOnce}

func (m measure) unit() string {
	if m == latency {
		return "us"
	}
	return "GB/s"
}

// formatFigure never rounds a figure to zero.
func formatFigure(figure float64) string {
	if figure < 0.1 {
		return fmt.Sprintf("%.2g", figure)
	}
	return report.FormatMicroseconds(figure)
}
