package links

/*
#include "source/link_args.h"
*/
import "C"

import (
	"context"
	"math"
	"time"

	"github.com/weft-gpu/weft/internal/device"
)

// timings is how often each pair is timed. The first run is cold, and other work on a GPU may slow any.
const timings = 5

// RoundTrip returns how long a warp takes to write 2 KiB to the next rank, fence, and read it back, by the GPU's clock.
// It is the best time of the slowest rank. It needs two ranks or more, and checks no data.
func RoundTrip(ctx context.Context, devices []*device.Device, mode device.Mode) (slowest time.Duration, err error) {
	trips := step{code: C.WEFT_LINK_ROUND_TRIPS, name: "round trip"}
	err = withChecker(ctx, devices, mode, func(c *checker) error {
		for index, from := range c.ranks {
			best := time.Duration(math.MaxInt64)
			for range timings {
				c.value++
				memory, err := c.complete(ctx, trips, from, []*rank{c.ranks[(index+1)%len(c.ranks)]})
				if err != nil {
					return err
				}
				best = min(best, time.Duration(memory.word(C.WEFT_LINK_ELAPSED)/C.WEFT_LINK_TRIPS))
			}
			slowest = max(slowest, best)
		}
		return nil
	})
	if err != nil {
		return 0, err
	}
	return slowest, nil
}
