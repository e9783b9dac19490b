// Package bench measures and checks Weft's collectives, alone or beside NCCL.
//
// It is the library behind "weft bench", and prints nccl-tests' table. Every
// library gets the same data, loop and timer; docs/bench.md gives the method.
// [P2P] measures the links themselves, as docs/p2p.md describes.
package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/job/launch"
	"github.com/weft-gpu/weft/internal/procgroup"
)

// Run measures the sweep that config describes, and prints to out as it goes.
//
// A wrong element or a failed NCCL set-up is an error that comes with complete
// results. When the sweep stops early, the results hold its finished rows and
// are not saved. They are nil if it could not start.
//
// If a launcher started several processes, each is one rank, and all must call Run. They get the same figures,
// or all get an error. Only rank 0 prints and saves.
func Run(ctx context.Context, config Config, out io.Writer) (results *Results, err error) {
	err = procgroup.Run(ctx, func(ctx context.Context, processes *procgroup.Group) (err error) {
		results, err = runIn(ctx, processes, config, out)
		return err
	})
	return results, err
}

// Validate returns the errors of [Run] that depend on neither the devices nor the other processes of a launcher's job.
// It does not wait for them.
func (c Config) Validate() error {
	job, _ := launch.Place(os.Getenv) // Run reports malformed variables.
	if _, err := c.resolveFor(job.Size); err != nil || job.Rank != 0 {
		return err
	}
	_, err := outputsFor(c.JSONPath)
	return inFlag("--output_file", err)
}

func runIn(ctx context.Context, processes *procgroup.Group, config Config, out io.Writer) (results *Results, err error) {
	if out == nil || !processes.Leads() {
		out = io.Discard
	}
	if !processes.Leads() {
		config.JSONPath = ""
	}
	settings, err := config.resolveIn(ctx, processes)
	if err != nil {
		return nil, err
	}
	files, err := outputsFor(settings.JSONPath)
	if err != nil {
		return nil, inFlag("--output_file", err)
	}
	s := &sweep{settings: settings, processes: processes, report: report{out: out, timestamps: config.Timestamps}}
	defer func() { err = errors.Join(err, s.close()) }()
	if err := s.open(ctx); err != nil {
		return nil, err
	}
	results = &s.results
	if err := s.run(ctx); err != nil {
		return results, err
	}
	err = inFlag("--output_file", files.save(results))
	// A launcher may kill rank 0 as soon as another rank exits with the verdict.
	met := processes.Meet(ctx, settings.Timeout, "saving the results")
	return results, cmp.Or(errors.Join(err, s.report.err, results.verdict()), met)
}

func (r *Results) verdict() error {
	var problems []error
	if n := r.wrong(subjectWeft) + r.wrong(subjectUnfused); n > 0 {
		problems = append(problems, fmt.Errorf("wrong elements in Weft's results: %d", n))
	}
	if n := r.wrong(subjectNCCL); n > 0 {
		problems = append(problems, fmt.Errorf("wrong elements in NCCL's results: %d", n))
	}
	if n := r.wrong(subjectNorm); n > 0 {
		problems = append(problems, fmt.Errorf("wrong elements in the norm kernel's results: %d", n))
	}
	for _, name := range slices.Sorted(maps.Keys(r.Failures)) {
		problems = append(problems, fmt.Errorf("%s failed: %s", name, r.Failures[name]))
	}
	return errors.Join(problems...)
}

// ParseDType returns the dtype with a name from nccl-tests, such as "half", or from
// [cftdev.DType.String]. It ignores case, and does not block.
func ParseDType(name string) (cftdev.DType, error) {
	t, err := find("dtype", elementTypes, name)
	return t.dtype, err
}

// ParseOp returns the op with a name from nccl-tests, or "and", "or" or "xor". "mulsum" is a
// [collectives.ScaledSum] by 2. ParseOp ignores case, and does not block.
func ParseOp(name string) (collectives.Op, error) {
	r, err := find("op", reductions, name)
	return r.op, err
}
