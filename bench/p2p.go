package bench

import (
	"context"

	"github.com/weft-gpu/weft/bench/internal/p2p"
)

type (
	// P2PConfig describes a run of [P2P]. No field is required.
	P2PConfig = p2p.Config
	// P2PResults is everything that [P2P] measured. docs/p2p.md describes its JSON form.
	P2PResults = p2p.Results
	// P2PCell is one direction of one pair.
	P2PCell = p2p.Cell
	// P2POutlier is a pair or a GPU that stayed much slower than the median of its class.
	P2POutlier = p2p.Outlier
	// P2PWrong is the payloads of one measure and direction that did not arrive as they were sent.
	P2PWrong = p2p.Wrong
)

// The values of a [P2PCell]'s Status.
const (
	P2PMeasured   = p2p.Measured
	P2PNoAccess   = p2p.NoAccess
	P2PFailed     = p2p.Failed
	P2PUnfinished = p2p.Unfinished
)

// P2P measures the latency and bandwidth between every pair of ranks, all in this process, and checks every
// payload. It prints nothing. It blocks for seconds, or until ctx ends, and the devices should be idle meanwhile.
//
// A wrong payload, a failed pair, or having no pair with peer access is an error that comes with complete results.
// An outlier is no error, and nor is a pair without peer access beside others that have it. When the run stops
// early, the results hold what it has measured and are not saved. They are nil if it could not start
// and had ruled out no pair. If a kernel never ends, P2P says so and leaves the devices open: the process should exit.
func P2P(ctx context.Context, config P2PConfig) (*P2PResults, error) { return p2p.Run(ctx, config) }
