package device

import (
	"slices"
	"sync"

	"github.com/weft-gpu/weft/internal/device/backend"
)

const (
	// chunkBytes is large enough to hide a copy's fixed cost, and small enough to overlap filling one chunk
	// with sending another.
	chunkBytes = 4 << 20
	// maxStagedBytes is how much uploaded data may wait for its streams before Upload blocks.
	maxStagedBytes = 1 << 30
)

// chunk is pinned memory that a queued copy uses until done.
type chunk struct {
	host hostRange
	done backend.Event
}

// staging holds the chunks that no call waits for, until their copies have ended.
type staging struct {
	limit int64

	mu     sync.Mutex
	chunks []chunk // oldest first
	bytes  int64
}

// retire hands over a chunk whose copy may not have ended.
func (d *Device) retire(c chunk) {
	s := &d.staging
	s.mu.Lock()
	defer s.mu.Unlock()
	s.chunks = append(s.chunks, c)
	s.bytes += padded(c.host.bytes)
}

func (d *Device) recycle(c chunk) {
	d.pinned.give(c.host)
	d.events.give(c.done, false)
}

// reclaim recycles chunks whose copies have ended, and returns how many bytes are still staged. Unless all is
// set it stops at the first busy chunk, which keeps a long queue from making every upload slow.
func (d *Device) reclaim(all bool) int64 {
	s := &d.staging
	s.mu.Lock()
	defer s.mu.Unlock()
	recycled := func(c chunk) bool {
		if !c.done.Done() {
			return false
		}
		s.bytes -= padded(c.host.bytes)
		d.recycle(c)
		return true
	}
	for len(s.chunks) > 0 && recycled(s.chunks[0]) {
		s.chunks = s.chunks[1:]
	}
	if all {
		s.chunks = slices.DeleteFunc(s.chunks, recycled)
	}
	return s.bytes
}

// stage returns pinned memory for one copy.
func (d *Device) stage(bytes int64) (hostRange, error) {
	d.reclaim(false)
	if host, ok := d.pinned.tryTake(bytes); ok {
		return host, nil
	}
	d.reclaim(true)
	return d.pinned.take(bytes)
}

// awaitRoom blocks until bytes more can be staged within the limit.
func (d *Device) awaitRoom(bytes int64) {
	if room := d.staging.limit - bytes; d.reclaim(false) > room {
		waitUntil(func() bool { return d.reclaim(true) <= room })
	}
}
