package measure

import (
	"bytes"
	"cmp"
	"context"
	"fmt"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/selftest/reference"
	"github.com/weft-gpu/weft/tuning"
)

// Reading a longer output back would take many times as long as timing it, so each rank checks only four samples of that.
const wholeCheckBytes, sampleBytes = 128 << 10, 32 << 10

// sample is a range of bytes in a rank's output.
type sample struct{ Rank, From, To int }

// samples returns a rank's whole output, or its two ends and two ranges at random.
func (t *TrialRunner) samples(r *Rank) (all []sample) {
	n := int(device.Buffer(r.typed.dst).Bytes())
	switch {
	case !t.pattern.Collective.Output().On(r.Index, t.pattern.Root):
		return nil
	case n <= wholeCheckBytes:
		return []sample{{r.Index, 0, n}}
	}
	last := n - sampleBytes
	for _, from := range [...]int{0, r.sampler.IntN(last) &^ 15, r.sampler.IntN(last) &^ 15, last} {
		all = append(all, sample{r.Index, from, from + sampleBytes})
	}
	return all
}

// check makes just one call of the trial, since a second could repair the first one's output. Its error matches
// tuning.ErrWrongResult in every process or in none, since the search goes on after that one.
func (t *TrialRunner) check(ctx context.Context) error {
	samples, poison := make([][]sample, len(t.ranks)), reference.Poison()
	output := func(r *Rank, s sample) cftdev.Buffer { return r.arenas[t.trial.Buffers].dst.Slice(s.From, s.To) }
	err := t.each(ctx, func(r *Rank) (err error) {
		samples[r.slot] = t.samples(r)
		for _, s := range samples[r.slot] {
			err = cmp.Or(err, reference.Fill((*device.Stream)(r.stream), device.Buffer(output(r, s)), poison))
		}
		return err
	})
	if err == nil {
		err = t.run(ctx, t.enqueue)
	}
	if err != nil {
		return err
	}
	var wrong *sample
	err = t.eachLocal(func(r *Rank) error {
		for _, s := range samples[r.slot] {
			got := make([]byte, s.To-s.From)
			if err := cftdev.Download(r.stream, got, output(r, s)); err != nil {
				return err
			}
			if wrong == nil && !bytes.Equal(got, t.pattern.Output(r.Index, s.From, s.To)) {
				wrong = &s
			}
		}
		return nil
	})
	all, err := Gather(ctx, t.ranks[0].Rank, "checking a result", wrong, err)
	if wrong = cmp.Or(all...); err == nil && wrong != nil {
		return fmt.Errorf("rank %d: %w in bytes %d to %d", wrong.Rank, tuning.ErrWrongResult, wrong.From, wrong.To)
	}
	return err
}
