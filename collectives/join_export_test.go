package collectives

import (
	"context"

	"github.com/weft-gpu/weft/internal/job/peers"
)

// Sever drops the rank's connections, as the death of its process would.
func (c *Comm) Sever() { c.shared.health.Monitor.Sever() }

// OnCue calls do when a peer has called SplitPastACue.
func (c *Comm) OnCue(do func()) { c.shared.health.Monitor.Listen("cue", func(int, []byte) { do() }) }

// SplitPastACue is the first Split of a rank that hears from all others, though they hear its cue and then nothing.
func (c *Comm) SplitPastACue(ctx context.Context, ranks []int) (*Comm, error) {
	m := c.shared.health.Monitor
	s, err := c.shared.childSettings(ranks, nil)
	if err != nil {
		return nil, err
	}
	if _, err := m.Exchange(ctx, "Split", peers.Message{}); err != nil {
		return nil, err
	}
	m.Post("cue", nil)
	processes := m.Sub("split 1", ranks)
	defer func() { _ = processes.Close() }()
	return c.initChild(ctx, s, processes)
}
