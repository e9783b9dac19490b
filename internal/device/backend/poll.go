package backend

import (
	"context"
	"runtime"
	"time"
)

// Poll calls done until it reports true or fails, or ctx ends. It spins at first, since a sleep costs more
// than most waits last, and then sleeps for a small share of the time waited so far.
func Poll(ctx context.Context, done func() (bool, error)) error {
	const spin, longestSleep = time.Millisecond, 2 * time.Millisecond
	start := time.Now()
	for {
		if finished, err := done(); finished || err != nil {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		if waited := time.Since(start); waited < spin {
			runtime.Gosched()
		} else {
			time.Sleep(min(waited/16, longestSleep))
		}
	}
}
