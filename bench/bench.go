// Package bench measures and checks Weft's collectives, alone or beside NCCL.
//
// It is the library behind "weft bench", and prints nccl-tests' table. Every
// library gets the same data, loop and timer; docs/bench.md gives the method.
package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
)

// Run measures the sweep that config describes, and prints to out as it goes.
//
// A wrong element or a failed NCCL set-up is an error that comes with complete
// results. When the sweep stops early, the results hold its finished rows and
// are not saved. They are nil if it could not start.
func Run(ctx context.Context, config Config, out io.Writer) (results *Results, err error) {
	if out == nil {
		out = io.Discard
	}
	settings, err := config.resolve()
	if err != nil {
		return nil, err
	}
	files, err := outputsFor(settings.JSONPath)
	if err != nil {
		return nil, inFlag("--output_file", err)
	}
	s := &sweep{settings: settings, report: report{out: out}}
	defer func() { err = errors.Join(err, s.close()) }()
	if err := s.open(ctx); err != nil {
		return nil, err
	}
	results = &s.results
	if err := s.run(ctx); err != nil {
		return results, err
	}
	err = inFlag("--output_file", files.save(results))
	return results, errors.Join(err, s.report.err, results.verdict())
}

func (r *Results) verdict() error {
	var problems []error
	if n := r.wrong(subjectWeft); n > 0 {
		problems = append(problems, fmt.Errorf("wrong elements in Weft's results: %d", n))
	}
	if n := r.wrong(subjectNCCL); n > 0 {
		problems = append(problems, fmt.Errorf("wrong elements in NCCL's results: %d", n))
	}
	for _, name := range slices.Sorted(maps.Keys(r.Failures)) {
		problems = append(problems, fmt.Errorf("%s failed: %s", name, r.Failures[name]))
	}
	return errors.Join(problems...)
}
