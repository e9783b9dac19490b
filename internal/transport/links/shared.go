package links

import (
	"context"
	"fmt"
	"math/rand/v2"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/job/agree"
	"github.com/weft-gpu/weft/internal/job/peers"
)

const topic = "the link check"

// sharedChecker is one rank's part of a check between processes.
type sharedChecker struct {
	checker
	group peers.Group
	own   *rank
}

// CheckShared is Trace for one rank per process. It is collective, and every rank gets the same result.
// All ranks transfer at once, each to another, so the number of exchanges is linear in the ranks.
func CheckShared(ctx context.Context, d *device.Device, mode device.Mode, group peers.Group) (sums Sums, err error) {
	c := &sharedChecker{group: group}
	if c.heap, err = device.NewSharedHeap(ctx, d, mode, group); err != nil {
		return sums, err
	}
	err = c.prepare(ctx, d)
	for _, s := range steps(c.heap.Endpoints().Mode) {
		for round := 0; round < len(c.ranks) && err == nil; round++ {
			err = c.round(ctx, s, round)
		}
	}
	var all []Sums
	if err == nil {
		sums, err = c.trySums(ctx, []*rank{c.own}, func(string) {})
		all, err = agree.Gather(ctx, group, topic+": sums", sums, err)
	}
	for _, theirs := range all {
		sums = sums.And(theirs)
	}
	// The last exchange has shown that no peer is still making a transfer.
	if closed := c.close(); err == nil {
		err = agree.On(ctx, group, topic+": closing", closed)
	}
	return sums, err
}

func (c *sharedChecker) prepare(ctx context.Context, d *device.Device) (err error) {
	type peerInfo struct {
		ID    string
		Start uint64
	}
	c.timeout, err = device.SetupTimeout()
	everyone, err := agree.Gather(ctx, c.group, topic, peerInfo{d.Info().ID, rand.Uint64()}, err)
	if err != nil {
		return err
	}
	c.value = everyone[0].Start>>1 + 1
	for index, g := range everyone {
		c.value++
		c.ranks = append(c.ranks, &rank{index: index, name: fmt.Sprintf("rank %d (%.64s)", c.group.Label(index), g.ID), outbox: c.value})
	}
	c.own = c.ranks[c.group.Rank()]
	if c.own.memory, err = c.heap.AllocShared(ctx, device.Uint8, memoryBytes); err != nil {
		return err
	}
	return agree.On(ctx, c.group, topic+": loading", c.setUp(ctx, c.own))
}

// round has each rank transfer to the rank that is round places after it. For a multicast, only rank number round sends.
func (c *sharedChecker) round(ctx context.Context, s step, round int) (err error) {
	if round == 0 && !s.multicast && !c.heap.Endpoints().OwnAccess {
		return nil
	}
	size, base := len(c.ranks), c.value+1
	defer func() { c.value = base + uint64(size) }()
	sender, targets := c.ranks[round], c.ranks
	if !s.multicast {
		sender, targets = c.ranks[(c.own.index+size-round)%size], []*rank{c.ranks[(c.own.index+round)%size]}
	}
	// Each rank writes a value of its own, so that data from the wrong one does not pass.
	if c.value = base + uint64(c.own.index); !s.multicast || sender == c.own {
		err = c.transfer(ctx, s, c.own, targets)
	}
	name := fmt.Sprintf("%s: %s %d", topic, s.name, round)
	if err := agree.On(ctx, c.group, name, err); err != nil || s.reads {
		return err
	}
	c.value = base + uint64(sender.index)
	return agree.On(ctx, c.group, name+", arrival", c.checkArrival(s, sender, c.own))
}
