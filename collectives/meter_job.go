package collectives

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/collectives/internal/health"
	"github.com/weft-gpu/weft/internal/job/agree"
	"github.com/weft-gpu/weft/tuning"
)

// pooled returns every process's value. It does not heed ctx's end, which only one process may have seen; the
// communicator's timeout bounds the wait.
func pooled[T any](ctx context.Context, c *Comm, topic string, own T) (all []T, err error) {
	if c.shared.health.Monitor == nil {
		return []T{own}, nil
	}
	err = c.health.CollectiveStep(context.WithoutCancel(ctx), topic, func(ctx context.Context) (err error) {
		all, err = agree.Gather(ctx, c.shared.health.Monitor, topic, own, nil)
		return err
	})
	return all, err
}

// outcome is how a step of tuning ended in one process. As an error, it is another process's.
type outcome struct {
	Problem string
	Wrong   bool
}

func (o outcome) Error() string { return o.Problem }

func (o outcome) Is(target error) bool { return o.Wrong && target == tuning.ErrWrongResult }

// settleStep returns an error in every process if any passes one. They all match tuning.ErrWrongResult or none
// does, since the search goes on after that one.
func (c *Comm) settleStep(ctx context.Context, topic string, own error) error {
	var mine outcome
	if own != nil {
		mine = outcome{fmt.Sprintf("%.*s", 4000, own), errors.Is(own, tuning.ErrWrongResult)}
	}
	all, err := pooled(ctx, c, topic, mine)
	if own != nil && !mine.Wrong {
		return own
	}
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(all, func(o outcome) bool { return o.Problem != "" && !o.Wrong }); i >= 0 {
		return all[i]
	}
	if i := slices.IndexFunc(all, func(o outcome) bool { return o.Wrong }); i >= 0 && own == nil {
		return all[i]
	}
	return own
}

// compareSearches fails unless every process would search in the same way.
func (c *Comm) compareSearches(ctx context.Context, own []string) error {
	all, err := pooled(ctx, c, "comparing the tuning options", own)
	if err != nil {
		return err
	}
	if mismatch := health.CompareSettings(all, "passed"); mismatch != nil {
		return c.publicError(mismatch)
	}
	return nil
}
