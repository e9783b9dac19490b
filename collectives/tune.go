package collectives

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/collectives/internal/health"
	"github.com/weft-gpu/weft/collectives/internal/measure"
	"github.com/weft-gpu/weft/tuning"
	"github.com/weft-gpu/weft/tuning/search"
)

const (
	smallestTunedBytes                       = 1 << 10
	largestTunedBytes, largestHostTunedBytes = 256 << 20, 4 << 20
	// mostTunedMemory is per device. Well before that, calls run at the memory's rate and only take longer to time.
	mostTunedMemory = 4 << 30
)

// Tune measures the ways in which a communicator can carry out its calls, and returns a table of the fastest.
// comms is its ranks in this process, in order. The table steers communicators that are made later: pass it to
// [WithTuningTable], or save it in [tuning.Dir] under its fingerprint's file name. If a candidate's result
// was wrong, Tune returns both a table that does without it and an error that matches [tuning.ErrWrongResult].
//
// Tune blocks for seconds, or until ctx ends. Meanwhile the communicator must have no other calls, and its
// devices should be idle. Each rank takes a stream and four buffers of the largest size, of which the
// communicator's pool keeps two. That size is by default the last of [Comm.TuningSizes].
//
// After [Join] comms is one rank, and every process calls Tune with the same Cases, Sizes and Prune, or all get
// [ErrMismatch]. They all get the same table, or all an error. All stop when one's budget or ctx ends, which
// is noticed between timings, and leaves the communicator usable.
func Tune(ctx context.Context, comms []*Comm, options tuning.Options) (table *tuning.Table, err error) {
	err = withSubject(ctx, comms, &options, "no table", nil, func(s search.Subject) (err error) {
		table, err = search.Run(ctx, s, options)
		return err
	})
	return table, failed("Tune", err)
}

// VerifyTuning times a table's picks beside the untuned ones and the best forced ones, at the options' sizes and
// half way between them. It skips cases that the table lacks, ignores Prune, and returns what it has compared even
// with an error. It blocks, and needs what [Tune] does. After [Join] every process passes the same table.
func VerifyTuning(ctx context.Context, comms []*Comm, table *tuning.Table, options tuning.Options) (all []tuning.Comparison, err error) {
	name, refusal := "", table.Check()
	if refusal == nil {
		name = "table " + table.String()
	}
	err = withSubject(ctx, comms, &options, name, refusal, func(s search.Subject) (err error) {
		all, err = search.Verify(ctx, s, table, options)
		return err
	})
	return all, failed("VerifyTuning", err)
}

// TuningSizes returns the sizes that [Tune] measures by default: from 1 KiB to 256 MiB, or to 4 MiB on cpu, or
// as far as 4 GiB or a quarter of a device's memory allows. It never blocks.
func (c *Comm) TuningSizes() []int64 {
	largest := int64(largestTunedBytes)
	members := c.orZero().shared.members
	sharing := map[string]int64{}
	for _, m := range members {
		sharing[m.Info.ID]++
	}
	for _, m := range members {
		info := m.Info
		if !info.GPU {
			largest = min(largest, largestHostTunedBytes)
		}
		for largest > smallestTunedBytes && 4*largest*sharing[info.ID] > min(mostTunedMemory, cmp.Or(info.MemoryBytes/4, mostTunedMemory)) {
			largest /= 2
		}
	}
	return tuning.DefaultSizes(smallestTunedBytes, largest)
}

// withSubject calls use in every process or in none. table names what is verified, and refusal says what is wrong with it.
func withSubject(ctx context.Context, comms []*Comm, options *tuning.Options, table string, refusal error, use func(search.Subject) error) error {
	if len(comms) == 0 || !comms[0].valid() || !slices.Equal(comms, comms[0].shared.local) {
		return errors.New("comms must be all the ranks of one communicator that are in this process, in order")
	}
	if ctx == nil {
		return errNoContext
	}
	first := comms[0]
	if err := first.launcher.CheckOneDomain("a table steers one domain"); err != nil {
		return err
	}
	if err := first.agreeOnSearch(ctx, options, table, refusal); err != nil {
		return err
	}
	runner, err := measure.NewTrialRunner(ctx, trialRanks(comms), first.Size(), slices.Max(options.Sizes))
	if err != nil {
		return err
	}
	team := first.shared.team
	typical := func(c tuning.Case, bytes int64) engine.Descriptor {
		return engine.Typical(c, bytes, first.Size(), first.MaxCTAs())
	}
	err = use(search.Subject{
		Fingerprint: team.Fingerprint, GroupSize: team.Machine().GroupSize, Measure: runner.Measure,
		Candidates: func(c tuning.Case, bytes int64) []tuning.Candidate {
			return team.Estimator.Choosable(typical(c, bytes))
		},
		Untuned: func(c tuning.Case, bytes int64) tuning.Choice { return team.Machine().Untuned(typical(c, bytes)) },
		Anyone: func(ctx context.Context, own bool) (bool, error) {
			all, err := measure.Gather(ctx, first.health, "deciding whether to go on tuning", own, nil)
			return slices.Contains(all, true), err
		},
	})
	if err != nil {
		return errors.Join(err, runner.Close())
	}
	return runner.Agree(ctx, runner.Close())
}

func trialRanks(comms []*Comm) (ranks []*measure.Rank) {
	for _, c := range comms {
		barrier := func(s *cftdev.Stream) error { return c.Barrier(s) }
		ranks = append(ranks, &measure.Rank{Rank: c.health, Alloc: c.Alloc, Barrier: barrier, Enqueue: c.enqueueTrial})
	}
	return ranks
}

// enqueueTrial overrides all of the communicator's defaults.
func (c *Comm) enqueueTrial(s *cftdev.Stream, t tuning.Trial, op engine.Op, dst, src cftdev.Buffer) error {
	return c.Collective(s, t.Collective, dst, src, Op{code: op}, 0, WithAlgorithm(t.Choice.Algorithm),
		WithProtocol(Protocol(t.Choice.Protocol)), WithMaxCTAs(t.Choice.CTAs), WithTileBytes(t.Choice.TileBytes), WithDeterministic(false))
}

// agreeOnSearch fills in the options' sizes, and fails in every process unless all are ready for the same search.
func (c *Comm) agreeOnSearch(ctx context.Context, options *tuning.Options, table string, refusal error) error {
	var unready error
	for _, local := range c.shared.local {
		unready = cmp.Or(unready, local.ready(ctx))
	}
	refusal = cmp.Or(unready, options.Check(), refusal)
	if len(options.Sizes) == 0 {
		options.Sizes = c.TuningSizes()
	}
	cases := options.Cases
	if len(cases) == 0 {
		cases = tuning.Cases()
	}
	all, err := measure.Gather(ctx, c.health, "Tune", []string{
		table, fmt.Sprint("Cases ", cases), fmt.Sprint("Sizes ", options.Sizes), fmt.Sprint("Prune ", cmp.Or(options.Prune, tuning.DefaultPrune)),
	}, refusal)
	if err != nil {
		return err
	}
	if mismatch := health.CompareSettings(all, "passed"); mismatch != nil {
		return c.publicError(mismatch)
	}
	return nil
}
