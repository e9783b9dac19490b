package collectives

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/collectives/internal/multinode"
	"github.com/weft-gpu/weft/internal/device"
)

const (
	// lingerGrace lets NCCL send a closing rank's last trailer, which may leave after the rank's kernels have ended.
	lingerGrace = 50 * time.Millisecond
	// abortGrace is how long Close waits for NCCL to clean up, so that a process does not exit in the middle of that.
	abortGrace = 2 * time.Second
)

// span is what a rank has in a communicator of several domains.
type span struct {
	*multinode.Rank
	comm *Comm
	link *link
	// captures counts the caller's calls that went into graphs. It needs comm.mu.
	captures  uint64
	diagnosis diagnosis
}

func newSpan(c *Comm, l *link, rank *multinode.Rank) *span {
	sp := &span{Rank: rank, comm: c, link: l}
	sp.diagnosis.progresses, sp.diagnosis.closed = make([]*progress, l.Size()), map[int]*multinode.Counts{}
	l.Listen(progressTopic, sp.diagnosis.hear)
	l.Listen(tallyTopic, sp.diagnosis.hearTally)
	return sp
}

// collective queues a call that has been described. The caller holds comm.mu, as for all that follow.
func (sp *span) collective(s *device.Stream, call engine.Call, dst, src device.Buffer) error {
	if err := sp.Check(&call.Descriptor); err != nil {
		return err
	}
	if call.Collective.MovesData() {
		s.Uses(dst, src)
	}
	return sp.segments(s, call, []engine.Segment{{Count: call.Count, Input: call.Input, Output: call.Output}})
}

func (sp *span) segments(s *device.Stream, call engine.Call, segments []engine.Segment) error {
	return sp.enqueue(s, &entry{call: multinode.Shown(call.Descriptor)}, func(ctx context.Context) error {
		return sp.Collective(ctx, s, &call, segments)
	})
}

// transfer uses the net even inside a domain, since one kernel must serve both sides.
func (sp *span) transfer(s *device.Stream, out, in end) error {
	c := sp.comm
	return sp.enqueue(s, &entry{send: out.transfer(), receive: in.transfer()}, func(ctx context.Context) error {
		if out.Peer == c.rank && in.Peer == c.rank {
			return c.engine.EnqueueSendRecv(s, engine.Side{Buffer: out.Buffer, Peer: c.teamRank}, engine.Side{Buffer: in.Buffer, Peer: c.teamRank})
		}
		for _, e := range [...]*end{&out, &in} {
			if e.exists() {
				s.Uses(e.Buffer)
			}
		}
		return sp.Transfer(ctx, s, out.Side, in.Side)
	})
}

func (sp *span) enqueue(s *device.Stream, e *entry, queue func(context.Context) error) error {
	c := sp.comm
	c.stream.Store(s)
	before := c.engine.Captures()
	err := queue(sp.link.ctx)
	if errors.Is(err, multinode.ErrTorn) {
		if c.Err() == nil {
			c.abort(abortedBy(c.rank, "stopped", err))
		}
		return cmp.Or(c.refusal(s), err)
	}
	if err != nil {
		return err
	}
	if c.engine.Captures() != before {
		sp.captures++
	}
	c.record(e)
	return nil
}

// close ends the net. The rank's kernels have been interrupted, so none vouches for what it leaves.
func (sp *span) close(failed bool) {
	if tally, err := sp.Counts(); err == nil && !failed {
		text, _ := json.Marshal(tally) // It cannot fail.
		sp.link.Post(tallyTopic, text)
	}
	gpu := sp.Device.Info().GPU
	if gpu && !failed {
		time.Sleep(lingerGrace)
	}
	sp.Net.Abort()
	if gpu && !sp.Engine.Order().Captured() {
		select {
		case <-sp.Net.Ended():
		case <-time.After(abortGrace):
		}
	}
}
