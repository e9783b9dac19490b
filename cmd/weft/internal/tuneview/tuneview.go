// Package tuneview prints the autotuner's progress and results, and the cost model's predictions.
package tuneview

import (
	"bytes"
	"fmt"
	"io"
	"math"
	"os"
	"strconv"
	"text/tabwriter"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/weft-gpu/weft/tuning"
)

// Progress returns a [tuning.Options] Progress for one pass, and a function to call when the pass ends. It draws a bar
// on a terminal, and elsewhere writes a line for each case. It ignores w's errors.
func Progress(w io.Writer) (show func(c tuning.Case, done, total int), end func()) {
	if file, ok := w.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		bar := progressbar.NewOptions(100, progressbar.OptionSetWriter(w), progressbar.OptionSetWidth(30),
			progressbar.OptionSetPredictTime(false), progressbar.OptionShowDescriptionAtLineEnd(), progressbar.OptionUseANSICodes(true))
		return func(c tuning.Case, done, total int) {
			bar.Describe(c.String())
			_ = bar.Set(100 * done / total)
		}, func() { _ = bar.Clear() }
	}
	var latest tuning.Case
	return func(c tuning.Case, done, total int) {
		if c != latest {
			_, _ = fmt.Fprintf(w, "%3d%% %v\n", 100*done/total, c)
		}
		latest = c
	}, func() {}
}

// size spells bytes as the size flags take them, to three or four digits.
func size(bytes int64) string {
	value, suffix := float64(bytes), ""
	for _, next := range []string{"K", "M", "G"} {
		if value >= 1024 {
			value, suffix = value/1024, next
		}
	}
	if value < 99.5 {
		return strconv.FormatFloat(value, 'g', 3, 64) + suffix
	}
	return strconv.FormatFloat(value, 'f', 0, 64) + suffix
}

// page is text with aligned columns, which is written out at once.
type page struct {
	text    bytes.Buffer
	columns *tabwriter.Writer
}

func newPage() *page {
	p := &page{}
	p.columns = tabwriter.NewWriter(&p.text, 0, 0, 2, ' ', 0)
	return p
}

func (p *page) line(format string, values ...any) {
	_, _ = fmt.Fprintf(p.columns, format+"\n", values...)
}

func (p *page) writeTo(w io.Writer) error {
	if err := p.columns.Flush(); err != nil {
		return err
	}
	_, err := p.text.WriteTo(w)
	return err
}

func (p *page) ranges(ranges []tuning.Range) {
	for _, r := range ranges {
		if r.Fallback == (tuning.Choice{}) {
			p.line("  from %s\t%v", size(r.FromBytes), r.Choice)
		} else {
			p.line("  from %s\t%v, or else %v", size(r.FromBytes), r.Choice, r.Fallback)
		}
	}
}

// WriteTable lists a table that was to have so many cases.
func WriteTable(w io.Writer, t *tuning.Table, cases int, took time.Duration) error {
	p, f := newPage(), t.Fingerprint
	p.line("Measured on %q, %s, with ranks on devices %s and at most %d CTAs each", f.Device, f.Transport, f.Layout, f.MaxCTAs)
	p.line("A choice is algorithm/protocol/CTAs, and /tile if that is not the default.")
	for _, e := range t.Entries {
		p.line("%v", e.Case)
		p.ranges(e.Ranges)
	}
	p.line("Tuned %d of %d cases in %.1f s", len(t.Entries), cases, took.Seconds())
	if len(t.Entries) < cases {
		p.line("The budget ended first, so the rest stay untuned")
	}
	return p.writeTo(w)
}

// gaps sums up how much longer one choice takes than another.
type gaps struct {
	count       int
	logs, worst float64
	at          tuning.Comparison
}

func (g *gaps) add(c tuning.Comparison, slower, faster tuning.Timed) {
	ratio := slower.Microseconds / faster.Microseconds
	if g.count, g.logs = g.count+1, g.logs+math.Log(ratio); ratio > g.worst {
		g.worst, g.at = ratio, c
	}
}

func (g *gaps) write(p *page, name string) {
	if g.count > 0 {
		p.line("%s:\tgeometric mean %+.1f%%,\tworst %+.1f%% (%v, %s)", name,
			100*math.Exp(g.logs/float64(g.count))-100, 100*g.worst-100, g.at.Case, size(g.at.Bytes))
	}
}

// WriteComparisons lists a verifying pass that was to compare so many sizes.
func WriteComparisons(w io.Writer, all []tuning.Comparison, planned int) error {
	p := newPage()
	var measured, between, untuned gaps
	for i, c := range all {
		if i == 0 || c.Case != all[i-1].Case {
			p.line("\n%v, measured in us", c.Case)
			p.line("  size\ttuned\t\tuntuned\t\tbest forced\t\ttuned over best")
		}
		p.line("  %s\t%.2f\t%v\t%.2f\t%v\t%.2f\t%v\t%+.1f%%", size(c.Bytes), c.Tuned.Microseconds, c.Tuned.Choice,
			c.Untuned.Microseconds, c.Untuned.Choice, c.Best.Microseconds, c.Best.Choice, 100*c.Tuned.Microseconds/c.Best.Microseconds-100)
		if untuned.add(c, c.Untuned, c.Tuned); c.Between {
			between.add(c, c.Tuned, c.Best)
		} else {
			measured.add(c, c.Tuned, c.Best)
		}
	}
	p.line("\nCompared %d of %d sizes", len(all), planned)
	measured.write(p, "Tuned over best, at tuned sizes")
	between.write(p, "Tuned over best, between them")
	untuned.write(p, "Untuned over tuned")
	return p.writeTo(w)
}
