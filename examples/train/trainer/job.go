// Package trainer is the train example's data-parallel loop. Each rank has all the weights, a part of each
// batch, and a share of the optimiser's state.
package trainer

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math"
	"sync"
	"time"

	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/examples/internal/lm"
)

// Job is what to train. It is the same on every rank.
type Job struct {
	Text      *Text
	Path      string // of the checkpoint
	Batch     int    // the rows in a step, over all ranks
	Steps     int    // the step to stop at
	SaveEvery int
	LogEvery  int
	Rate      float32
	// Grow is how long the survivors of a failure wait for replacements, or 0 if none will come.
	Grow time.Duration
	Log  *log.Logger // Only rank 0 writes to it.
}

// Check refuses settings that are out of range.
func (j *Job) Check(ranks int) error {
	switch {
	case j.Batch < ranks || j.Batch > 4096:
		return fmt.Errorf("-batch is %d: want from one row for each of %d ranks to 4096", j.Batch, ranks)
	case j.Steps < 1 || j.Steps > math.MaxInt32:
		return fmt.Errorf("-steps is %d: want 1 to %d", j.Steps, math.MaxInt32)
	case j.SaveEvery < 1 || j.LogEvery < 1:
		return fmt.Errorf("-save-every is %d and -log-every is %d: want 1 or more", j.SaveEvery, j.LogEvery)
	case j.Grow < 0 || j.Grow > time.Hour:
		return fmt.Errorf("-grow is %v: want 0s to 1h", j.Grow)
	case !(j.Rate > 0 && j.Rate <= 1):
		return fmt.Errorf("-rate is %v: want more than 0, and at most 1", j.Rate)
	}
	return nil
}

// RunLocal trains with all ranks in this process.
func (j *Job) RunLocal(ctx context.Context, comms []*collectives.Comm, start *lm.Checkpoint) (err error) {
	// Loading a kernel waits for the GPU's running ones, so set every rank up before any starts.
	var ranks []*rank
	defer func() {
		for _, r := range ranks {
			err = errors.Join(err, r.close())
		}
	}()
	for _, comm := range comms {
		r, err := newRank(ctx, comm, j, start.Shape)
		if err != nil {
			return err
		}
		ranks = append(ranks, r)
	}
	var running sync.WaitGroup
	for _, r := range ranks {
		running.Go(func() {
			if _, err := r.run(ctx, start); err != nil {
				r.comm.Abort(err) // Otherwise the other ranks wait until they time out.
			}
		})
	}
	running.Wait()
	return comms[0].Err()
}

// RunJoined trains as one process of a job, and goes on without any that die or stall, or with their replacements.
func (j *Job) RunJoined(ctx context.Context, comm *collectives.Comm, last *lm.Checkpoint) error {
	for full := comm.Size(); ; {
		r, err := newRank(ctx, comm, j, last.Shape) // The device compiles only the first time.
		if err == nil {
			last, err = r.run(ctx, last)
			err = errors.Join(err, r.close())
		}
		if err == nil {
			return comm.Close()
		}
		comm.Abort(err) // This does nothing if a peer failed first.
		<-comm.Done()
		cause := comm.Err()
		if !errors.Is(cause, collectives.ErrLost) && !errors.Is(cause, collectives.ErrTimeout) {
			return err
		}
		if comm, err = comm.Shrink(ctx); err != nil {
			return err
		}
		if comm.Rank() == 0 {
			j.Log.Printf("shrinking after a failure: %v", cause)
		}
		if j.Grow > 0 && comm.Size() < full {
			comm = j.grow(ctx, comm)
		}
	}
}

// grow returns a communicator of the whole job, or else the one that it was given. The replacements only call Join.
func (j *Job) grow(ctx context.Context, comm *collectives.Comm) *collectives.Comm {
	ctx, cancel := context.WithTimeout(ctx, j.Grow)
	defer cancel()
	grown, err := comm.Grow(ctx)
	if err == nil {
		return grown
	}
	if comm.Rank() == 0 {
		j.Log.Printf("going on without replacements: %v", err)
	}
	return comm
}

// run trains to the end. It returns the rank's last good checkpoint, after a failure too.
func (r *rank) run(ctx context.Context, last *lm.Checkpoint) (*lm.Checkpoint, error) {
	if err := r.restore(ctx, last); err != nil {
		return last, err
	}
	r.logf("training %d parameters on %d ranks (%s) from step %d", r.Parameters(), r.comm.Size(), r.comm.Device().Info().Name, r.step)
	for {
		next, err := r.checkpoint(ctx)
		if err == nil && r.comm.Rank() == 0 {
			err = next.Save(r.job.Path)
		}
		if err != nil {
			return last, err
		}
		if last = next; r.step >= r.job.Steps {
			break
		}
		if err := r.trainFor(ctx, min(r.job.SaveEvery, r.job.Steps-r.step)); err != nil {
			return last, err
		}
	}
	r.logf("saved step %d in %q", r.step, r.job.Path)
	// If rank 0 dies before the file is written, another must still be here to write it.
	if err := r.comm.Barrier(r.Stream); err != nil {
		return last, err
	}
	return last, r.comm.Wait(ctx, r.Stream)
}

func (r *rank) trainFor(ctx context.Context, steps int) error {
	for range steps {
		loss, err := r.train(ctx)
		if err != nil {
			return err
		}
		if !(loss <= math.MaxFloat32) {
			return fmt.Errorf("the loss is %v at step %d: try a lower -rate", loss, r.step)
		}
		if r.step == 1 || r.step%r.job.LogEvery == 0 {
			r.logf("step %d loss %.6f", r.step, loss)
		}
	}
	return nil
}

func (r *rank) logf(format string, args ...any) {
	if r.comm.Rank() == 0 {
		r.job.Log.Printf(format, args...)
	}
}
