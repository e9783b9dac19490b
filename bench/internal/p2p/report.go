package p2p

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/weft-gpu/weft/bench/internal/report"
)

// WriteText writes the header, a matrix for each measure, and what was found. It blocks only if out does.
func (r *Results) WriteText(out io.Writer) error {
	if r == nil || out == nil {
		return errors.New("WriteText: the results or the writer are nil")
	}
	text := &report.Printer{Out: out}
	r.writeHeader(text)
	if slices.ContainsFunc(r.Cells, func(c Cell) bool { return c.Class != r.Cells[0].Class }) {
		r.writeMatrix(text, "Class of path", func(c *Cell) string { return strings.Join(strings.Fields(cmp.Or(c.Class, "shared")), "_") + " " })
	}
	for _, m := range allMeasures {
		r.writeMatrix(text, r.title(m), func(c *Cell) string { return r.entry(m, c) })
	}
	r.writeFindings(text)
	return text.Err
}

func (r *Results) writeHeader(text *report.Printer) {
	text.Comment("weft bench p2p")
	text.Comment("")
	text.Devices(r.Devices, r.Transport)
	text.Field("Why", r.Why)
	text.Field("Transport", r.Transport.Name)
	for _, skipped := range r.Transport.Skipped {
		text.Field("Not using", skipped)
	}
	text.Field("Ranks", r.layout())
	if len(r.Devices) > 1 {
		for rank, id := range r.Ranks {
			text.Field(fmt.Sprint("  rank ", rank), id)
		}
	}
	text.Field("Timer", fmt.Sprintf("the device's clock, read inside the kernel; median of %d repeats after %d untimed", r.Config.Repeats, r.Config.Warmup))
	text.Field("Checks", "every payload, whole")
	text.Versions(r.Versions)
}

func (r *Results) layout() string {
	switch ranks := len(r.Ranks); {
	case r.Transport.Name == "cpu":
		return fmt.Sprintf("%d ranks on the CPU, which emulates the kernels: these figures say nothing about links", ranks)
	case ranks == len(r.Devices):
		return fmt.Sprintf("%d ranks, each on its own GPU", ranks)
	case len(r.Devices) == 1:
		return fmt.Sprintf("%d ranks sharing one GPU: these figures say nothing about links", ranks)
	default:
		return fmt.Sprintf("%d ranks sharing %d GPUs: figures within one GPU say nothing about links", ranks, len(r.Devices))
	}
}

func (r *Results) title(m measure) string {
	bytes := r.Config.Bytes
	return fmt.Sprintf("%s (%s): %s", m, m.unit(), map[measure]string{
		latency:   "half the round trip of a flag",
		put:       fmt.Sprintf("one way, %d bytes written by the row's rank", bytes),
		get:       fmt.Sprintf("one way, %d bytes read by the column's rank", bytes),
		bothWays:  fmt.Sprintf("each direction of a pair, %d bytes put in both", bytes),
		allAtOnce: fmt.Sprintf("each pair's share, %d bytes put by every rank to every other", shareBytes(bytes, len(r.Ranks))),
	}[m])
}

// entry ends with an outlier's mark or a space, so that digits line up.
func (r *Results) entry(m measure, c *Cell) string {
	switch figure := *c.figure(m); {
	case r.wrongIndex(m, c.pair()) >= 0:
		return "WRONG "
	case figure != nil && r.flags(m, c):
		return formatFigure(*figure) + "*"
	case figure != nil:
		return formatFigure(*figure) + " "
	case c.Status == NoAccess:
		return NoAccess + " "
	case c.Status == Failed:
		return "FAILED "
	default:
		return "? "
	}
}

func (r *Results) flags(m measure, c *Cell) bool {
	return c.Class != "" && *c.figure(m) != nil && slices.ContainsFunc(r.Outliers, func(o Outlier) bool { return o.covers(m, c.pair()) })
}

func (r *Results) writeMatrix(text *report.Printer, title string, entry func(*Cell) string) {
	const corner = `from\to`
	entries, width := map[pair]string{}, 8
	for i := range r.Cells {
		p := r.Cells[i].pair()
		entries[p] = entry(&r.Cells[i])
		width = max(width, len(entries[p]))
	}
	widths := append([]int{len(corner)}, slices.Repeat([]int{width}, len(r.Ranks))...)
	heading := []string{corner}
	for to := range r.Ranks {
		heading = append(heading, fmt.Sprint(to, " "))
	}
	text.Comment("")
	text.Comment(title)
	text.Line("#" + report.AlignRight(heading, widths))
	for from := range r.Ranks {
		row := []string{strconv.Itoa(from)}
		for to := range r.Ranks {
			row = append(row, cmp.Or(entries[pair{from, to}], "- "))
		}
		text.Line(" " + report.AlignRight(row, widths))
	}
}

func (r *Results) writeFindings(text *report.Printer) {
	text.Comment("")
	statuses, classes := map[string]int{}, map[string]int{}
	for _, c := range r.Cells {
		if c.From > c.To {
			continue
		}
		statuses[c.Status]++
		if c.Class != "" && c.Status == Measured {
			classes[c.Class]++
		}
		if name := map[string]string{NoAccess: "No access", Failed: "FAILED"}[c.Status]; name != "" {
			text.Field(name, fmt.Sprintf("ranks %d and %d: %s", c.From, c.To, c.Reason))
		}
	}
	for _, class := range slices.Sorted(maps.Keys(classes)) {
		if classes[class] == 1 {
			text.Field("Note", fmt.Sprintf("class %q has one pair, so only its two directions are compared", class))
		}
	}
	for _, o := range r.Outliers {
		text.Field("Outlier *", o.String())
	}
	for _, w := range r.Wrong {
		text.Field("WRONG", w.String())
	}
	r.writeTotals(text, statuses, len(classes) > 0)
}

// writeTotals takes the number of pairs with each status.
func (r *Results) writeTotals(text *report.Printer, statuses map[string]int, compared bool) {
	payloads := 0
	for _, w := range r.Wrong {
		payloads += w.Payloads
	}
	var counts []string
	for _, status := range []string{Measured, NoAccess, Failed, Unfinished} {
		if statuses[status] > 0 || status == Measured {
			counts = append(counts, fmt.Sprint(statuses[status], " ", status))
		}
	}
	text.Comment("Pairs          : " + strings.Join(counts, ", "))
	if compared || len(r.Outliers) > 0 {
		text.Comment(fmt.Sprint("Outliers       : ", len(r.Outliers)))
	} else {
		text.Comment("Outliers       : not known, since no pair of separate GPUs was measured")
	}
	switch {
	case payloads > 0:
		text.Comment(fmt.Sprint("Wrong payloads : ", payloads, " FAILED"))
	case statuses[Measured] == 0 || statuses[Failed] > 0:
		text.Comment("Wrong payloads : 0, but not every pair was checked")
	default:
		text.Comment("Wrong payloads : 0 OK")
	}
}

// writeCSV gives each cell and measure a line. A figure that is not known is left empty.
func (r *Results) writeCSV(out io.Writer) error {
	records := [][]string{{
		"measure", "from", "to", "figure", "unit", "outlier", "wrong_payloads", "status", "reason", "class",
		"from_device", "to_device", "hardware", "transport", "layout", "bytes",
	}}
	names := map[string]string{}
	for _, d := range r.Devices {
		names[d.ID] = d.Name
	}
	for _, m := range allMeasures {
		for _, c := range r.Cells {
			figure, wrong, from, to := "", 0, r.Ranks[c.From], r.Ranks[c.To]
			if known := *c.figure(m); known != nil {
				figure = strconv.FormatFloat(*known, 'g', 6, 64)
			}
			if i := r.wrongIndex(m, c.pair()); i >= 0 {
				wrong = r.Wrong[i].Payloads
			}
			records = append(records, []string{
				string(m), strconv.Itoa(c.From), strconv.Itoa(c.To), figure, m.unit(), strconv.FormatBool(r.flags(m, &c)), strconv.Itoa(wrong),
				c.Status, asText(c.Reason), asText(c.Class), from, to, asText(strings.Join(slices.Compact([]string{names[from], names[to]}), " to ")),
				r.Transport.Name, r.layout(), strconv.Itoa(r.Config.Bytes),
			})
		}
	}
	return csv.NewWriter(out).WriteAll(records)
}

// asText keeps a spreadsheet from taking a field for a formula.
func asText(field string) string {
	if strings.IndexAny(field, "=+-@\t\r") == 0 {
		return "'" + field
	}
	return field
}
