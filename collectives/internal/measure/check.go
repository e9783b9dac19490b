package measure

import (
	"context"
	"fmt"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/selftest/reference"
	"github.com/weft-gpu/weft/tuning"
)

// output returns the bytes of a rank's output, if it has one.
func (t *TrialRunner) output(r *Rank) device.Buffer {
	var bytes int
	if t.pattern.Collective.Output().On(r.Index, t.pattern.Root) {
		bytes = int(device.Buffer(r.typed.dst).Bytes())
	}
	return device.Buffer(r.arenas[t.trial.Buffers].dst.Slice(0, bytes))
}

// check makes just one call of the trial, since a second could repair the first one's output. Its error matches
// tuning.ErrWrongResult in every process or in none, since the search goes on after that one.
func (t *TrialRunner) check(ctx context.Context) error {
	poison := reference.Poison()
	err := t.each(ctx, func(r *Rank) error { return reference.Fill((*device.Stream)(r.stream), t.output(r), poison) })
	if err == nil {
		err = t.run(ctx, t.enqueue)
	}
	if err != nil {
		return err
	}
	type finding struct{ Rank, Wrong int }
	var own finding
	err = t.eachLocal(func(r *Rank) (err error) {
		if own.Wrong == 0 {
			own.Rank = r.Index
			own.Wrong, err = r.checker.CountWrong(context.WithoutCancel(ctx), t.pattern, r.Index, t.output(r))
		}
		return err
	})
	all, err := Gather(ctx, t.ranks[0].Rank, "checking a result", own, err)
	for _, f := range all {
		if err == nil && f.Wrong != 0 {
			return fmt.Errorf("rank %d: %w in %d elements", f.Rank, tuning.ErrWrongResult, f.Wrong)
		}
	}
	return err
}
