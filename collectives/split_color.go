package collectives

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/weft-gpu/weft/collectives/internal/health"
	"github.com/weft-gpu/weft/internal/job/agree"
)

// SplitByColor is [Comm.Split] for ranks that do not know their whole team. Those that pass the same color form one,
// in the order of their keys, and then of their ranks. A negative color gives a nil Comm and no error.
//
// It blocks until every rank has called it, in one process too, so each rank needs a goroutine of its own. One goroutine that
// drives several knows their teams, and uses Split. If a rank does not come within the timeout, or ctx ends during the
// wait, the communicator fails.
func (c *Comm) SplitByColor(ctx context.Context, color, key int, options ...Option) (*Comm, error) {
	child, err := c.splitByColor(ctx, colorKey{color, key}, options)
	return child, failed("SplitByColor", err)
}

type colorKey struct{ Color, Key int }

func (c *Comm) splitByColor(ctx context.Context, own colorKey, options []Option) (*Comm, error) {
	if err := c.ready(ctx); err != nil {
		return nil, err
	}
	// A bad option must be refused before the peers count this rank as having come.
	if _, err := c.shared.childSettings([]int{c.rank}, options); err != nil {
		return nil, err
	}
	all, err := c.gatherColors(ctx, own)
	if err != nil {
		return nil, err
	}
	var ranks []int
	for rank, other := range all {
		if own.Color >= 0 && other.Color == own.Color {
			ranks = append(ranks, rank)
		}
	}
	slices.SortStableFunc(ranks, func(a, b int) int { return cmp.Compare(all[a].Key, all[b].Key) })
	return c.splitInto(ctx, ranks, options)
}

func (c *Comm) gatherColors(ctx context.Context, own colorKey) (all []colorKey, err error) {
	if m := c.shared.health.Monitor; m != nil {
		err = c.health.CollectiveStep(c.warnOfWaits(ctx), "SplitByColor", func(ctx context.Context) (err error) {
			all, err = agree.Gather(ctx, m, "the colors of a Split", own, nil)
			return err
		})
		return all, err
	}
	round, err := c.shared.colors.enter(c.rank, c.Size(), own)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, time.Duration(c.health.Timeout.Load()), health.ErrTooLong)
	defer cancel()
	return round.all, c.health.AwaitLocalRanks(ctx, "SplitByColor", round.arrived)
}

// colors collects those of ranks that are all in this process.
type colors struct {
	mu sync.Mutex
	// round is nil unless some ranks are waiting for others.
	round *colorRound
}

// colorRound is by rank. An entry of all may be read once that of arrived is closed.
type colorRound struct {
	all     []colorKey
	arrived []chan struct{}
	missing map[int]bool
}

func (c *colors) enter(rank, ranks int, own colorKey) (*colorRound, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.round == nil {
		c.round = &colorRound{all: make([]colorKey, ranks), missing: map[int]bool{}}
		for peer := range ranks {
			c.round.arrived, c.round.missing[peer] = append(c.round.arrived, make(chan struct{})), true
		}
	}
	round := c.round
	if !round.missing[rank] {
		return nil, errors.New("another call of this rank is still waiting in it")
	}
	round.all[rank] = own
	close(round.arrived[rank])
	if delete(round.missing, rank); len(round.missing) == 0 {
		c.round = nil
	}
	return round, nil
}
