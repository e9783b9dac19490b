package collectives

import (
	"context"
	"errors"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/collectives/internal/measure"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/tuning"
)

// ChoiceOf returns the choice that a call would get.
func (c *Comm) ChoiceOf(collective plan.Collective, dst, src cftdev.Buffer, op Op, options ...CallOption) (tuning.Choice, error) {
	var call engine.Call
	err := c.describe(&call, &arguments{collective, dst, src, op, 0}, options)
	if err == nil {
		err = c.engine.Route(&call)
	}
	return call.Public(), err
}

// MeasureDamaged measures a trial after an element of the first rank's input has been overwritten.
func MeasureDamaged(ctx context.Context, comms []*Comm, t tuning.Trial, element int) error {
	ranks := trialRanks(comms)
	ranks[0].Enqueue = func(s *cftdev.Stream, t tuning.Trial, op engine.Op, dst, src cftdev.Buffer) error {
		return errors.Join(cftdev.Upload(s, src.Slice(element, element+1), []float32{1e9}), comms[0].enqueueTrial(s, t, op, dst, src))
	}
	runner, err := measure.NewTrialRunner(ctx, ranks, comms[0].Size(), t.Bytes)
	if err != nil {
		return err
	}
	_, err = runner.Measure(ctx, t)
	return errors.Join(err, runner.Close())
}
