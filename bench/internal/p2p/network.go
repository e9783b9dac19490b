package p2p

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/weft-gpu/weft/bench/internal/probes"
	"github.com/weft-gpu/weft/bench/internal/report"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/selftest/linkspeed"
	"github.com/weft-gpu/weft/internal/transport"
	"github.com/weft-gpu/weft/internal/transport/links"
)

// flagsBytes comes before a rank's payloads. It has a unit for each sender, and keeps the payloads aligned.
const flagsBytes = 4 << 10

// network is the symmetric memory through which ranks reach each other. It makes no communicator, since one
// needs peer access between all of its ranks and fails as a whole.
type network struct {
	devices   []*device.Device // by rank
	transport device.Transport
	islands   []*island
	refuse    func(pair) error
	begin     func(step string)
}

// island is ranks that all reach each other. A healthy machine is one.
type island struct {
	ranks  []int
	heap   *device.Heap
	memory []device.Buffer // in the order of ranks
}

// connect gives every pair that works an island. It writes the transport, and why other pairs do not work, to results.
func (n *network) connect(ctx context.Context, results *Results) error {
	forced, err := collectives.ParseTransport(results.Config.Transport)
	if err != nil {
		return err
	}
	n.transport = device.Transport(forced)
	err = n.connectAll(ctx, results)
	if errors.Is(err, device.ErrUnavailable) && ctx.Err() == nil {
		// Trying fabric takes a child process for each pair, so that is done only if it is asked for.
		n.transport = cmp.Or(n.transport, n.devices[0].Plain())
		results.Transport = report.Transport{Name: n.transport.String(), Skipped: []string{"one set-up for all ranks: " + reasonOf(err)}}
		err = n.connectPairs(ctx, results)
	}
	if err != nil {
		return err
	}
	for _, i := range n.islands {
		if i.memory, err = i.heap.Alloc(device.Uint8, flagsBytes+results.Config.Bytes); err != nil {
			return fmt.Errorf("--bytes: %w", err)
		}
	}
	return nil
}

// connectAll takes the transport that a communicator would.
func (n *network) connectAll(ctx context.Context, results *Results) error {
	if n.refuse != nil {
		return device.ErrUnavailable
	}
	heap, choice, err := transport.Open(ctx, n.devices, n.transport)
	if err != nil {
		return err
	}
	if choice.Mode.Host { // That is no link between a pair.
		return errors.Join(fmt.Errorf("%w: %v", device.ErrUnavailable, choice.Skipped[len(choice.Skipped)-1]), heap.Close())
	}
	everyone := &island{heap: heap}
	for rank := range n.devices {
		everyone.ranks = append(everyone.ranks, rank)
	}
	n.islands, n.transport = []*island{everyone}, choice.Mode.Transport
	results.Transport = report.Transport{Name: n.transport.String(), Multicast: choice.Mode.Multicast, Counted: choice.Mode.Counted}
	for _, skip := range choice.Skipped {
		if !skip.Mode.Multicast && !skip.Mode.Counted { // Neither is used here.
			results.Transport.Skipped = append(results.Transport.Skipped, skip.String())
		}
	}
	return nil
}

func (n *network) connectPairs(ctx context.Context, results *Results) error {
	for _, p := range results.openPairs() {
		if p.from > p.to {
			continue
		}
		n.begin(fmt.Sprintf("the link check of ranks %d and %d", p.from, p.to))
		if err := n.claim(p); err != nil {
			results.exclude(p, NoAccess, reasonOf(err))
		} else if err := n.prove(ctx, p); ctx.Err() != nil {
			return context.Cause(ctx)
		} else if err != nil {
			results.exclude(p, Failed, reasonOf(err))
		}
	}
	for _, ranks := range coverPairs(len(n.devices), results.openPairs()) {
		heap, err := device.NewHeap(ctx, n.devicesOf(ranks...), device.Mode{Transport: n.transport})
		if err != nil {
			return fmt.Errorf("connecting ranks %v: %w", ranks, err)
		}
		n.islands = append(n.islands, &island{ranks: ranks, heap: heap})
	}
	return nil
}

// claim says why the driver does not connect a pair.
func (n *network) claim(p pair) error {
	if n.refuse != nil {
		return n.refuse(p)
	}
	return device.CheckMode(n.devicesOf(p.from, p.to), device.Mode{Transport: n.transport})
}

// prove makes the bounded write and read-back that a communicator would, in both directions.
func (n *network) prove(ctx context.Context, p pair) error {
	devices := n.devicesOf(p.from, p.to)
	if n.transport != device.Fabric {
		return links.Check(ctx, devices, device.Mode{Transport: n.transport})
	}
	heap, _, err := transport.Open(ctx, devices, device.Fabric) // It tries fabric where a fault does no harm.
	if err != nil {
		return err
	}
	return heap.Close()
}

func (n *network) devicesOf(ranks ...int) (devices []*device.Device) {
	for _, rank := range ranks {
		devices = append(devices, n.devices[rank])
	}
	return devices
}

func reasonOf(err error) string {
	return strings.NewReplacer(device.ErrUnavailable.Error()+": ", "", "\n", "; ").Replace(err.Error())
}

// coverPairs returns sets of ranks that hold every working pair and no other. It keeps them few, since each
// takes memory and address space. working has both directions of a pair or neither.
func coverPairs(ranks int, working []pair) (sets [][]int) {
	for _, p := range working {
		if slices.ContainsFunc(sets, p.within) {
			continue
		}
		set := []int{p.from, p.to}
		for rank := range ranks {
			if !slices.ContainsFunc(set, func(member int) bool { return !slices.Contains(working, pair{member, rank}) }) {
				set = append(set, rank)
			}
		}
		slices.Sort(set)
		sets = append(sets, set)
	}
	return sets
}

func (n *network) islandOf(p pair) *island {
	return n.islands[slices.IndexFunc(n.islands, func(i *island) bool { return p.within(i.ranks) })]
}

// lane returns the way from p.from to p.to. It names a place in the memory of each, in bytes.
func (n *network) lane(p pair, own, theirs int) linkspeed.Lane {
	i := n.islandOf(p)
	rank, peer := slices.Index(i.ranks, p.from), slices.Index(i.ranks, p.to)
	_, start, _ := i.heap.Locate(i.memory[peer], peer) // It is the heap's own.
	lane := linkspeed.NewLane(i.heap.Endpoints(), len(i.ranks), rank, peer)
	lane.Local, lane.Offset = i.memory[rank].Ptr()+device.Ptr(own), uint64(start)+uint64(theirs)
	return lane
}

// flagLane is the lane on which p.from raises its flag at p.to, and sees that of p.to.
func (n *network) flagLane(p pair) linkspeed.Lane {
	return n.lane(p, p.to*probes.UnitBytes, p.from*probes.UnitBytes)
}

// lowerFlags zeroes those that a rank's peers raise.
func (n *network) lowerFlags(rank int) (err error) {
	for _, i := range n.islands {
		if member := slices.Index(i.ranks, rank); member >= 0 {
			err = errors.Join(err, n.devices[rank].Zero(i.memory[member].Slice(0, flagsBytes)))
		}
	}
	return err
}

func (n *network) close() (err error) {
	for _, i := range n.islands {
		err = errors.Join(err, i.heap.Close())
	}
	return err
}
