package bench

import (
	"context"
	"io"

	"github.com/weft-gpu/weft/bench/internal/counts"
)

type (
	// CountResults is everything that [Count] counted.
	CountResults = counts.Results
	// CountRow is one call of those.
	CountRow = counts.Row
)

// Count is [Run] with counts in place of times: it gives each row to [collectives.Count] with the named machine,
// and prints to out as it goes. Of the Config it uses what describes the calls, and JSONPath. Ranks defaults to
// the machine's. It blocks for seconds a row.
func Count(ctx context.Context, machine string, config Config, out io.Writer) (*CountResults, error) {
	return counts.Run(ctx, machine, config, out)
}
