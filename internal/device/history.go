package device

import (
	"math"
	"slices"
	"sync"
)

// everyLaunch stands for the latest launch of a rank that the caller's own graphs may launch unseen.
const everyLaunch = math.MaxUint64

// point is a launch of a rank, and with it all of that rank's earlier ones.
type point struct {
	rank   *Order
	launch uint64
	// version is that of the history when the point last moved.
	version uint64
}

// history is a vector clock: the latest launch of each rank that precedes a stream's end, or an event.
//
// Other CUDA code can order the streams whose handles it has in ways that nothing here sees. So those
// streams share one history, the device's.
type history struct {
	mu      sync.Mutex
	points  []point
	version uint64
	// shared is the device's history once it has replaced this one.
	shared *history
	// replayed, in the device's, lists the ranks of the caller's own graphs, which may follow any of its points.
	replayed []*Order
}

// lock locks and returns the history that stands for h.
func (h *history) lock() *history {
	h.mu.Lock()
	if shared := h.shared; shared != nil {
		h.mu.Unlock()
		return shared.lock()
	}
	return h
}

// since appends the points that have moved after a version, and returns the present one.
func (h *history) since(version uint64, points []point) ([]point, uint64) {
	for _, p := range h.points {
		if p.version > version && !p.rank.dismissed.Load() {
			points = append(points, p)
		}
	}
	return points, h.version
}

// snapshot appends every point.
func (h *history) snapshot(points []point) []point {
	h = h.lock()
	defer h.mu.Unlock()
	points, _ = h.since(0, points)
	return points
}

// merge puts the history after some points.
func (h *history) merge(points ...point) error {
	h = h.lock()
	h.insert(points)
	replayed := h.replayed
	h.mu.Unlock()
	for _, o := range replayed {
		if err := o.followHistory(h); err != nil {
			return err
		}
	}
	return nil
}

// insert needs h.mu.
func (h *history) insert(points []point) {
	for _, p := range points {
		i := slices.IndexFunc(h.points, func(q point) bool { return q.rank == p.rank })
		if i >= 0 && h.points[i].launch >= p.launch {
			continue
		}
		h.version++
		if p.version = h.version; i >= 0 {
			h.points[i] = p
		} else {
			h.points = append(slices.DeleteFunc(h.points, func(q point) bool { return q.rank.dismissed.Load() }), p)
		}
	}
}

// share replaces h with the device's history, for a stream that other CUDA code can now reach.
func (h *history) share(d *Device) error {
	h.mu.Lock()
	d.foreign.mu.Lock()
	d.foreign.insert(h.points)
	d.foreign.mu.Unlock()
	h.points, h.shared = nil, &d.foreign
	h.mu.Unlock()
	return d.foreign.merge()
}

// setReplayed adds a rank to h.replayed, or takes it out. It never changes the old list, which merge may be reading.
func (h *history) setReplayed(o *Order, replayed bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.replayed = slices.DeleteFunc(slices.Clone(h.replayed), func(other *Order) bool { return other == o })
	if replayed {
		h.replayed = append(h.replayed, o)
	}
}

// historyOf returns the history that the stream's next work joins, and the Capture call that it is part of, if any.
func (s *Stream) historyOf(captured bool) (*history, *capture, error) {
	if !captured {
		return &s.queue.history, nil, nil
	}
	q, err := s.lockToLook()
	if err != nil {
		return nil, nil, err
	}
	defer q.unlock()
	return q.currentHistory(), q.ownCapture(), nil
}

// currentHistory needs q.mu. In a Capture call it is the graph's, whose launches count from 1.
func (q *queue) currentHistory() *history {
	c := q.ownCapture()
	if c == nil {
		return &q.history
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.histories[q] == nil {
		c.histories[q] = new(history)
	}
	return c.histories[q]
}

// FailedRank returns the owner of a rank with a failed call that precedes the stream's end, or nil. It leaves out
// ranks that have been dismissed, and those that asker's own calls there would not follow.
func (s *Stream) FailedRank(asker *Order) Owner {
	var room [fewRanks]point
	h := s.queue.history.lock()
	points, _ := h.since(0, room[:0])
	h.mu.Unlock()
	dependencies.Lock()
	defer dependencies.Unlock()
	for _, p := range points {
		if asker.mayFollow(p.rank, h) && p.rank.failedBy(p.launch) {
			return p.rank.owner
		}
	}
	return nil
}
