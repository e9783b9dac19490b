package device

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/device/gpu"
)

// rehearse binds an arena and drops it again, since a system may hand out endpoints or claim multicast and
// then refuse every bind. The pool is not in use yet.
func (p *pool) rehearse() error {
	a, err := p.newArena(p.granularity, private, p.extras())
	if err != nil {
		return err
	}
	return errors.Join(p.settle(a), p.destroy(a))
}

// settle waits until every rank's device takes work again after the arena was bound. The caller holds no lock.
func (p *pool) settle(a *arena) error {
	if a.settled.Load() {
		return nil
	}
	for rank, s := range a.segments {
		if err := p.settleRank(rank, s.ptr); err != nil {
			return err
		}
	}
	a.settled.Store(true)
	return nil
}

// settleRank reads the byte at ptr until that works. A GPU refuses work for a moment after a bind to a
// logical endpoint. A copy changes nothing and, unlike a memset, needs no room beside waiting kernels.
func (p *pool) settleRank(rank int, ptr Ptr) error {
	if p.view == nil || p.view.Endpoints().Mode.Transport != Fabric {
		return nil
	}
	d, deadline := p.ranks[rank], time.Now().Add(p.timeout)
	err := backend.Poll(context.Background(), func() (bool, error) {
		err := d.Read(make([]byte, 1), Buffer{device: d, ptr: ptr, length: 1, dtype: Uint8})
		if gpu.Rerouting(err) && time.Now().Before(deadline) {
			return false, nil
		}
		return true, err
	})
	if err != nil {
		return fmt.Errorf("%s takes no work after a bind to its endpoint: %w", d.info.ID, err)
	}
	return nil
}
