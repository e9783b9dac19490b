package sweep

import (
	"context"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/bench/internal/params"
	"github.com/weft-gpu/weft/bench/internal/report"
	"github.com/weft-gpu/weft/bench/internal/rig"
	"github.com/weft-gpu/weft/cftdev"
)

func TestAverageIsOverThreads(t *testing.T) {
	byRank := []float64{1, 5, 9, 2, 4, 3}
	for threads, want := range map[int][4]float64{1: {9, 9, 9, 9}, 3: {5, 6, 4, 9}, 6: {1, 4, 1, 9}} {
		for i, name := range []string{"first", "mean", "min", ""} {
			assert.Equal(t, want[i], (&workload{Threads: threads, Average: name}).average(byRank), "%q of %d", name, threads)
		}
	}
}

// unwaited counts each rank's calls, and the most that it had in flight.
type unwaited struct {
	library
	mu          sync.Mutex
	inFlight    [2]int
	calls, most int
}

func (l *unwaited) enqueue(r *rig.Rank, w *workload, dst, src cftdev.Buffer) error {
	l.mu.Lock()
	l.inFlight[r.Index]++
	l.calls, l.most = l.calls+1, max(l.most, l.inFlight[r.Index])
	l.mu.Unlock()
	return l.library.enqueue(r, w, dst, src)
}

func (l *unwaited) wait(ctx context.Context, r *rig.Rank) error {
	l.inFlight[r.Index] = 0
	return l.library.wait(ctx, r)
}

func TestBlockingWaitsForEveryCall(t *testing.T) {
	const ranks, placements, leadIn, calls = 2, 2, 1, 3
	for blocking, want := range []int{leadIn + calls, 1, 1, 1} {
		config, counter := smallConfig(allReduce), &unwaited{}
		config.Calls, config.Blocking, config.Unchecked = calls, blocking, true
		config.hooks.wrapWeft = func(l library) library {
			counter.library = l
			return counter
		}
		results, _, err := runSweep(t, config)
		require.NoError(t, err)
		assert.Equal(t, want, counter.most, blocking)
		assert.Equal(t, ranks*placements*params.Repeats*(leadIn+calls), counter.calls, blocking)
		assert.Positive(t, results.Rows[0].Series[0].Median)
	}
}

func TestWorkersBlockAndAverageAsWeftDoes(t *testing.T) {
	config := comparisonConfig("works")
	config.Replays, config.Blocking, config.Ranks, config.Threads, config.Average = 0, params.MeetUntimed, 2, 2, "min"
	results, _, err := runSweep(t, config)
	require.NoError(t, err)
	for _, subject := range []string{report.SubjectWeft, report.SubjectNCCL} {
		assert.Positive(t, best(results.Rows[0], subject, report.Rotating).Median)
	}
}
