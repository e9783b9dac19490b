// Train teaches a small language model to predict the next byte of a file. See docs/training.md.
//
//	go run ./examples/train -text README.md -ranks 2
//	weft run -n 4 --tolerate 1 -- ./train -text README.md
//	weft run -n 4 --restart 1 -- ./train -text README.md -grow 1m
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"log"
	"os"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/examples/internal/lm"
	"github.com/weft-gpu/weft/examples/train/trainer"
)

func main() {
	if err := run(context.Background(), os.Args[1:], os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, args []string, out io.Writer) (err error) {
	job, shape := trainer.Job{Log: log.New(out, "", 0)}, lm.Shape{Context: 4}
	flags := flag.NewFlagSet("train", flag.ExitOnError)
	text := flags.String("text", "", "the `file` to learn from (required)")
	device := flags.String("device", "auto", "auto, cpu or cuda:N; with no launcher, also a list with commas")
	ranks := flags.Int("ranks", 2, "the ranks in this process, if no launcher started it")
	rate := flags.Float64("rate", 0.005, "the learning rate")
	flags.StringVar(&job.Path, "model", "model.weft", "the `file` to save in, and to go on from if it exists")
	flags.IntVar(&job.Steps, "steps", 200, "the step to stop at")
	flags.IntVar(&job.Batch, "batch", 64, "the bytes to predict in each step, over all ranks")
	flags.IntVar(&job.SaveEvery, "save-every", 100, "the steps between checkpoints")
	flags.IntVar(&job.LogEvery, "log-every", 20, "the steps between lines of output")
	flags.DurationVar(&job.Grow, "grow", 0, "how long to wait for a process to replace one that died")
	flags.IntVar(&shape.Width, "width", 32, "the model's width")
	flags.IntVar(&shape.Blocks, "blocks", 2, "the model's blocks")
	if err := flags.Parse(args); err != nil {
		return err
	}
	if *text == "" || flags.NArg() > 0 {
		return errors.New("usage: train -text FILE [flags]; -help lists them")
	}
	job.Rate, shape.Hidden = float32(*rate), 4*shape.Width

	launched := collectives.FromEnv()
	alone := errors.Is(launched.Err(), collectives.ErrNoLauncher)
	if !alone {
		*ranks = launched.Size()
	}
	if err := errors.Join(job.Check(*ranks), shape.Check()); err != nil {
		return err
	}
	if job.Text, err = trainer.OpenText(*text); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, job.Text.Close()) }()
	start, err := startingPoint(job.Path, shape)
	if err != nil {
		return err
	}
	if alone {
		return lm.WithRanks(ctx, *device, *ranks, func(comms []*collectives.Comm) error { return job.RunLocal(ctx, comms, start) })
	}

	dev, err := cftdev.Open(*device)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dev.Close()) }()
	comm, err := collectives.Join(ctx, dev, launched)
	if err != nil {
		return err
	}
	return job.RunJoined(ctx, comm, start)
}

// startingPoint refuses a file that it cannot go on from, since training would overwrite it.
func startingPoint(path string, shape lm.Shape) (*lm.Checkpoint, error) {
	saved, err := lm.Load(path)
	if errors.Is(err, fs.ErrNotExist) {
		return lm.Untrained(shape, 1), nil
	}
	if err == nil && saved.Shape != shape {
		return nil, fmt.Errorf("%q holds a model of %+v, not %+v: match -width and -blocks, or give another -model", path, saved.Shape, shape)
	}
	return saved, err
}
