package device

import (
	"context"
	"fmt"
	"time"
)

// pauseTurn is the longest that a pause blocks new work at a stretch, since queued kernels may be waiting for that work.
const pauseTurn = 50 * time.Millisecond

// whilePaused calls do at a moment when the device's streams have no work and take none. do may not take d.mu.
func (d *Device) whilePaused(limit time.Duration, do func() error) error {
	for deadline := time.Now().Add(limit); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if paused, err := d.tryPause(do); paused {
			return err
		}
	}
	return fmt.Errorf("the device's streams stayed busy for %v", limit)
}

func (d *Device) tryPause(do func() error) (paused bool, _ error) {
	d.idle.marking.Lock()
	defer d.idle.marking.Unlock()
	d.mu.Lock()
	defer d.mu.Unlock()
	epoch := d.idle.epoch.Add(1)
	for q := range d.queues {
		if !q.mu.TryLock() {
			return false, nil
		}
		defer q.mu.Unlock()
		if q.progress.marked < epoch {
			q.markEpoch(epoch)
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), pauseTurn)
	defer cancel()
	for q := range d.queues {
		p := &q.progress
		if p.marked < epoch || len(p.marks) > 0 && p.marks[len(p.marks)-1].event.Wait(ctx) != nil {
			return false, nil
		}
	}
	return true, do()
}
