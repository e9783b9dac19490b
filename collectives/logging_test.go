package collectives_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// cancelOnLog ends a context with the first line about a wait as its cause. Ranks that share a GPU log a warning first.
type cancelOnLog context.CancelCauseFunc

func (cancel cancelOnLog) Write(line []byte) (int, error) {
	if bytes.Contains(line, []byte("waiting for")) {
		cancel(errors.New(string(line)))
	}
	return len(line), nil
}

func TestALongWaitBetweenProcessesLogsTheAwaitedRank(t *testing.T) {
	buffer := made(testdev.Shared(t).Alloc(cftdev.Uint8, 16))(t)
	defer func() { assert.NoError(t, buffer.Free()) }()
	var waits sync.WaitGroup
	defer waits.Wait()
	for name, call := range map[string]func(context.Context, *collectives.Comm) error{
		"Alloc":    func(ctx context.Context, c *collectives.Comm) error { return errorOf(c.Alloc(ctx, cftdev.Uint8, 16)) },
		"Register": func(ctx context.Context, c *collectives.Comm) error { return errorOf(c.Register(ctx, buffer)) },
		"Reserve": func(ctx context.Context, c *collectives.Comm) error {
			return errorOf(c.Reserve(ctx, collectives.Needs{}))
		},
		"Split": func(ctx context.Context, c *collectives.Comm) error { return errorOf(c.Split(ctx, nil)) },
	} {
		ctx, cancel := context.WithCancelCause(t.Context())
		logger := slog.New(slog.NewTextHandler(cancelOnLog(cancel), &slog.HandlerOptions{Level: slog.LevelWarn}))
		c := newJoinedTeam(t, 2, collectives.WithLogger(logger)).comms[0]
		waits.Go(func() {
			assert.Error(t, call(ctx, c))
			assert.ErrorContains(t, context.Cause(ctx), "waiting for ranks [1] to come to "+name)
		})
	}
}
