package device

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weft-gpu/weft/internal/device/backend"
)

var (
	errNoGraph       = errors.New("graph is nil or was not made by Capture")
	errGraphWritable = fmt.Errorf("graph: %w", errWritable)
	errGraphClosed   = fmt.Errorf("graph is %w", ErrClosed)
)

// capture is one call of Capture.
type capture struct {
	origin *queue
	ended  atomic.Bool

	mu   sync.Mutex
	used map[*allocation]struct{}
	// foreign has the buffers that are in no allocation.
	foreign map[Buffer]struct{}
	// histories has one for each of its streams.
	histories map[*queue]*history
	ranks     []*capturedRank
	capturedRoom
}

// capturedRank is a rank's part in a graph.
type capturedRank struct {
	order    *Order
	launches uint64
	// follows is the graph's launches of other ranks that this one's follow.
	follows history
}

// add notes a launch at the end of one of the capture's histories, and returns it.
func (c *capture) add(o *Order, h *history) point {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.IndexFunc(c.ranks, func(r *capturedRank) bool { return r.order == o })
	if i < 0 {
		i, c.ranks = len(c.ranks), append(c.ranks, &capturedRank{order: o})
	}
	r := c.ranks[i]
	r.launches++
	_ = r.follows.merge(h.snapshot(nil)...) // Only the device's history can fail.
	return point{rank: o, launch: r.launches}
}

func (c *capture) use(buffers ...Buffer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, b := range buffers {
		if b.allocation != nil {
			c.used[b.allocation] = struct{}{}
		} else if b.device != nil {
			c.foreign[b] = struct{}{}
		}
	}
}

// Uses notes that work being captured on s touches the buffers, so that Graph.Launch can refuse to replay it
// once one is freed. It does nothing outside a Capture call.
func (s *Stream) Uses(buffers ...Buffer) {
	q, err := s.lockToLook()
	if err != nil {
		return
	}
	defer q.unlock()
	if c := q.ownCapture(); c != nil {
		c.use(buffers...)
	}
}

// Graph is captured work. It is safe for concurrent use.
type Graph struct {
	device  *Device
	graph   backend.Graph
	used    []*allocation
	foreign []Buffer
	ranks   []*capturedRank
	demands [][]demand

	mu     sync.Mutex // the driver's graphs are not safe for concurrent use
	closed bool
}

// Capture returns a graph of the work that record queues on s. If record fails or panics, the work is
// dropped and the stream stays usable.
func (s *Stream) Capture(record func() error) (*Graph, error) {
	if record == nil {
		return nil, errors.New("record is nil")
	}
	c, err := s.beginCapture()
	if err != nil {
		return nil, err
	}
	defer c.freeEvents()
	defer c.discard()
	if err := record(); err != nil {
		return nil, err
	}
	return c.finish()
}

func (s *Stream) beginCapture() (*capture, error) {
	q, err := s.lock()
	if err != nil {
		return nil, err
	}
	defer q.unlock()
	if err := q.refuseCapture(); err != nil {
		return nil, err
	}
	if err := q.stream.BeginCapture(); err != nil {
		return nil, err
	}
	q.capture = &capture{origin: q, used: map[*allocation]struct{}{}, foreign: map[Buffer]struct{}{}, histories: map[*queue]*history{}}
	return q.capture, nil
}

// discard drops an unfinished capture. If the device is closed, its Close does that.
func (c *capture) discard() {
	if d := c.origin.device; !c.ended.Load() && d.enter() == nil {
		defer d.leave()
		c.origin.abandonCapture()
	}
}

func (c *capture) finish() (*Graph, error) {
	q, d := c.origin, c.origin.device
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.leave()
	q.mu.Lock()
	c.ended.Store(true)
	graph, err := q.stream.EndCapture()
	q.mu.Unlock()
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	g := &Graph{device: d, graph: graph, used: slices.Collect(maps.Keys(c.used)), foreign: slices.Collect(maps.Keys(c.foreign))}
	g.ranks = slices.SortedFunc(slices.Values(c.ranks), func(a, b *capturedRank) int { return cmp.Compare(a.order.serial, b.order.serial) })
	g.demands = c.demands()
	c.mu.Unlock()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.graphs[g] = struct{}{}
	return g, nil
}

// Launch queues one replay on s, after the earlier work of the ranks whose launches it holds, and after
// the work whose room it takes.
func (g *Graph) Launch(s *Stream) error {
	if g == nil || g.device == nil {
		return errNoGraph
	}
	if err := s.Check(g.device); err != nil {
		return err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if capturing, err := s.Capturing(); capturing || err != nil {
		return cmp.Or(err, errCapturing)
	}
	for _, r := range g.ranks {
		r.order.turn.Lock()
	}
	defer func() {
		for _, r := range g.ranks {
			r.order.turn.Unlock()
		}
	}()
	if err := g.check(); err != nil {
		return err
	}
	if err := g.follow(&s.queue.history); err != nil {
		return err
	}
	if err := g.launch(s); err != nil {
		return err
	}
	var room [fewRanks]point
	ends := room[:0]
	for _, r := range g.ranks {
		ends = append(ends, r.order.latest(r.order.launches.Add(r.launches)))
	}
	return s.queue.history.merge(ends...)
}

func (g *Graph) check() error {
	if g.closed {
		return errGraphClosed
	}
	for _, r := range g.ranks {
		if r.order.dismissed.Load() {
			return fmt.Errorf("graph holds a call of a communicator that is %w: after Shrink, capture it again", ErrClosed)
		}
	}
	for _, a := range g.used {
		if a.freed.Load() {
			return errors.New("graph uses a buffer that was freed")
		}
		if a.refused.Load() {
			return errGraphWritable
		}
	}
	if g.device.refusals.Load() != nil && slices.ContainsFunc(g.foreign, Buffer.refused) {
		return errGraphWritable
	}
	return nil
}

// follow puts each of the graph's ranks after a history, and after the launches that precede its own in the next replay.
func (g *Graph) follow(h *history) error {
	var room [fewRanks]point
	for _, r := range g.ranks {
		if err := r.order.followHistory(h); err != nil {
			return err
		}
		points := room[:0]
		for _, p := range r.follows.points {
			if p.rank != r.order {
				points = append(points, p.rank.latest(p.rank.launches.Load()+p.launch))
			}
		}
		failed, err := r.order.depend(points)
		if err != nil {
			return err
		}
		if failed || r.order.followsUnseenFailure() {
			_ = r.order.owner.Halt() // The replay does nothing then, and Wait says why.
		}
	}
	return nil
}

func (g *Graph) launch(s *Stream) error {
	var few [fewHolds]*hold
	holds := few[:0]
	for _, demands := range g.demands {
		holds = demands[0].order.lane.admit(s.queue, demands, holds)
	}
	defer endAdmission(holds, g.demands...)
	if err := recordHolds(holds); err != nil {
		return err
	}
	var room [fewRanks]backend.Event
	var last *Order
	waits := room[:0]
	for _, r := range g.ranks {
		event, err := r.order.eventBefore(s.queue)
		if err != nil {
			return err
		}
		if last = r.order; event != nil {
			waits = append(waits, event)
		}
	}
	q, err := s.lockFor(last)
	if err != nil {
		return err
	}
	defer q.unlock()
	// What is freed from here on waits for the replay.
	if err := cmp.Or(q.refuseCapture(), g.check()); err != nil {
		return err
	}
	for _, event := range waits {
		if err := q.stream.Wait(event); err != nil {
			return err
		}
	}
	if err := q.awaitHolds(holds); err != nil {
		return err
	}
	if err := g.graph.Launch(q.stream); err != nil {
		return err
	}
	for _, r := range g.ranks {
		if err := q.deferRecord(r.order); err != nil {
			return err
		}
	}
	return q.queued()
}

// Close frees the graph once its queued replays have ended. Closing it again does nothing.
func (g *Graph) Close() error {
	if g == nil || g.device == nil {
		return errNoGraph
	}
	g.mu.Lock()
	wasClosed := g.closed
	g.closed = true
	g.mu.Unlock()
	if d := g.device; !wasClosed && d.enter() == nil {
		defer d.leave()
		d.WhenIdle(nil, func() { d.destroyGraph(g) })
	}
	return nil
}

func (d *Device) destroyGraph(g *Graph) {
	d.mu.Lock()
	delete(d.graphs, g)
	d.mu.Unlock()
	d.report(g.graph.Destroy())
}
