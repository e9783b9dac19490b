package rendezvous

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/internal/job/peers"
)

// Group is one rank's view of a job, or of some of its ranks. It must be closed.
//
// Messages take effect in order, so an Exchange returns only after the listeners have had what the other
// ranks posted before it. A listener or watcher must therefore not wait for an Exchange, CatchUp or Survivors.
type Group struct {
	mesh *mesh
	id   groupID
	rank int
	// members holds each rank's number in the job, and rankOf is its inverse.
	members []int
	rankOf  map[int]int
	hosts   []int
	// labels is nil unless the group is a Section.
	labels []int

	// The rest is guarded by mesh.mu.
	inbox
	// closed says why the group can no longer be used.
	closed    error
	failed    *peers.AbsentError
	agreement agreement
}

var _ peers.Group = (*Group)(nil)

// Rank returns this rank's number in the group.
func (g *Group) Rank() int { return g.rank }

// Size returns the number of ranks, including those that have gone.
func (g *Group) Size() int { return len(g.members) }

// Host returns the lowest rank with the same boot and network namespace as rank.
func (g *Group) Host(rank int) int { return g.hosts[rank] }

// Label implements peers.Group.
func (g *Group) Label(rank int) int {
	if g.labels == nil {
		return rank
	}
	return g.labels[rank]
}

// Exited reports whether a rank is known to have closed the group, or its process to have ended. It is false for one
// that is only stopped or out of reach, or has cut this rank off. It is settled by the time that watchers hear of the rank.
// A group that is closed goes on learning of processes that end, while the job has another open.
func (g *Group) Exited(rank int) bool {
	g.mesh.mu.Lock()
	defer g.mesh.mu.Unlock()
	return g.exited[rank] || g.mesh.peers[g.members[rank]].exited
}

func (m *mesh) newGroup(id groupID, members []int) *Group {
	g := &Group{mesh: m, id: id, members: members, rankOf: map[int]int{}, inbox: newInbox(len(members))}
	lowest := map[string]int{}
	for rank, member := range members {
		host := m.peers[member].host
		if _, seen := lowest[host]; !seen {
			lowest[host] = rank
		}
		g.rankOf[member], g.hosts = rank, append(g.hosts, lowest[host])
	}
	g.rank, g.agreement.ranks = g.rankOf[m.rank], make([]peerState, len(members))
	switch {
	case errors.Is(m.down, errClosed):
		g.closed = errClosed
	case m.groups[id] != nil || m.retired[id] && m.down == nil:
		g.closed = errors.New("a group of that name has been made before")
	default:
		m.groups[id] = g
		for _, e := range m.early[id] {
			g.enqueue(e)
		}
		delete(m.early, id)
		for _, member := range members {
			if m.peers[member].ended {
				g.enqueue(m.departure(member))
			}
		}
	}
	return g
}

func (id groupID) child(label string) groupID {
	sum := sha256.Sum256(append(id[:], label...))
	return groupID(sum[:len(id)])
}

// Sub returns the group of some of g's ranks, in the order given. It sends nothing. The members pass the same
// list and name, which they use only once on g. The result closes independently of g, and may outlive it.
// If the list is wrong or the name used, every Exchange on the result says so.
func (g *Group) Sub(name string, ranks []int) *Group {
	m := g.mesh
	sorted := slices.Compact(slices.Sorted(slices.Values(ranks)))
	if !slices.Contains(ranks, g.rank) || len(sorted) != len(ranks) || sorted[0] < 0 || sorted[len(sorted)-1] >= g.Size() {
		return &Group{mesh: m, members: []int{m.rank}, hosts: []int{0}, inbox: newInbox(1), closed: fmt.Errorf(
			"group %q has ranks %v, which must be distinct, from 0 to %d, and include %d", name, ranks, g.Size()-1, g.rank)}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.newGroup(g.id.child(fmt.Sprintf("%q %v", name, ranks)), g.membersOf(ranks))
}

// Section is a Sub whose errors give each rank its number in g.
func (g *Group) Section(name string, ranks []int) *Group {
	section := g.Sub(name, ranks)
	if section.Size() == len(ranks) {
		section.labels = slices.Clone(ranks)
	}
	return section
}

func (g *Group) membersOf(ranks []int) []int {
	members := make([]int, len(ranks))
	for i, rank := range ranks {
		members[i] = g.members[rank]
	}
	return members
}

func (g *Group) broadcast(f frame, files *sharedFiles) {
	for _, member := range g.members {
		g.mesh.send(member, f, files)
	}
}

func checkSizes(topic string, m peers.Message) error {
	switch {
	case len(topic) > maxTopicBytes:
		return fmt.Errorf("topic %.64q has %d bytes, but may have at most %d", topic, len(topic), maxTopicBytes)
	case len(m.Data) > peers.MaxBytes:
		return fmt.Errorf("the message for %q has %d bytes, but may have at most %d", topic, len(m.Data), peers.MaxBytes)
	case len(m.Files) > peers.MaxFiles:
		return fmt.Errorf("the message for %q has %d files, but may have at most %d", topic, len(m.Files), peers.MaxFiles)
	}
	return nil
}

// Post sends data to every other rank, without waiting. It is dropped, and that is logged, if it is too large,
// or for a rank that already has 64 MiB waiting.
func (g *Group) Post(topic string, data []byte) {
	if err := checkSizes(topic, peers.Message{Data: data}); err != nil {
		g.mesh.log.Error("dropping a post", "error", err)
		return
	}
	f := frame{kind: kindPost, group: g.id, topic: topic, data: bytes.Clone(data)}
	g.mesh.mu.Lock()
	defer g.mesh.mu.Unlock()
	if g.closed == nil {
		g.broadcast(f, nil)
	}
}

// Exchange implements peers.Group. A message that is too large, or has a closed file, is refused without
// counting as a call.
func (g *Group) Exchange(ctx context.Context, topic string, own peers.Message) ([]peers.Message, error) {
	if err := checkSizes(topic, own); err != nil {
		return nil, err
	}
	files, err := shareFiles(own.Files)
	if err != nil {
		return nil, err
	}
	f := frame{kind: kindExchange, group: g.id, topic: topic, data: bytes.Clone(own.Data)}
	defer g.remind(ctx, topic, func() []int {
		waiting, _ := g.awaited()
		return waiting
	})()
	g.mesh.mu.Lock()
	defer g.mesh.mu.Unlock()
	if g.closed == nil && g.failed == nil {
		g.broadcast(f, files)
	}
	files.release()
	for g.failed == nil {
		waiting, gone := g.awaited()
		switch {
		case g.closed != nil:
			g.failExchanges([]int{g.rank}, g.closed)
		case len(waiting) == 0:
			return g.takeParts(topic, own.Data)
		case len(gone) > 0 && !g.dispatching: // Listeners and watchers learn why first.
			blamed := g.toBlame(gone)
			g.failExchanges(blamed, whyGone(g.Label(blamed[0]), g.lost[blamed[0]]))
		case ctx.Err() != nil:
			g.failExchanges(waiting, context.Cause(ctx))
		default:
			g.wait(ctx, nil)
		}
	}
	return nil, &peers.AbsentError{Topic: topic, Ranks: slices.Clone(g.failed.Ranks), Cause: g.failed.Cause}
}

// awaited returns the ranks whose part has not come, and those of them that have gone.
func (g *Group) awaited() (waiting, gone []int) {
	for rank, parts := range g.parts {
		if rank != g.rank && len(parts) == 0 {
			waiting = append(waiting, rank)
			if g.gone[rank] {
				gone = append(gone, rank)
			}
		}
	}
	return waiting, gone
}

// toBlame returns those of the gone ranks that died, if any did. The others may have left only because of that.
func (g *Group) toBlame(gone []int) []int {
	dead := slices.DeleteFunc(slices.Clone(gone), func(rank int) bool { return !died(g.lost[rank]) })
	if len(dead) == 0 {
		return gone
	}
	return dead
}

func (g *Group) failExchanges(ranks []int, cause error) {
	g.failed = &peers.AbsentError{Cause: cause}
	for _, rank := range ranks {
		g.failed.Ranks = append(g.failed.Ranks, g.Label(rank))
	}
	g.discardParts()
}

func (g *Group) takeParts(topic string, own []byte) ([]peers.Message, error) {
	messages, topics := make([]peers.Message, g.Size()), make([]string, g.Size())
	messages[g.rank].Data, topics[g.rank] = own, topic
	for rank, parts := range g.parts {
		if rank != g.rank {
			g.mesh.collect(parts[0])
			messages[rank], topics[rank] = peers.Message{Data: parts[0].data, Files: parts[0].files}, parts[0].topic
			g.parts[rank] = slices.Delete(parts, 0, 1)
		}
	}
	if !slices.ContainsFunc(topics, func(t string) bool { return t != topic }) {
		return messages, nil
	}
	for _, message := range messages {
		closeFiles(message.Files)
	}
	return nil, &peers.TopicError{Topics: topics}
}

// Close leaves the group, and closes the job's connections if it was the last. It waits for what is queued to
// be sent, but not for a peer that has taken nothing for 1 s, and for at most 5 s. A listener or watcher may
// call it, so one that is running may outlast it. It always returns nil.
func (g *Group) Close() error {
	g.close(frame{kind: kindBye})
	return nil
}

func (g *Group) close(bye frame) {
	m := g.mesh
	m.mu.Lock()
	if g.closed != nil {
		m.mu.Unlock()
		return
	}
	g.closed = errClosed
	g.discardAll()
	g.wake()
	m.retire(g.id)
	last, links := len(m.groups) == 0, m.allLinks()
	if last {
		for rank := range m.peers {
			m.send(rank, bye, nil)
		}
		m.shutDown(errClosed)
	} else {
		g.broadcast(frame{kind: kindLeave, group: g.id}, nil)
	}
	m.mu.Unlock()
	flush(links, true)
	if last {
		m.cut(links, errClosed)
	}
}

// Sever drops every connection of the job at once, as kill -9 would. It is for tests. This rank's groups
// see all others lost, and must still be closed.
func (g *Group) Sever() {
	m := g.mesh
	m.mu.Lock()
	m.shutDown(errSevered)
	links := m.allLinks()
	m.mu.Unlock()
	m.cut(links, errSevered)
}
