package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/job/launch"
	"github.com/weft-gpu/weft/tuning"
)

// maxTunedRanks is NewLocal's limit.
const maxTunedRanks = 72

var tuneHelp = `Time the ways to carry out each collective on this machine, and save a table of the fastest.
Communicators with the same GPUs, transport, rank layout and CTA cap then find it by themselves.
A COLLECTIVE is ` + plan.List(plan.DataCollectives()) + `; the default is all.
The devices should be idle. A wrong result makes the exit status non-zero, and no table is saved.
Under weft run, mpirun, torchrun --no-python or srun each process is one rank, and rank 0 saves the table.`

const tuneExamples = `  weft tune
  weft tune -g 2,4,8
  weft tune allreduce -g 8 --elements sum16 --buffers symmetric -e 64M --verify
  weft tune --device cpu -g 4 -O table.json --samples samples.csv
  weft run -n 8 -- weft tune`

type tuneFlags struct {
	ranks                        []int
	devices, elements, buffers   []string
	first, last                  byteSize
	factor, maxCTAs, groupSize   int
	transport, output, samplesTo string
	prune                        float64
	budget, timeout              time.Duration
	verify, dryRun               bool
	given                        func(flag string) bool
}

func newTuneCommand() *cobra.Command {
	f := &tuneFlags{first: byteSize{bytes: 1 << 10}}
	cmd := &cobra.Command{
		Use:     "tune [COLLECTIVE...]",
		Short:   "Find the fastest way to carry out each collective here",
		Long:    tuneHelp,
		Example: tuneExamples,
	}
	inJob(cmd, &tuneRun{tuneFlags: f})
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.IntSliceVarP(&f.ranks, "ngpus", "g", nil,
		"ranks, dealt to the devices in turn; a `list` makes a table for each (default one per device, at least 2; only 1 under a launcher)")
	flags.StringSliceVar(&f.devices, "device", []string{"auto"}, "auto, cpu, or a `list` such as cuda:0,cuda:1")
	flags.StringVar(&f.transport, "transport", "auto", "auto, fabric, mapped or cpu")
	flags.IntVar(&f.maxCTAs, "max-ctas", 0, "CTA budget of each rank (default the communicator's)")
	flags.IntVar(&f.groupSize, "group-size", 0, "ranks in each group of the hierarchical algorithm (default the hardware's)")
	flags.StringSliceVar(&f.elements, "elements", nil, "`list` of copy, sum32, sum16, general32, general64 (default all)")
	flags.StringSliceVar(&f.buffers, "buffers", nil, "`list` of symmetric, plain (default both)")
	flags.VarP(&f.first, "minbytes", "b", "first size; K, M and G are binary")
	flags.VarP(&f.last, "maxbytes", "e", "last size (default up to 256M, or 4M on cpu)")
	flags.IntVarP(&f.factor, "stepfactor", "f", 0, "multiply by this between sizes (default 2 from 16K to 16M, else 4)")
	flags.Float64Var(&f.prune, "prune", tuning.DefaultPrune, "skip plans predicted to take this many `times` as long as the best; inf for none")
	flags.DurationVar(&f.budget, "budget", 0, "stop measuring after this `time`, such as 30s, and keep the cases that were finished")
	flags.IntP("timeout", "T", 0, "fail a wait for ranks that takes more than this many `seconds`")
	flags.BoolVar(&f.verify, "verify", false, "then time the tuned, the untuned and the best forced choice, at those sizes and between")
	flags.StringVar(&f.samplesTo, "samples", "", "write every measurement to this CSV `file`")
	flags.StringVarP(&f.output, "output", "O", "", "save the table in this `file` (default one in $WEFT_TUNING_DIR or ~/.config/weft/tuning)")
	flags.BoolVar(&f.dryRun, "no-save", false, "save no table")
	return cmd
}

func (r *tuneRun) prepare(cmd *cobra.Command, names []string, job launch.Job) (err error) {
	r.given, r.stdout, r.stderr = cmd.Flags().Changed, cmd.OutOrStdout(), cmd.ErrOrStderr()
	if job.Rank != 0 {
		r.stdout, r.stderr = io.Discard, io.Discard
		r.dryRun, r.output, r.samplesTo = true, "", ""
		r.given = func(flag string) bool { return flag != "output" && flag != "samples" && cmd.Flags().Changed(flag) }
	}
	r.timeout, err = timeoutOf(cmd, 0)
	if err := cmp.Or(err, r.check()); err != nil {
		return err
	}
	if job.Size > 1 && len(r.ranks) > 0 && !slices.Equal(r.ranks, []int{1}) {
		return fmt.Errorf("--ngpus: %v is refused under a launcher, where each of the %d processes is one rank; give 1 or leave it out",
			r.ranks, job.Size)
	}
	if _, err := os.Stat(filepath.Dir(r.samplesTo)); r.samplesTo != "" && err != nil {
		return fmt.Errorf("--samples: %w", err)
	}
	if r.cases, err = r.chosenCases(names); err != nil {
		return err
	}
	if r.via, err = collectives.ParseTransport(r.transport); err != nil {
		return fmt.Errorf("--transport: %w", err)
	}
	if r.via == collectives.CPU && !r.given("device") {
		r.devices = []string{"cpu"}
	}
	r.options = []collectives.Option{collectives.WithTransport(r.via)}
	if r.given("max-ctas") {
		r.options = append(r.options, collectives.WithMaxCTAs(r.maxCTAs))
	}
	if r.given("group-size") {
		r.options = append(r.options, collectives.WithGroupSize(r.groupSize))
	}
	if r.timeout > 0 {
		r.options = append(r.options, collectives.WithTimeout(r.timeout))
	}
	return nil
}

func (f *tuneFlags) check() error {
	for flag, empty := range map[string]bool{
		"ngpus": len(f.ranks) == 0, "device": len(f.devices) == 0, "elements": len(f.elements) == 0, "buffers": len(f.buffers) == 0,
		"output": f.output == "", "samples": f.samplesTo == "",
	} {
		if empty && f.given(flag) {
			return fmt.Errorf("--%s: cannot be empty", flag)
		}
	}
	for i, ranks := range f.ranks {
		switch {
		case ranks < 1 || ranks > maxTunedRanks:
			return fmt.Errorf("--ngpus: %d is not from 1 to %d", ranks, maxTunedRanks)
		case slices.Contains(f.ranks[:i], ranks):
			return fmt.Errorf("--ngpus: %d is listed twice", ranks)
		}
	}
	switch {
	case len(f.devices) > maxTunedRanks || len(f.devices) > 1 && slices.Contains(f.devices, "auto"):
		return fmt.Errorf("--device: want auto alone, or up to %d devices", maxTunedRanks)
	case f.given("max-ctas") && (f.maxCTAs < 1 || f.maxCTAs > tuning.MaxCTAs):
		return fmt.Errorf("--max-ctas: %d is not from 1 to %d", f.maxCTAs, tuning.MaxCTAs)
	case f.given("group-size") && f.groupSize < 1:
		return errors.New("--group-size: must be at least 1")
	case f.first.bytes < 1 || f.first.bytes > tuning.MaxBytes:
		return fmt.Errorf("--minbytes: %d is not from 1 to %dG", f.first.bytes, tuning.MaxBytes>>30)
	case f.last.given && (f.last.bytes < f.first.bytes || f.last.bytes > tuning.MaxBytes):
		return fmt.Errorf("--maxbytes: %d is not from --minbytes, %d, to %dG", f.last.bytes, f.first.bytes, tuning.MaxBytes>>30)
	case f.given("stepfactor") && (f.factor < 2 || f.factor > maxSizes):
		return fmt.Errorf("--stepfactor: %d is not from 2 to %d", f.factor, maxSizes)
	case f.prune < 1 || math.IsNaN(f.prune):
		return fmt.Errorf("--prune: %v is not 1 or more", f.prune)
	case f.given("budget") && f.budget <= 0:
		return errors.New("--budget: must be more than 0")
	case f.dryRun && f.output != "":
		return errors.New("--output and --no-save: give only one")
	case f.output != "" && len(f.ranks) > 1:
		return errors.New("--output: a file holds one table, and --ngpus asks for several")
	case !f.dryRun && f.output == "" && tuning.Dir() == "":
		return errors.New("there is no folder for tables: set WEFT_TUNING_DIR to one, or give --output or --no-save")
	}
	return nil
}

func (f *tuneFlags) chosenCases(names []string) ([]tuning.Case, error) {
	hasCollective, err := allowed(strings.FieldsFunc(strings.Join(names, ","), func(r rune) bool { return r == ',' }), tuning.ParseCollective)
	if err != nil {
		return nil, err
	}
	hasElements, err := allowed(f.elements, tuning.ParseElements)
	if err != nil {
		return nil, fmt.Errorf("--elements: %w", err)
	}
	hasBuffers, err := allowed(f.buffers, tuning.ParseBuffers)
	if err != nil {
		return nil, fmt.Errorf("--buffers: %w", err)
	}
	cases := slices.DeleteFunc(tuning.Cases(), func(c tuning.Case) bool {
		return !hasCollective(c.Collective) || !hasElements(c.Elements) || !hasBuffers(c.Buffers)
	})
	if len(cases) == 0 {
		return nil, errors.New("--elements: none suits these collectives; copy is for those without an op, and the rest for those with one")
	}
	return cases, nil
}

// allowed returns a test for being among the named values, which any value passes if none is named.
func allowed[T comparable](names []string, parse func(string) (T, error)) (func(T) bool, error) {
	set := map[T]bool{}
	for _, name := range names {
		value, err := parse(name)
		if err != nil {
			return nil, err
		}
		set[value] = true
	}
	return func(value T) bool { return len(set) == 0 || set[value] }, nil
}

func (f *tuneFlags) sizes(comm *collectives.Comm) (sizes []int64) {
	first, last := int64(f.first.bytes), int64(f.last.bytes)
	if !f.last.given {
		last = max(first, slices.Max(comm.TuningSizes()))
	}
	if f.factor == 0 {
		return tuning.DefaultSizes(first, last)
	}
	for size := first; size <= last; size *= int64(f.factor) {
		sizes = append(sizes, size)
	}
	return sizes
}
