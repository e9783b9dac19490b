// Package jobcomm makes the communicator of "weft bench" and "weft tune" under a launcher.
package jobcomm

import (
	"context"
	"time"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/procgroup"
)

// Join returns this process's rank of the launcher's job. It waits for the others within timeout.
func Join(ctx context.Context, dev *cftdev.Device, via collectives.Transport, timeout time.Duration, options ...collectives.Option) (*collectives.Comm, error) {
	if timeout > 0 {
		// A team of one compiles the kernels, so that the time of a first run does not count as waiting for ranks.
		if alone, err := collectives.NewLocal(ctx, []*cftdev.Device{dev}, collectives.WithTransport(via), collectives.WithoutTuningTable()); err == nil {
			_ = alone[0].Close() // Join reports what is wrong with the device.
		}
	}
	ctx, cancel := procgroup.WithTimeout(ctx, timeout)
	defer cancel()
	return collectives.Join(ctx, dev, collectives.FromEnv(), options...)
}
