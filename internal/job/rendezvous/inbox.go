package rendezvous

import (
	"context"
	"slices"
	"time"
)

// inbox is what a group has received. One goroutine, which runs only while there is work, takes events in
// order and calls the listeners and watchers, so a slow one holds up no other group.
type inbox struct {
	events      []event
	dispatching bool
	// changed is closed when something has happened, if anyone is waiting.
	changed chan struct{}

	parts     [][]event // by rank
	listeners map[string]func(rank int, data []byte)
	unheard   map[string][]event
	watchers  []*watcher
	// departed lists the ranks that have gone, in that order. The rest is by rank.
	departed     []int
	gone, exited []bool
	lost         []error
	// unanswered is how long a ping has been out, or 0.
	unanswered []time.Duration
}

type watcher struct {
	tell func(rank int, lost error)
	told int // how many of departed
}

func newInbox(size int) inbox {
	return inbox{
		parts: make([][]event, size), gone: make([]bool, size), exited: make([]bool, size), lost: make([]error, size),
		unanswered: make([]time.Duration, size),
		listeners:  map[string]func(int, []byte){}, unheard: map[string][]event{},
	}
}

// Listen implements peers.Group. The listener is called on another goroutine.
func (g *Group) Listen(topic string, listener func(rank int, data []byte)) {
	g.mesh.mu.Lock()
	defer g.mesh.mu.Unlock()
	g.listeners[topic] = listener
	g.events = append(g.unheard[topic], g.events...)
	delete(g.unheard, topic)
	g.startDispatch()
}

// Watch implements peers.Group. The function is called on another goroutine.
func (g *Group) Watch(tell func(rank int, lost error)) {
	g.mesh.mu.Lock()
	defer g.mesh.mu.Unlock()
	g.watchers = append(g.watchers, &watcher{tell: tell})
	g.startDispatch()
}

// CatchUp returns once the listeners and watchers have had all that has arrived, or ctx ends. Groups keep no order
// among themselves, so this is how to learn what a rank said on g before it did something on another group.
func (g *Group) CatchUp(ctx context.Context) {
	g.mesh.mu.Lock()
	defer g.mesh.mu.Unlock()
	for g.dispatching && g.closed == nil && ctx.Err() == nil {
		g.wait(ctx, nil)
	}
}

func (g *Group) enqueue(e event) {
	if _, member := g.rankOf[e.from]; !member {
		g.mesh.discard(e)
		return
	}
	g.events = append(g.events, e)
	g.startDispatch()
}

func (g *Group) startDispatch() {
	if !g.dispatching && g.closed == nil {
		g.dispatching = true
		go g.dispatch()
	}
}

func (g *Group) dispatch() {
	mu := &g.mesh.mu
	mu.Lock()
	defer mu.Unlock()
	for g.closed == nil {
		var call func()
		behind := slices.IndexFunc(g.watchers, func(w *watcher) bool { return w.told < len(g.departed) })
		// A late listener gets a rank's posts before a late watcher hears that the rank has gone.
		overdue := len(g.events) > 0 && g.gone[g.rankOf[g.events[0].from]]
		switch {
		case behind >= 0 && !overdue:
			w := g.watchers[behind]
			rank := g.departed[w.told]
			lost := g.lost[rank]
			w.told++
			call = func() { w.tell(rank, lost) }
		case len(g.events) > 0:
			e := g.events[0]
			g.events[0], g.events = event{}, g.events[1:]
			call = g.handle(e)
		default:
			g.dispatching = false
			g.wake()
			return
		}
		if call != nil {
			mu.Unlock()
			call()
			mu.Lock()
		}
	}
}

// handle applies an event, and returns the listener's call if there is one to make.
func (g *Group) handle(e event) func() {
	rank := g.rankOf[e.from]
	switch e.kind {
	case kindPost:
		listener := g.listeners[e.topic]
		if listener == nil {
			g.unheard[e.topic] = append(g.unheard[e.topic], e)
			return nil
		}
		g.mesh.collect(e)
		return func() { listener(rank, e.data) }
	case kindExchange:
		if g.failed == nil {
			g.parts[rank] = append(g.parts[rank], e)
		} else {
			g.mesh.discard(e)
		}
	case kindLeave:
		g.mesh.collect(e)
		if !g.gone[rank] {
			g.gone[rank], g.lost[rank], g.departed = true, e.lost, append(g.departed, rank)
			g.exited[rank] = e.exited
		}
	case kindPing:
		g.mesh.collect(e)
		g.tell(g.id, kindPong, nil, rank)
	case kindPong:
		g.mesh.collect(e)
		g.unanswered[rank] = 0
	default:
		g.mesh.collect(e)
		g.hear(rank, e.frame)
	}
	g.wake()
	return nil
}

func (g *Group) wake() {
	if g.changed != nil {
		close(g.changed)
		g.changed = nil
	}
}

// wait releases mesh.mu until the group changes or the ticker fires, and reports whether it was the ticker.
func (g *Group) wait(ctx context.Context, ticks <-chan time.Time) (ticked bool) {
	if g.changed == nil {
		g.changed = make(chan struct{})
	}
	changed := g.changed
	g.mesh.mu.Unlock()
	defer g.mesh.mu.Lock()
	select {
	case <-ticks:
		return true
	case <-changed:
	case <-ctx.Done():
	}
	return false
}

func (g *Group) discardParts() {
	for _, parts := range g.parts {
		g.mesh.discard(parts...)
	}
	clear(g.parts)
}

func (g *Group) discardAll() {
	g.discardParts()
	g.mesh.discard(g.events...)
	g.events = nil
	for _, posts := range g.unheard {
		g.mesh.discard(posts...)
	}
	clear(g.unheard)
}
