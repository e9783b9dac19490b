package collectives_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// teamsOfThree make each kind of communicator.
var teamsOfThree = map[string]func(*testing.T, ...collectives.Option) *team{
	"local":   func(t *testing.T, options ...collectives.Option) *team { return newTeam(t, 3, options...) },
	"joined":  func(t *testing.T, options ...collectives.Option) *team { return newJoinedTeam(t, 3, options...) },
	"domains": func(t *testing.T, _ ...collectives.Option) *team { tm, _ := newDomains(t, 0, 0, 1); return tm },
}

func TestACallThatNeedsAClosedRankFailsAtOnce(t *testing.T) {
	testdev.Parallel(t)
	calls := map[string]func(*sums) error{
		"AllReduce": func(s *sums) error { return s.call(0) },
		"Recv":      func(s *sums) error { return s.comms[0].Recv(s.streams[0], s.dst[0], 2) },
	}
	for kind, newThree := range teamsOfThree {
		for name, call := range calls {
			for _, closesFirst := range []bool{true, false} {
				t.Run(fmt.Sprint(kind, ", ", name, ", closed first ", closesFirst), func(t *testing.T) {
					sum := newSums(newThree(t), false, 1000)
					sum.setTimeout(time.Hour)
					sum.run()
					if closesFirst {
						require.NoError(t, sum.comms[2].Close())
					}
					require.NoError(t, call(sum))
					if name == "AllReduce" {
						_ = sum.call(1) // It may be refused.
					}
					require.NoError(t, sum.comms[2].Close())
					require.ErrorContains(t, sum.without(2).requireAllTold(collectives.ErrAborted, 2).err, "rank 2 has closed")
				})
			}
		}
	}
}

func TestRanksThatNeedNoClosedRankGoOn(t *testing.T) {
	for _, kind := range []string{"local", "joined"} { // The stand-in for NCCL ends with its first rank.
		t.Run(kind, func(t *testing.T) {
			sum := newSums(teamsOfThree[kind](t), false, 1000)
			sum.wait()
			require.NoError(t, sum.comms[2].Close())
			require.NoError(t, sum.comms[0].Recv(sum.streams[0], sum.dst[0], 1))
			time.Sleep(brief / 4) // It looks at the closed ranks meanwhile.
			require.NoError(t, sum.comms[1].Send(sum.streams[1], sum.src[1], 0))
			sum.without(2).wait()
			require.Equal(t, sum.download(1, sum.src[1]), sum.download(0, sum.dst[0]))
		})
	}
}
