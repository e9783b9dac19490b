package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/cmd/weft/internal/tuneview"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/procgroup"
	"github.com/weft-gpu/weft/internal/procgroup/jobcomm"
	"github.com/weft-gpu/weft/tuning"
)

// verifyCost is about how many times as long as tuning a verifying pass takes.
const verifyCost = 3

// tuneRun is one weft tune.
type tuneRun struct {
	*tuneFlags
	cases          []tuning.Case
	via            collectives.Transport
	options        []collectives.Option
	stdout, stderr io.Writer
	processes      *procgroup.Group // nil if all ranks are in this process

	opened     []*cftdev.Device
	samples    *tuning.SampleWriter
	samplesErr error
}

func (r *tuneRun) run(ctx context.Context, _ *cobra.Command, processes *procgroup.Group) (err error) {
	r.processes = processes
	defer func() {
		for _, d := range r.opened {
			err = errors.Join(err, d.Close())
		}
	}()
	if r.processes != nil {
		r.ranks = []int{1}
	}
	devices, err := r.openDevices()
	if err != nil {
		return fmt.Errorf("--device: %w", err)
	}
	if len(r.ranks) == 0 {
		r.ranks = []int{max(len(devices), 2)}
	}
	if r.samplesTo != "" {
		file, openErr := os.Create(r.samplesTo)
		if openErr == nil {
			defer func() { err = errors.Join(err, r.samplesErr, file.Close()) }()
			r.samples, openErr = tuning.NewSampleWriter(file)
		}
		if openErr != nil {
			return fmt.Errorf("--samples: %w", openErr)
		}
	}
	// Tuning takes about as long for each rank, so the budget is shared out by ranks.
	left, ranksLeft := r.budget, 0
	for _, ranks := range r.ranks {
		ranksLeft += ranks
	}
	for _, ranks := range r.ranks {
		team := make([]*cftdev.Device, ranks)
		for rank := range team {
			team[rank] = devices[rank%len(devices)]
		}
		took, teamErr := r.team(ctx, team, left/time.Duration(ranksLeft)*time.Duration(ranks))
		if r.processes != nil {
			return teamErr
		}
		if teamErr != nil {
			err = errors.Join(err, fmt.Errorf("%d ranks: %w", ranks, teamErr))
		}
		left, ranksLeft = left-took, ranksLeft-ranks
	}
	return err
}

func (r *tuneRun) openDevices() (devices []*cftdev.Device, err error) {
	names := r.devices
	if r.processes != nil {
		names = []string{r.processes.Deal(names)}
	} else if names[0] == "auto" {
		d, err := r.open("auto")
		if err != nil || !d.Info().GPU {
			return []*cftdev.Device{d}, err
		}
		if names, err = cftdev.GPUs(); err != nil {
			return nil, err
		}
	}
	if len(r.ranks) > 0 {
		names = names[:min(len(names), slices.Max(r.ranks))]
	}
	for _, name := range names {
		d, err := r.open(name)
		if err != nil {
			return nil, err
		}
		devices = append(devices, d)
	}
	return devices, nil
}

// open opens a device once, however it is spelt.
func (r *tuneRun) open(name string) (*cftdev.Device, error) {
	d, err := cftdev.Open(name)
	if err != nil {
		return nil, err
	}
	for _, earlier := range r.opened {
		if earlier.Info().ID == d.Info().ID {
			return earlier, d.Close()
		}
	}
	r.opened = append(r.opened, d)
	return d, nil
}

// connect returns the ranks of this process.
func (r *tuneRun) connect(ctx context.Context, devices []*cftdev.Device) ([]*collectives.Comm, error) {
	options := append(slices.Clip(r.options), collectives.WithoutTuningTable())
	if r.processes == nil {
		return collectives.NewLocal(ctx, devices, options...)
	}
	comm, err := jobcomm.Join(ctx, devices[0], r.via, r.timeout, options...)
	if err != nil {
		return nil, err
	}
	for _, warning := range comm.TransportInfo().Warnings {
		_, _ = fmt.Fprintln(r.stderr, "weft: warning:", warning) // A warning that cannot be shown stops nothing.
	}
	return []*collectives.Comm{comm}, nil
}

// team tunes one communicator, and returns how much of the budget that took.
func (r *tuneRun) team(ctx context.Context, devices []*cftdev.Device, budget time.Duration) (took time.Duration, err error) {
	comms, err := r.connect(ctx, devices)
	if err != nil {
		return 0, err
	}
	start := time.Now()
	defer func() {
		took = time.Since(start)
		for _, c := range comms {
			err = errors.Join(err, c.Close())
		}
	}()
	progress, endProgress := tuneview.Progress(r.stderr)
	options := tuning.Options{Cases: r.cases, Sizes: r.sizes(comms[0]), Prune: r.prune, Progress: progress, Record: r.recorder(comms[0])}
	if r.budget > 0 {
		if options.Budget = max(budget, 1); r.verify {
			options.Budget = max(budget/(1+verifyCost), 1)
		}
	}
	table, err := collectives.Tune(ctx, comms, options)
	endProgress()
	if err != nil {
		return 0, err
	}
	if len(table.Entries) == 0 {
		return 0, errors.New("--budget: it ended before any case was finished")
	}
	if err := errors.Join(tuneview.WriteTable(r.stdout, table, len(r.cases), time.Since(start)), r.save(table)); err != nil {
		return 0, err
	}
	if err := r.processes.Meet(ctx, r.timeout, "saving the table"); err != nil || !r.verify {
		return 0, err
	}
	if r.budget > 0 {
		options.Budget = max(budget-time.Since(start), 1)
	}
	options.Progress, endProgress = tuneview.Progress(r.stderr)
	comparisons, err := collectives.VerifyTuning(ctx, comms, table, options)
	endProgress()
	return 0, errors.Join(err, tuneview.WriteComparisons(r.stdout, comparisons, len(table.Entries)*(2*len(options.Sizes)-1)))
}

func (r *tuneRun) recorder(comm *collectives.Comm) func(tuning.Sample) {
	if r.samples == nil {
		return nil
	}
	return func(s tuning.Sample) {
		if err := r.samples.Write(tuning.Observation{Ranks: comm.Size(), MaxCTAs: comm.MaxCTAs(), Sample: s}); err != nil {
			r.samplesErr = fmt.Errorf("--samples: %w", err)
		}
	}
}

func (r *tuneRun) save(table *tuning.Table) error {
	if r.dryRun {
		return nil
	}
	path := cmp.Or(r.output, filepath.Join(tuning.Dir(), table.Fingerprint.FileName()))
	if err := table.Save(path); err != nil {
		return err
	}
	_, err := fmt.Fprintf(r.stdout, "Saved in %q\n", path)
	return err
}
