package collectives

import (
	"context"
	"errors"
	"time"

	"github.com/weft-gpu/weft/internal/job/rendezvous"
)

// AgreeAndThen is a Shrink that calls do in place of the set-up, and then tries to agree again.
func (c *Comm) AgreeAndThen(ctx context.Context, do func()) error {
	patience := func(int) time.Duration { return time.Minute }
	_, next, err := c.shared.health.Monitor.Survivors(ctx, 0, patience)
	if err != nil {
		return err
	}
	defer func() { _ = next.Close() }()
	time.Sleep(200 * time.Millisecond) // Its proposal may still be queued.
	do()
	if _, _, err = next.Survivors(ctx, 0, patience); errors.Is(err, rendezvous.ErrExpelled) {
		return ErrExcluded
	}
	return err
}
