package collectives

import (
	"errors"
	"fmt"
	"sync"

	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/collectives/internal/health"
	"github.com/weft-gpu/weft/internal/device"
)

// pendingAllocs lets one goroutine ask for symmetric memory for each rank in turn: the first rank to ask
// makes it for all.
type pendingAllocs struct {
	mu sync.Mutex
	// unclaimed holds, per rank, what was made for it that it has not asked for yet.
	unclaimed [][]pendingShare
	left      []bool
}

// share is one rank's part of an allocation: a buffer, or a window that the rank has yet to fill.
type share struct {
	buffer device.Buffer
	window *device.WindowRange
}

func (s share) drop(rank int) error {
	if s.window != nil {
		s.window.Skip(rank)
		return nil
	}
	return engine.FreeIfOpen(s.buffer)
}

type pendingShare struct {
	share
	request string
	asker   int
}

func newPendingAllocs(ranks int) pendingAllocs {
	return pendingAllocs{unclaimed: make([][]pendingShare, ranks), left: make([]bool, ranks)}
}

// claim passes a rank's next share to take, calling create if no rank has asked for it yet. Ranks must
// agree on the request. The share stays the rank's next if take fails.
func (p *pendingAllocs) claim(rank int, request string, create func() ([]share, error), take func(share) error) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.left[rank] {
		return health.ErrCommClosed
	}
	if len(p.unclaimed[rank]) == 0 {
		shares, err := create()
		if err != nil {
			return err
		}
		// The asker goes first, so that its bad argument leaves nothing behind for the others to match.
		err = take(shares[rank])
		for peer, s := range shares {
			switch {
			case err != nil || p.left[peer]:
				err = errors.Join(err, s.drop(peer))
			case peer != rank:
				p.unclaimed[peer] = append(p.unclaimed[peer], pendingShare{s, request, rank})
			}
		}
		return err
	}
	next := p.unclaimed[rank][0]
	if next.request != request {
		detail := fmt.Sprintf("rank %d asked for %s, but rank %d for %s", next.asker, next.request, rank, request)
		return &health.Failure{Ranks: []int{rank}, Kind: ErrMismatch, Detail: detail}
	}
	if err := take(next.share); err != nil {
		return err
	}
	p.unclaimed[rank] = p.unclaimed[rank][1:]
	return nil
}

// leave drops what was made for a rank that closes without asking for it.
func (p *pendingAllocs) leave(rank int) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.unclaimed[rank] {
		err = errors.Join(err, s.drop(rank))
	}
	p.unclaimed[rank], p.left[rank] = nil, true
	return err
}
