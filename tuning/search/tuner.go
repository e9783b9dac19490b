// Package search finds the fastest choice at each size. It is handed a function that measures, and knows no
// communicator. It serves Weft alone, and promises no compatibility.
package search

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/weft-gpu/weft/tuning"
)

// Subject is what is tuned.
type Subject struct {
	Fingerprint tuning.Fingerprint
	GroupSize   int
	// Candidates lists the distinct ways to carry out a call. Each algorithm and protocol comes with its
	// defaults first, and then with other CTAs and tiles.
	Candidates func(c tuning.Case, bytes int64) []tuning.Candidate
	// Untuned returns the choice that a call gets without a table.
	Untuned func(c tuning.Case, bytes int64) tuning.Choice
	// Measure returns one timing of a trial on the slowest rank, in microseconds. It checks the result before
	// the first, and returns an error that matches ErrWrongResult if that is wrong. Trials of one case and
	// size come together.
	Measure func(ctx context.Context, t tuning.Trial) (float64, error)
	// Anyone is set if several processes search together, in which case Measure returns the same time to all. It reports
	// whether any process passed true. They call it before they stop, so that all stop at the same timing.
	Anyone func(ctx context.Context, own bool) (bool, error)
}

func withDefaults(o tuning.Options) (tuning.Options, error) {
	if len(o.Cases) == 0 {
		o.Cases = tuning.Cases()
	}
	if len(o.Sizes) == 0 {
		o.Sizes = tuning.DefaultSizes(1<<10, 256<<20)
	}
	o.Prune = cmp.Or(o.Prune, tuning.DefaultPrune)
	return o, o.Check()
}

var (
	errBudget        = errors.New("the time budget is spent")
	errPeerCancelled = fmt.Errorf("another process's context ended: %w", context.Canceled)
)

// tuner is one run over a subject.
type tuner struct {
	Subject
	tuning.Options
	deadline    time.Time
	done, total int
	// wrong is the first wrong result.
	wrong error
}

func newTuner(s Subject, o tuning.Options) (*tuner, error) {
	if s.Candidates == nil || s.Untuned == nil || s.Measure == nil {
		return nil, errors.New("the subject needs Candidates, Untuned and Measure")
	}
	o, err := withDefaults(o)
	t := &tuner{Subject: s, Options: o, total: len(o.Cases) * len(o.Sizes)}
	if o.Budget > 0 {
		t.deadline = time.Now().Add(o.Budget)
	}
	return t, err
}

// reasonToStop says why the search must end, or returns nil. All processes agree on whether it must, and on errBudget.
func (t *tuner) reasonToStop(ctx context.Context) error {
	anyone := t.Anyone
	if anyone == nil {
		anyone = func(_ context.Context, own bool) (bool, error) { return own, nil }
	}
	spent := !t.deadline.IsZero() && time.Now().After(t.deadline)
	if stop, err := anyone(ctx, spent || ctx.Err() != nil); err != nil || !stop {
		return err
	}
	switch cancelled, err := anyone(ctx, ctx.Err() != nil); {
	case err != nil:
		return err
	case cancelled:
		return cmp.Or(context.Cause(ctx), errPeerCancelled)
	default:
		return errBudget
	}
}

func (t *tuner) advance(c tuning.Case) {
	if t.done++; t.Progress != nil {
		t.Progress(c, t.done, t.total)
	}
}

// Run measures the subject and returns its table. It blocks until then, or until ctx ends.
//
// If a candidate's result was wrong it finishes all the same, and returns both the table, which does without
// that candidate, and an error that matches [tuning.ErrWrongResult].
func Run(ctx context.Context, s Subject, o tuning.Options) (*tuning.Table, error) {
	t, err := newTuner(s, o)
	if err != nil {
		return nil, err
	}
	table := &tuning.Table{Fingerprint: s.Fingerprint, GroupSize: s.GroupSize}
	for _, c := range t.Cases {
		entry, err := t.tune(ctx, c)
		if errors.Is(err, errBudget) {
			break
		}
		if err != nil {
			return nil, err
		}
		table.Entries = append(table.Entries, entry)
	}
	return table, t.wrong
}

func (t *tuner) tune(ctx context.Context, c tuning.Case) (tuning.Entry, error) {
	entry := tuning.Entry{Case: c}
	var below *point
	for _, size := range t.Sizes {
		p := t.newPoint(c, size)
		if below != nil {
			p.prefer(below.pick, below.steady)
		}
		if err := p.search(ctx, t.Prune); err != nil {
			return entry, err
		}
		if below == nil {
			extend(&entry, 0, p)
		} else if err := t.bridge(ctx, &entry, below, p); err != nil {
			return entry, err
		}
		below = p
		t.advance(c)
	}
	return entry, nil
}

// finestRatio is how close two sizes are when bisection ends. A time can jump at any size, so the sizes that
// get the wrong side of a crossover should be few.
const finestRatio = 1.07

// bridge adds the ranges between two sizes, bisecting until the crossover is placed or makes no difference.
func (t *tuner) bridge(ctx context.Context, entry *tuning.Entry, low, high *point) error {
	middle := between(low.bytes, high.bytes)
	switch {
	case low.pick == high.pick || high.ties(low.pick):
		extend(entry, high.bytes, high)
	case low.ties(high.pick):
		extend(entry, low.bytes+1, high)
	case float64(high.bytes) < finestRatio*float64(low.bytes) || middle <= low.bytes:
		extend(entry, max(middle, low.bytes+1), high)
	default:
		p := t.newPoint(entry.Case, middle)
		p.preferred = nil // Whatever was untuned here is no reason for one more range.
		p.prefer(low.pick, high.pick)
		if err := p.decide(ctx, slices.Concat(low.contenders(), high.contenders())); err != nil {
			return err
		}
		if err := t.bridge(ctx, entry, low, p); err != nil {
			return err
		}
		return t.bridge(ctx, entry, p, high)
	}
	return nil
}

// between returns the geometric middle, in whole cache lines.
func between(low, high int64) int64 {
	return int64(math.Sqrt(float64(low)*float64(high))) &^ 127
}

// extend makes a point's choices apply from a given size upwards.
func extend(e *tuning.Entry, from int64, p *point) {
	r := tuning.Range{FromBytes: from, Choice: p.pick}
	if p.steady != p.pick {
		r.Fallback = p.steady
	}
	if n := len(e.Ranges); n > 0 && e.Ranges[n-1].FromBytes == from {
		e.Ranges = e.Ranges[:n-1]
	}
	if n := len(e.Ranges); n == 0 || n < tuning.MaxRanges && (e.Ranges[n-1].Choice != r.Choice || e.Ranges[n-1].Fallback != r.Fallback) {
		e.Ranges = append(e.Ranges, r)
	}
}
