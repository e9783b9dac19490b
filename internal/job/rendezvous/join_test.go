package rendezvous

import (
	"context"
	"fmt"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/job/peers"
)

func assertExchangeWorks(t *testing.T, groups ...*Group) {
	ctx := within(t, hung)
	each(len(groups), func(i int) {
		g := groups[i]
		all, err := g.Exchange(ctx, "names", peers.Message{Data: fmt.Append(nil, g.Rank())})
		if assert.NoError(t, err) && assert.Len(t, all, g.Size()) {
			for rank, m := range all {
				assert.Equal(t, fmt.Sprint(rank), string(m.Data))
			}
		}
	})
}

func TestRanksJoinByEveryRoute(t *testing.T) {
	for name, all := range map[string][]*joiner{
		"alone":              joiners(t, 1, Config{Address: freshName()}),
		"name":               joiners(t, 4, Config{Address: freshName()}),
		"name and token":     joiners(t, 4, Config{Address: freshName(), Token: "secret"}),
		"loopback":           joiners(t, 4, Config{Address: freePort(t)}),
		"loopback and token": joiners(t, 4, Config{Address: freePort(t), Token: "secret"}),
		"all-gather":         useAllGather(joiners(t, 4, Config{Address: freshName()})),
		"72 ranks":           joiners(t, 72, Config{Address: freshName()}),
	} {
		t.Run(name, func(t *testing.T) {
			before := openDescriptors(t)
			groups := joinAll(t, all)
			assertExchangeWorks(t, groups...)
			for _, j := range all {
				assert.Nil(t, j.tcpListener)
				assert.Zero(t, groups[0].Host(j.own.Rank))
			}
			assert.LessOrEqual(t, openDescriptors(t), before+len(all)*(len(all)-1), "only the mesh stays open")
			closeAll(groups...)
			assert.LessOrEqual(t, openDescriptors(t), before)
		})
	}
}

func TestOneAddressServesJoinsInARow(t *testing.T) {
	for _, address := range []string{freshName(), freePort(t)} {
		ctx := within(t, hung)
		each(4, func(rank int) {
			for round := range 8 {
				c := Config{Rank: rank, Size: 4, Address: address, Token: "secret", Settings: []Setting{{"round", fmt.Sprint(round)}}}
				if round%3 == 1 && rank == 2 {
					c.Settings = nil
				}
				g, err := Join(ctx, c)
				if round%3 == 1 {
					assert.ErrorContains(t, err, fmt.Sprintf(`"%d" on rank 0, but unset on rank 2`, round))
				} else if assert.NoError(t, err) {
					assert.NoError(t, g.Close())
				}
			}
		})
	}
}

func TestBadConfigsAreRefused(t *testing.T) {
	for want, c := range map[string]Config{
		"world size is 0":     {},
		"world size is 4097":  {Size: MaxRanks + 1},
		"rank is 2":           {Rank: 2, Size: 2},
		`"node" is neither`:   {Size: 2, Address: "node"},
		`"a:0" is neither`:    {Size: 2, Address: "a:0"},
		"after the @":         {Size: 2, Address: "@"},
		"token has 4097":      {Size: 2, Token: strings.Repeat("x", 4097)},
		`"a" is given twice`:  {Size: 2, Settings: []Setting{{"a", "1"}, {"a", "2"}}},
		"past 32768 bytes":    {Size: 2, Settings: []Setting{{"a", strings.Repeat("x", 32768)}}},
		"export WEFT_TOKEN=$": {Size: 2, Address: "node.invalid:29500"},
		"not what Join sent": {Size: 1, AllGather: func(context.Context, []byte) ([][]byte, error) {
			return [][]byte{{1}}, nil
		}},
	} {
		_, err := Join(within(t, hung), c)
		assert.ErrorContains(t, err, want)
	}
}

func TestMismatchesFailEveryRank(t *testing.T) {
	t.Parallel()
	var cases sync.WaitGroup
	defer cases.Wait()
	for want, change := range map[string]func(*offer){
		"the world size is 3 on rank 0, but 2 on rank 1":       func(o *offer) { o.Size = 2 },
		"protocol version is 2 on rank 0, but 9 on rank 1":     func(o *offer) { o.Version = 9 },
		`setting "weft" is "v1" on rank 0, but "v2" on rank 1`: func(o *offer) { o.Settings = []Setting{{"weft", "v2"}} },
		"two processes claim rank 2":                           func(o *offer) { o.Rank = 2 },
		"two processes claim rank 0":                           func(o *offer) { o.Rank = 0 },
	} {
		try := func(route int) {
			if route == 0 && testing.Short() && strings.Contains(want, "claim") {
				return // rank 0 lingers for the rank that is missing
			}
			all := joiners(t, 3, Config{Address: freshName(), Settings: []Setting{{"weft", "v1"}}})
			change(&all[1].own)
			if route == 1 {
				useAllGather(all)
			}
			_, errs := tryAll(within(t, hung), t, all)
			for _, err := range errs {
				var mismatch *MismatchError
				if assert.ErrorAs(t, err, &mismatch) {
					assert.Contains(t, mismatch.Detail, want)
				}
			}
		}
		cases.Go(func() { each(2, try) })
	}
}

// offerToRoot leaves an offer with rank 0, and does no more.
func offerToRoot(t *testing.T, j *joiner) *channel {
	root, err := j.findRoot(within(t, hung))
	require.NoError(t, err)
	t.Cleanup(root.close)
	return root
}

func startJoin(ctx context.Context, j *joiner) <-chan error {
	result := make(chan error, 1)
	go func() {
		g, err := j.join(ctx)
		closeAll(g)
		result <- err
	}()
	return result
}

func TestALateRankHearsOfAMismatch(t *testing.T) {
	all := joiners(t, 3, Config{Address: freshName()})
	all[1].own.Version++
	first := startJoin(within(t, hung), all[0])
	offerToRoot(t, all[1])
	var mismatch *MismatchError
	assert.ErrorAs(t, await(t, startJoin(within(t, hung), all[2])), &mismatch)
	assert.ErrorAs(t, await(t, first), &mismatch)
}

func assertAbsent(t *testing.T, err error, ranks ...int) {
	t.Helper()
	var absent *peers.AbsentError
	if assert.ErrorAs(t, err, &absent) {
		assert.Equal(t, ranks, absent.Ranks, "%v", err)
	}
}

func TestEveryRankNamesThoseThatNeverCame(t *testing.T) {
	for impatient := range 2 {
		all := joiners(t, 4, Config{Address: freshName()})
		short, cancel := context.WithCancel(t.Context())
		contexts := []context.Context{within(t, hung), within(t, hung)}
		contexts[impatient] = short
		first := startJoin(contexts[0], all[0])
		root := offerToRoot(t, all[1])
		cancel()
		_, err := all[1].awaitRoster(contexts[1], root)
		assertAbsent(t, err, 2, 3)
		assertAbsent(t, await(t, first), 2, 3)
	}
}

func TestJoinSaysWhatStoodInTheWay(t *testing.T) {
	t.Parallel()
	taken, err := net.Listen("unix", freshName())
	require.NoError(t, err)
	defer func() { assert.NoError(t, taken.Close()) }()
	nobody, job := freshName(), freshName()
	ctx := within(t, time.Second)
	cases := []struct {
		config Config
		want   string
	}{
		{Config{Rank: 1, Size: 2, Address: nobody}, fmt.Sprintf("cannot reach rank 0 at %q", nobody)},
		{Config{Rank: 0, Size: 2, Address: taken.Addr().String()}, "address already in use"},
		{Config{Rank: 0, Size: 2, Address: job, Token: "right"}, "ranks [1] took no part"},
		{Config{Rank: 1, Size: 2, Address: job, Token: "wrong"}, "the token was refused"},
	}
	each(len(cases), func(i int) {
		_, err := Join(ctx, cases[i].config)
		assert.ErrorContains(t, err, cases[i].want)
		assert.ErrorIs(t, err, context.DeadlineExceeded)
	})
}

func TestADeathWhileWaitingAtTheRootFailsTheOthers(t *testing.T) {
	t.Parallel()
	all := joiners(t, 4, Config{Address: freshName()})
	first := startJoin(t.Context(), all[0])
	waiting := offerToRoot(t, all[1])
	offerToRoot(t, all[2]).close()
	_, err := all[1].awaitRoster(within(t, hung), waiting)
	assertAbsent(t, err, 2)
	assertAbsent(t, await(t, first), 2)
}

func TestADeathBeforeTheMeshFailsTheOthers(t *testing.T) {
	t.Parallel()
	for victim := range 3 {
		all := useAllGather(joiners(t, 3, Config{Address: freshName()}))
		gather := all[victim].config.AllGather
		all[victim].config.AllGather = func(ctx context.Context, own []byte) ([][]byte, error) {
			_, _ = gather(ctx, own)
			return nil, assert.AnError
		}
		_, errs := tryAll(within(t, hung), t, all)
		for rank, err := range errs {
			var absent *peers.AbsentError
			if rank != victim && assert.ErrorAs(t, err, &absent) {
				assert.NotErrorIs(t, err, context.DeadlineExceeded)
			}
		}
	}
}
