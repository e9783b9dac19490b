package counts

import (
	"cmp"
	"encoding/csv"
	"fmt"
	"io"
	"reflect"
	"strings"
)

const legend = `# Counted on cpu, not measured: %s of %d ranks on %s, transport %s, %s buffers. Every result is checked.
# Bytes are those of the busiest link in one direction. Control messages, submits and fences are the busiest rank's.
# Crossings and chain fences are those of the longest chain of waits. "least" is a lower bound.
#
`

const columns = "%1v %11v %8v %6v %4v %12v %12v %10v %9v %9v %9v %5v %8v %8v %7v %4v %5v %6v %8v  %v\n"

// printer keeps the first error of its writes.
type printer struct {
	out io.Writer
	err error
}

func (p *printer) printf(format string, args ...any) {
	_, err := fmt.Fprintf(p.out, format, args...)
	p.err = cmp.Or(p.err, err)
}

// lastRow prints the newest row, under a heading if it is its collective's first.
func (p *printer) lastRow(results *Results) {
	last := len(results.Rows) - 1
	r := &results.Rows[last]
	if last == 0 || results.Rows[last-1].Collective != r.Collective {
		buffers := "symmetric"
		if results.PlainBuffers {
			buffers = "plain"
		}
		p.printf(legend, r.Collective, results.Ranks, results.Machine, r.Transport, buffers)
		p.printf(columns, "#", "size", "type", "redop", "root", "data", "least", "control", "control", "control", "crossings", "least",
			"blocking", "fences", "chain", "CTAs", "warps", "rounds", "piece", "algorithm, protocol, kernel")
		p.printf(strings.Replace(columns, "  %v", "", 1), "#", "(B)", "", "", "", "(B)", "(B)", "(B)", "sent", "received", "", "",
			"submits", "", "fences", "", "", "", "(B)")
	}
	route := fmt.Sprintf("%s, %s, %s", r.Algorithm, r.Protocol, r.Kernel)
	if r.Direct {
		route = "direct " + route
	}
	if r.Counters > 0 {
		route += fmt.Sprintf("; %d counters", r.Counters)
	}
	if r.Hidden > 0 {
		route += fmt.Sprintf("; rows of %d", r.Hidden)
	}
	if r.ScaledFrom != "" {
		route += "; scaled up from " + r.ScaledFrom
	}
	p.printf(columns, "", r.Bytes, r.DType, r.Op, r.Root, r.DataBytes, r.LeastDataBytes, r.ControlBytes, r.ControlSent, r.ControlReceived,
		r.Crossings, r.LeastCrossings, r.Submits, r.Fences, r.ChainFences, r.CTAs, r.Warps, r.Rounds, r.PieceBytes, route)
}

// writeCSV gives each row a line, with a column for each field of its JSON.
func writeCSV(results *Results, out io.Writer) error {
	records := [][]string{{"format", "machine", "ranks", "plain_buffers"}}
	for field := range reflect.TypeFor[Row]().Fields() {
		records[0] = append(records[0], strings.TrimSuffix(field.Tag.Get("json"), ",omitempty"))
	}
	for _, row := range results.Rows {
		record := []string{results.Format, results.Machine, fmt.Sprint(results.Ranks), fmt.Sprint(results.PlainBuffers)}
		for _, value := range reflect.ValueOf(row).Fields() {
			record = append(record, fmt.Sprint(value))
		}
		records = append(records, record)
	}
	return csv.NewWriter(out).WriteAll(records)
}
