package launch_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/job/launch"
)

func TestAFailedRankIsStartedAgainInItsPlace(t *testing.T) {
	stdout, stderr, err := runScript(t, launch.Config{Ranks: 2, Restarts: 2, FailFast: true}, `
		if [ $WEFT_RANK = 0 ]; then until [ -e $0/back ]; do sleep 0.01; done; exit; fi
		echo $WEFT_RANK $WEFT_ADDR $WEFT_TOKEN
		if [ ! -e $0/child ]; then sleep 60 & echo $! >$0/child; kill -9 $$; fi
		cat $0/child; touch $0/back`)
	require.NoError(t, err)
	lines := strings.Split(stdout, "\n")
	require.Len(t, lines, 4)
	assert.Equal(t, lines[0], lines[1])
	requireGone(t, lines[2])
	assert.Regexp(t, `^weft run: rank 1 \(pid \d+\) was killed.*\nweft run: rank 1 is now pid \d+: restart 1 of 2\n$`, stderr)
}

func TestRestartsRunOut(t *testing.T) {
	stdout, _, err := runScript(t, launch.Config{Ranks: 1, Restarts: 2}, `echo ran; exit 3`)
	requireStatus(t, 3, err)
	assert.Equal(t, "ran\nran\nran\n", stdout)
}

func TestNothingIsRestartedOnceARankHasSucceeded(t *testing.T) {
	stdout, _, err := runScript(t, launch.Config{Ranks: 2, Restarts: 5}, `
		if [ $WEFT_RANK = 0 ]; then echo $$ >$0/new; mv $0/new $0/pid; exit; fi
		until [ -e $0/pid ] && [ ! -e /proc/$(cat $0/pid) ]; do sleep 0.01; done
		sleep 0.3; echo ran; exit 3`)
	requireStatus(t, 3, err)
	assert.Equal(t, "ran\n", stdout)
}

func TestRestartsAreLimited(t *testing.T) {
	for _, restarts := range []int{-1, 1001} {
		_, _, err := runScript(t, launch.Config{Ranks: 1, Restarts: restarts}, `true`)
		assert.ErrorContains(t, err, "want 0 to 1000 times")
	}
}
