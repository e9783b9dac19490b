// Package sweep times and checks collectives over a range of sizes, beside NCCL and their bounds.
package sweep

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"

	"github.com/weft-gpu/weft/bench/internal/params"
	"github.com/weft-gpu/weft/bench/internal/report"
	"github.com/weft-gpu/weft/internal/procgroup"
)

// Run is bench.Run.
func Run(ctx context.Context, config params.Config, out io.Writer) (*report.Results, error) {
	return runWith(ctx, config, hooks{}, out)
}

func runWith(ctx context.Context, config params.Config, h hooks, out io.Writer) (results *report.Results, err error) {
	err = procgroup.Run(ctx, func(ctx context.Context, processes *procgroup.Group) (err error) {
		results, err = (&sweep{hooks: h, processes: processes}).runIn(ctx, config, out)
		return err
	})
	return results, err
}

func (s *sweep) runIn(ctx context.Context, config params.Config, out io.Writer) (_ *report.Results, err error) {
	if out == nil || !s.processes.Leads() {
		out = io.Discard
	}
	if !s.processes.Leads() {
		config.JSONPath = ""
	}
	if s.processes == nil {
		s.Settings, err = params.Resolve(config, 1)
	} else if s.Settings, err = params.Resolve(config, s.processes.Size()); err == nil {
		err = compare(ctx, s.Config, s.processes)
	}
	if err != nil {
		return nil, err
	}
	files, err := params.OutputsFor(s.JSONPath)
	if err != nil {
		return nil, err
	}
	s.report = report.Printer{Out: out, Timestamps: s.Timestamps}
	defer func() { err = errors.Join(err, s.close()) }()
	if err := s.open(ctx); err != nil {
		return nil, err
	}
	if err := s.run(ctx); err != nil {
		return &s.results, err
	}
	err = report.Save(files, &s.results, report.WriteCSV)
	// All wait for rank 0 to save, since a launcher may kill it as soon as another rank exits with an error.
	met := s.processes.Meet(ctx, s.Timeout, "saving the results")
	return &s.results, cmp.Or(errors.Join(err, s.report.Err, report.Verdict(&s.results)), met)
}

// compare fails unless all processes measure the same. Each may name its own device.
func compare(ctx context.Context, c params.Config, processes *procgroup.Group) error {
	c.Devices, c.Ranks, c.Threads = nil, 0, 0
	text, err := json.Marshal(c)
	if err != nil {
		return err
	}
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(text, &fields); err != nil {
		return err
	}
	texts := map[string]string{}
	for name, value := range fields {
		texts[name] = string(value)
	}
	ctx, cancel := procgroup.WithTimeout(ctx, c.Timeout)
	defer cancel()
	return processes.Compare(ctx, texts)
}
