package bench

import (
	"encoding/csv"
	"encoding/json"
	"errors"
	"io"
	"strconv"
	"strings"

	"github.com/weft-gpu/weft/internal/fileio/outfile"
)

// outputs are the files that receive a finished sweep. The zero value has none.
type outputs struct{ json, csv string }

func outputsFor(jsonPath string) (o outputs, err error) {
	if jsonPath == "" {
		return o, nil
	}
	if o.json, err = outfile.Target(jsonPath); err != nil {
		return o, err
	}
	o.csv, err = outfile.Target(strings.TrimSuffix(jsonPath, ".json") + ".csv")
	return o, err
}

// savable is results that have a CSV form beside their JSON one.
type savable interface{ writeCSV(out io.Writer) error }

func (o outputs) save(r savable) error {
	if o.json == "" {
		return nil
	}
	writeJSON := func(out io.Writer) error {
		encoder := json.NewEncoder(out)
		encoder.SetIndent("", "  ")
		return encoder.Encode(r)
	}
	return errors.Join(outfile.Replace(o.json, writeJSON), outfile.Replace(o.csv, r.writeCSV))
}

// writeCSV gives each series a line. What a series lacks is left empty.
func (r *Results) writeCSV(out io.Writer) error {
	records := [][]string{{
		"collective", "bytes", "count", "dtype", "op", "root", "subject", "mode", "median_us", "algbw_gbps", "busbw_gbps",
		"p50_us", "p99_us", "wrong", "ranks", "max_ctas", "layout", "conditions", "hidden", "tokens",
	}}
	number := func(value float64) string {
		if value == 0 {
			return ""
		}
		return strconv.FormatFloat(value, 'f', 4, 64)
	}
	layout, conditions := r.layout(), r.conditions()
	for _, row := range r.Rows {
		hidden, tokens := "", ""
		if row.Hidden > 0 {
			hidden, tokens = strconv.Itoa(row.Hidden), strconv.Itoa(row.Tokens)
		}
		for _, s := range row.Series {
			bandwidth, wrong := 0.0, ""
			if s.Median > 0 && mode(s.Mode) != onHost {
				bandwidth = float64(row.Bytes) / s.Median / 1e3
			}
			if s.Wrong != nil {
				wrong = strconv.Itoa(*s.Wrong)
			}
			records = append(records, []string{
				row.Collective, strconv.Itoa(row.Bytes), strconv.Itoa(row.Count), row.DType, row.Op, strconv.Itoa(row.Root), s.Subject, s.Mode,
				number(s.Median), number(bandwidth), number(bandwidth * collectiveOf(row.Collective).BusFactor(r.Config.Ranks)),
				number(s.P50), number(s.P99), wrong, strconv.Itoa(r.Config.Ranks), strconv.Itoa(r.Config.MaxCTAs), layout, conditions,
				hidden, tokens,
			})
		}
	}
	return csv.NewWriter(out).WriteAll(records)
}
