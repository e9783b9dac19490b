// Package peerstest is a peers.Group whose ranks are goroutines, for tests.
package peerstest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weft-gpu/weft/internal/job/peers"
)

var errClosed = errors.New("it closed the group")

// world is what the ranks share.
type world struct {
	mu      sync.Mutex
	changed *sync.Cond
	ranks   []*Group
	hosts   []int
}

// part is a message that has not been received yet, with its receiver's copies of the files.
type part struct {
	topic string
	peers.Message
}

type post struct {
	rank int
	data []byte
}

// Group is one rank's view. Its listeners and watchers run on a goroutine of its own.
type Group struct {
	*world
	rank int
	// Tamper, if set, changes what this rank sends in an exchange.
	Tamper func(topic string, own peers.Message) peers.Message

	inbox     [][]part // by sender
	exchanges int
	failure   error // the error of every later exchange
	gone      error // why this rank has gone, if it has
	paused    bool
	events    []func() // calls of listeners and watchers that are due
	pending   map[string][]post
	listeners map[string]func(int, []byte)
	watchers  []func(int, error)
}

// New returns the groups of some ranks on one host. They close when the test ends.
func New(t testing.TB, size int) []*Group { return OnHosts(t, make([]int, size)...) }

// OnHosts returns a group per entry of hosts. Files pass only between ranks whose entries are equal.
func OnHosts(t testing.TB, hosts ...int) []*Group {
	w := &world{hosts: hosts}
	w.changed = sync.NewCond(&w.mu)
	var delivering sync.WaitGroup
	for rank := range hosts {
		g := &Group{
			world: w, rank: rank, inbox: make([][]part, len(hosts)),
			pending: map[string][]post{}, listeners: map[string]func(int, []byte){},
		}
		w.ranks = append(w.ranks, g)
		delivering.Go(g.deliver)
	}
	t.Cleanup(func() {
		for _, g := range w.ranks {
			g.Close()
		}
		delivering.Wait()
	})
	return slices.Clone(w.ranks)
}

// Each calls a function for every rank at once, and returns their results by rank.
func Each[T any](ranks int, call func(rank int) (T, error)) ([]T, []error) {
	values, errs := make([]T, ranks), make([]error, ranks)
	var calls sync.WaitGroup
	for rank := range ranks {
		calls.Go(func() { values[rank], errs[rank] = call(rank) })
	}
	calls.Wait()
	return values, errs
}

// Rank implements peers.Group.
func (g *Group) Rank() int { return g.rank }

// Size implements peers.Group.
func (g *Group) Size() int { return len(g.hosts) }

// Host implements peers.Group.
func (g *Group) Host(rank int) int { return slices.Index(g.hosts, g.hosts[rank]) }

// Label implements peers.Group.
func (g *Group) Label(rank int) int { return rank }

// Exchanges returns how many exchanges this rank has sent its part of.
func (g *Group) Exchanges() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.exchanges
}

// Exchange implements peers.Group.
func (g *Group) Exchange(ctx context.Context, topic string, own peers.Message) ([]peers.Message, error) {
	if g.Tamper != nil {
		own = g.Tamper(topic, own)
	}
	if len(own.Data) > peers.MaxBytes || len(own.Files) > peers.MaxFiles {
		return nil, fmt.Errorf("a message of %d bytes and %d files is too large", len(own.Data), len(own.Files))
	}
	defer context.AfterFunc(ctx, func() { g.update(func() {}) })()
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.failure == nil && g.gone != nil {
		g.failure = &peers.AbsentError{Topic: topic, Ranks: []int{g.rank}, Cause: g.gone}
	}
	if g.failure == nil {
		if g.failure = g.send(topic, own); g.failure == nil {
			g.failure = g.await(ctx, topic)
		}
	}
	if g.failure != nil {
		return nil, g.failure
	}
	messages, topics := make([]peers.Message, len(g.inbox)), make([]string, len(g.inbox))
	for rank, parts := range g.inbox {
		messages[rank], topics[rank], g.inbox[rank] = parts[0].Message, parts[0].topic, parts[1:]
	}
	if slices.Min(topics) == slices.Max(topics) {
		return messages, nil
	}
	for _, m := range messages {
		closeFiles(m)
	}
	return nil, &peers.TopicError{Topics: topics}
}

func (g *Group) send(topic string, own peers.Message) error {
	defer g.changed.Broadcast()
	g.exchanges++
	for _, to := range g.ranks {
		if to.gone != nil {
			continue
		}
		copied := peers.Message{Data: bytes.Clone(own.Data)}
		for _, file := range own.Files {
			if to == g || g.hosts[to.rank] != g.hosts[g.rank] {
				break
			}
			descriptor, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
			if err != nil {
				closeFiles(copied)
				return os.NewSyscallError("fcntl", err)
			}
			copied.Files = append(copied.Files, os.NewFile(uintptr(descriptor), file.Name()))
		}
		to.inbox[g.rank] = append(to.inbox[g.rank], part{topic, copied})
	}
	return nil
}

// await returns once every rank's part is in the inbox.
func (g *Group) await(ctx context.Context, topic string) error {
	for ; ; g.changed.Wait() {
		var missing, gone []int
		for rank, parts := range g.inbox {
			if len(parts) > 0 {
				continue
			}
			if missing = append(missing, rank); g.ranks[rank].gone != nil {
				gone = append(gone, rank)
			}
		}
		switch {
		case missing == nil:
			return nil
		case gone != nil:
			return &peers.AbsentError{Topic: topic, Ranks: gone, Cause: g.ranks[gone[0]].gone}
		case ctx.Err() != nil:
			return &peers.AbsentError{Topic: topic, Ranks: missing, Cause: context.Cause(ctx)}
		}
	}
}

func closeFiles(m peers.Message) {
	for _, file := range m.Files {
		_ = file.Close() // This copy was never used.
	}
}

func (w *world) update(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
	w.changed.Broadcast()
}

// Post implements peers.Group.
func (g *Group) Post(topic string, data []byte) {
	g.update(func() {
		for _, to := range g.ranks {
			if to != g && g.gone == nil {
				to.pending[topic] = append(to.pending[topic], post{g.rank, bytes.Clone(data)})
				to.queueListener(topic)
			}
		}
	})
}

// Listen implements peers.Group.
func (g *Group) Listen(topic string, listener func(rank int, data []byte)) {
	g.update(func() {
		g.listeners[topic] = listener
		g.queueListener(topic)
	})
}

func (g *Group) queueListener(topic string) {
	if listener := g.listeners[topic]; listener != nil {
		for _, p := range g.pending[topic] {
			g.events = append(g.events, func() { listener(p.rank, p.data) })
		}
		delete(g.pending, topic)
	}
}

// Watch implements peers.Group.
func (g *Group) Watch(watcher func(rank int, lost error)) {
	g.update(func() {
		g.watchers = append(g.watchers, watcher)
		for _, other := range g.ranks {
			if other != g && other.gone != nil {
				g.queueWatcher(watcher, other)
			}
		}
	})
}

func (g *Group) queueWatcher(watcher func(int, error), of *Group) {
	lost := of.gone
	if errors.Is(lost, errClosed) {
		lost = nil
	}
	g.events = append(g.events, func() { watcher(of.rank, lost) })
}

// Pause holds back this rank's listeners and watchers, or lets them run again.
func (g *Group) Pause(paused bool) { g.update(func() { g.paused = paused }) }

func (g *Group) deliver() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for g.gone == nil {
		if g.paused || len(g.events) == 0 {
			g.changed.Wait()
			continue
		}
		event := g.events[0]
		g.events = g.events[1:]
		g.mu.Unlock()
		event()
		g.mu.Lock()
	}
}

// Close takes the rank out of the group without an error.
func (g *Group) Close() { g.Lose(errClosed) }

// Lose takes the rank out of the group, as if its process had died.
func (g *Group) Lose(cause error) {
	g.update(func() {
		if g.gone != nil {
			return
		}
		g.gone = cause
		for rank, parts := range g.inbox {
			for _, p := range parts {
				closeFiles(p.Message)
			}
			g.inbox[rank] = nil
		}
		for _, other := range g.ranks {
			for _, watcher := range other.watchers {
				other.queueWatcher(watcher, g)
			}
		}
	})
}
