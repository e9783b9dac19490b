package transport

import (
	"context"
	"fmt"
	"time"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/transport/links"
)

// Times has a links.RoundTrip on each transport, or zero for one that was not timed.
type Times struct{ Fabric, Mapped time.Duration }

// FabricIsSlower is false for a tie: a difference under 5% or 0.2 us.
func (t Times) FabricIsSlower() bool {
	return t.Mapped > 0 && t.Fabric-t.Mapped >= max(t.Mapped/20, 200*time.Nanosecond)
}

// Describe returns the times as a clause.
func (t Times) Describe() string {
	if t.Mapped == 0 {
		return fmt.Sprintf("a round trip of 2 KiB took %v on fabric", t.Fabric)
	}
	return fmt.Sprintf("a round trip of 2 KiB took %v on fabric and %v on mapped", t.Fabric, t.Mapped)
}

// Time times a mode of fabric between the ranks' GPUs, and then mapped if that is asked for and works. A lone GPU has no link
// to time. It runs in this process, whose CUDA context a fabric fault may kill.
func Time(ctx context.Context, devices []*device.Device, fabric device.Mode, mappedToo bool) (t Times, err error) {
	gpus, _ := requestFor(devices, fabric)
	if len(gpus) < 2 {
		return t, nil
	}
	if t.Fabric, err = links.RoundTrip(ctx, gpus, fabric); err == nil && mappedToo {
		t.Mapped, _ = links.RoundTrip(ctx, gpus, device.Mode{Transport: device.Mapped}) // If it fails, fabric has no rival.
	}
	return t, err
}

// slowest combines the times of several hosts. A call is as slow as its slowest rank.
func slowest(all []Times) (t Times) {
	for _, times := range all {
		t = Times{max(t.Fabric, times.Fabric), max(t.Mapped, times.Mapped)}
	}
	return t
}
