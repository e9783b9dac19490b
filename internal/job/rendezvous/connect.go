package rendezvous

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-gpu/weft/internal/job/peers"
)

const (
	concurrentDials = 16
	// probeInterval is how often rank 0 checks that a rank which has yet to connect is alive.
	probeInterval = 250 * time.Millisecond
)

// connector makes a rank's connections: it dials the lower ranks, and the higher ones dial it.
type connector struct {
	*joiner
	mesh        *mesh
	roster      []offer
	credentials credentials
	slots       chan struct{}
	// refusals has room for an error about each rank that no longer listens.
	refusals chan error

	mu       sync.Mutex
	obstacle error // the last failure to reach a lower rank
}

// connectAll gives the mesh a link to every other rank. Rank 0 notices any death, and every rank notices rank 0.
func (j *joiner) connectAll(ctx context.Context, m *mesh, roster []offer) error {
	working, stop := context.WithCancel(ctx)
	c := &connector{joiner: j, mesh: m, roster: roster, slots: make(chan struct{}, concurrentDials), refusals: make(chan error, len(roster))}
	c.credentials = credentials{
		key: roster[0].Secret, sameUser: j.config.AllGather == nil && j.config.Token == "", bareUnix: true, tls: j.tls,
	}
	incoming := newAcceptor(c.credentials.to(j.own.Rank), len(roster), j.log, j.listeners()...)
	defer incoming.close()
	var workers sync.WaitGroup
	defer workers.Wait()
	defer stop()
	for rank := range roster {
		if rank < j.own.Rank {
			workers.Go(func() { c.dial(working, rank) })
		} else if rank > 0 && j.own.Rank == 0 {
			workers.Go(func() { c.probe(working, rank) })
		}
	}
	defer j.remind(ctx, c.describe)()
	inbound := map[int]*channel{} // by rank, until the link's other connection comes
	defer func() {
		for _, half := range inbound {
			half.close()
		}
	}()
	// After a death the others go on connecting for a while: one that left a link half made would seem dead too.
	var refusal error
	var linger <-chan time.Time
	for {
		missing, err := m.unlinked()
		fault := cmp.Or(Told(err), err, refusal)
		if blamesAll(fault, missing) {
			return c.explain(ctx, fault, missing)
		}
		if fault != nil && linger == nil {
			linger = time.After(deathLinger)
		}
		select {
		case peer := <-incoming.arrivals:
			c.admit(peer, inbound)
		case <-m.linksChanged:
		case err := <-c.refusals:
			refusal = cmp.Or(refusal, err)
		case <-linger:
			return c.explain(ctx, fault, missing)
		case <-ctx.Done():
			return c.explain(ctx, fault, missing)
		}
	}
}

func (c *connector) describe() string {
	missing, _ := c.mesh.unlinked() // connectAll reports a death.
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.obstacle != nil {
		return waitingFor(missing, "to connect: "+c.obstacle.Error())
	}
	return waitingFor(missing, "to connect")
}

func (c *connector) admit(peer arrival, inbound map[int]*channel) {
	rank := peer.offer.Rank
	in := inbound[rank]
	delete(inbound, rank)
	switch {
	case rank <= c.own.Rank || rank >= len(c.roster) || c.mesh.linked(rank):
		peer.close()
	case peer.offer.Simplex:
		if in != nil {
			in.close() // The dialer has begun again.
		}
		inbound[rank] = peer.channel
		peer.welcome()
	default:
		// The welcome is queued as the link is recorded, so no rank is done before rank 0 knows of it.
		c.mesh.attach(rank, peer.channel, cmp.Or(in, peer.channel), note{}.frame(kindNote))
	}
}

func blamesAll(fault error, ranks []int) bool {
	absent, ok := errors.AsType[*peers.AbsentError](fault)
	return !slices.ContainsFunc(ranks, func(rank int) bool { return !ok || !slices.Contains(absent.Ranks, rank) })
}

func (c *connector) explain(ctx context.Context, fault error, missing []int) error {
	if len(missing) == 0 {
		return fault
	}
	if fault != nil {
		// A rank that failed stops listening just before it says why.
		pause(ctx, 50*time.Millisecond)
		if _, err := c.mesh.unlinked(); err != nil {
			return err
		}
		return fault
	}
	cause := context.Cause(ctx)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.obstacle != nil {
		cause = fmt.Errorf("%w (%w)", c.obstacle, cause)
	}
	return absentFromJoin(fmt.Errorf("rank %d has no connection to them: %w", c.own.Rank, cause), missing...)
}

func (c *connector) dial(ctx context.Context, rank int) {
	for attempt := 0; ; attempt++ {
		simplex := c.roster[rank].Host != c.own.Host
		out, gone, err := c.open(ctx, rank, simplex)
		in := out
		if err == nil && simplex {
			if in, gone, err = c.open(ctx, rank, false); err != nil {
				out.close()
			}
		}
		if err == nil {
			c.mesh.attach(rank, out, in)
			return
		}
		if gone {
			if errors.Is(err, unix.ECONNREFUSED) {
				err = whyGone(rank, err)
			}
			c.refusals <- absentFromJoin(err, rank)
			return
		}
		if ctx.Err() == nil {
			c.mu.Lock()
			c.obstacle = err
			c.mu.Unlock()
		}
		if !backOff(ctx, attempt) {
			return
		}
	}
}

// open returns a connection that a rank has taken.
func (c *connector) open(ctx context.Context, rank int, simplex bool) (peer *channel, gone bool, err error) {
	if peer, gone, err = c.reach(ctx, rank); err == nil {
		err = peer.introduce(ctx, offer{Rank: c.own.Rank, Simplex: simplex})
	}
	return peer, gone, err
}

func (c *connector) probe(ctx context.Context, rank int) {
	for pause(ctx, probeInterval) && !c.mesh.linked(rank) {
		peer, gone, err := c.reach(ctx, rank)
		if err == nil {
			peer.close()
		} else if gone && !c.mesh.linked(rank) {
			c.refusals <- absentFromJoin(whyGone(rank, err), rank)
			return
		}
	}
}

// reach tries all of a rank's addresses at once, and keeps the first that leads to it. gone means that
// trying again is of no use.
func (c *connector) reach(ctx context.Context, rank int) (peer *channel, gone bool, err error) {
	select {
	case c.slots <- struct{}{}:
		defer func() { <-c.slots }()
	case <-ctx.Done():
		return nil, false, context.Cause(ctx)
	}
	endpoints := c.endpoints(c.roster[rank])
	if len(endpoints) == 0 {
		return nil, true, fmt.Errorf("rank %d is on another host than rank %d, but the address is for one host", rank, c.own.Rank)
	}
	racing, cancel := context.WithCancel(ctx)
	defer cancel()
	channels, failures := make([]*channel, len(endpoints)), make([]error, len(endpoints))
	var attempts sync.WaitGroup
	for i, at := range endpoints {
		attempts.Go(func() {
			if channels[i], failures[i] = c.credentials.to(rank).connect(racing, at); failures[i] == nil {
				cancel()
			}
		})
	}
	attempts.Wait()
	refused, unsure := false, false
	for i, failure := range failures {
		switch {
		case failure == nil && peer == nil:
			peer = channels[i]
		case failure == nil:
			channels[i].close()
		case errors.Is(failure, unix.ECONNREFUSED):
			refused = true
		case !errors.Is(failure, unix.ENETUNREACH):
			unsure = true
		}
	}
	if peer != nil {
		return peer, false, nil
	}
	return nil, refused && !unsure, fmt.Errorf("rank %d cannot reach rank %d: %w", c.own.Rank, rank, errors.Join(failures...))
}

func (c *connector) endpoints(peer offer) (all []endpoint) {
	if peer.Host == c.own.Host {
		return []endpoint{{"unix", peer.Unix}}
	}
	for _, address := range peer.TCP {
		if host, port, err := net.SplitHostPort(address); err == nil && host == "" {
			address = net.JoinHostPort(c.rankZeroHost, port)
		}
		all = append(all, endpoint{"tcp", address})
	}
	return all
}

// to returns the credentials of one rank's listener. Hosts may share a private address, and a port, so
// reaching some rank of the job is not enough.
func (c credentials) to(rank int) credentials {
	c.key = fmt.Sprintf("%s/%d", c.key, rank)
	return c
}
