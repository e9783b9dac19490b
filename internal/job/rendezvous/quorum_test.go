package rendezvous

import (
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/job/peers"
	"github.com/weft-gpu/weft/internal/testutil/netnstest"
)

const shortPatience = 500 * time.Millisecond

func always(d time.Duration) func(int) time.Duration { return func(int) time.Duration { return d } }

// shrink goes on as a communicator does: it agrees again until all survivors have met, and closes what it leaves.
// It returns their numbers in the job.
func shrink(ctx context.Context, g *Group, quorum Quorum, patience time.Duration) (team []int, next *Group, err error) {
	for {
		_, next, err = g.Survivors(ctx, quorum, always(patience))
		if closeAll(g); err != nil {
			return nil, nil, err
		}
		meeting, cancel := context.WithTimeout(ctx, patience)
		_, err = next.Exchange(meeting, "set-up", peers.Message{})
		if cancel(); err == nil {
			return next.members, next, nil
		}
		g = next
	}
}

// after returns once a rank has queued some more frames than it had at first, or ctx ends.
func after(ctx context.Context, g *Group, first, frames int) {
	for sent(g) < first+frames*headerBytes && ctx.Err() == nil {
		runtime.Gosched()
	}
}

func cutOff(a, b *Group) { _ = a.mesh.peers[b.mesh.rank].link.cut(errSilent) }

func TestAMajorityIsMoreThanHalfOrHalfWithTheLowest(t *testing.T) {
	living := []int{1, 2, 4, 5}
	for _, c := range []struct {
		quorum Quorum
		team   []int
		want   bool
	}{
		{0, []int{2, 4, 5}, true}, {0, []int{1, 5}, true}, {0, []int{2, 4}, false}, {0, []int{1}, false},
		{2, []int{2, 4}, true}, {2, []int{1}, false}, {4, []int{2, 4, 5}, true}, {1, nil, false},
	} {
		assert.Equal(t, c.want, c.quorum.Met(c.team, living), "%+v", c)
	}
}

func TestAnImpatientMinorityExpelsNobody(t *testing.T) {
	groups := localJob(t, 4)
	_, _, err := shrink(within(t, hung), groups[0], 0, tick)
	assert.ErrorIs(t, err, ErrNoQuorum)
	assert.ErrorContains(t, err, "ranks [0] are here, of ranks [0 1 2 3]")
	each(3, func(i int) {
		team, next, err := shrink(within(t, hung), groups[1+i], 0, hung)
		closeAll(next)
		assert.NoError(t, err)
		assert.Equal(t, []int{1, 2, 3}, team)
	})
}

func TestRanksThatLeftForWantOfAQuorumHandNobodyOne(t *testing.T) {
	groups := localJob(t, 5)
	each(2, func(rank int) {
		_, _, err := shrink(within(t, hung), groups[rank], 0, tick)
		assert.ErrorIs(t, err, ErrNoQuorum)
	})
	groups[2].Sever()
	each(2, func(i int) {
		_, _, err := shrink(within(t, hung), groups[3+i], 0, hung)
		assert.ErrorIs(t, err, ErrNoQuorum)
	})
}

func TestALateRankIsAwaitedIfTheQuorumNeedsIt(t *testing.T) {
	groups := localJob(t, 2)
	each(2, func(rank int) {
		time.Sleep(time.Duration(1-rank) * 5 * tick)
		ranks, next, err := groups[rank].Survivors(within(t, hung), 0, patienceBut(0))
		closeAll(next)
		assert.NoError(t, err)
		assert.Equal(t, []int{0, 1}, ranks)
	})
}

func TestTheOthersGoOnWhereverARankStalls(t *testing.T) {
	t.Parallel()
	const size, moments = 4, 4
	each(2*moments, func(trial int) {
		groups, stalled := localJob(t, size), trial/moments*2
		g, teams, next := groups[stalled], make([][]int, size), make([]*Group, size)
		defer closeAll(next...)
		first, resume := sent(g), make(chan struct{}, size)
		var woken error
		each(size+1, func(rank int) {
			if rank == size { // A rank does nothing without its lock.
				after(within(t, hung), g, first, trial%moments*(size-1))
				g.mesh.mu.Lock()
				defer g.mesh.mu.Unlock()
				for range size - 1 {
					<-resume
				}
				return
			}
			var err error
			if teams[rank], next[rank], err = shrink(within(t, hung), groups[rank], 0, 2*shortPatience); rank == stalled {
				woken = err
				return
			}
			assert.NoError(t, err, "trial %d", trial)
			resume <- struct{}{}
		})
		if woken == nil && len(teams[1]) < size { // It had all that it needed before it stalled.
			_, _, woken = shrink(within(t, hung), next[stalled], 0, hung)
		}
		healthy := slices.Delete(g.everyone(), stalled, stalled+1)
		for _, rank := range healthy {
			assert.Subset(t, teams[rank], healthy, "trial %d", trial)
			if !slices.Contains(teams[rank], stalled) {
				assert.ErrorIs(t, woken, ErrExpelled, "trial %d", trial)
			}
		}
	})
}

func TestNoSplitOrDeathLeavesTwoTeams(t *testing.T) {
	t.Parallel()
	eachSeed(t, 160, 8, shrinkAmidSplits)
}

// shrinkAmidSplits has ranks shrink twice, while each at some moment may cut its links to the other side, or die.
func shrinkAmidSplits(t *testing.T, seed uint64) {
	random := rand.New(rand.NewPCG(seed, 1))
	size := 2 + random.IntN(5)
	groups := localJob(t, size)
	sides, fates, moments := random.Perm(size), make([]int, size), make([]int, size)
	for rank := range size {
		sides[rank], fates[rank], moments[rank] = sides[rank]%2, random.IntN(6), max(0, random.IntN(7*size)-2*size)
	}
	current, teams := slices.Clone(groups), make([][]int, size)
	defer closeAll(current...)
	goOn := func(ctx context.Context, rank int) {
		if current[rank] == nil {
			return
		}
		var err error
		teams[rank], current[rank], err = shrink(ctx, current[rank], 0, shortPatience)
		expected := errors.Is(err, ErrNoQuorum) || errors.Is(err, ErrExpelled) || errors.Is(err, errSevered)
		assert.True(t, err == nil || expected, "seed %d, rank %d: %v", seed, rank, err)
	}
	each(size, func(rank int) {
		g := groups[rank]
		ctx, done := context.WithTimeout(t.Context(), hung)
		first := sent(g)
		each(2, func(task int) {
			if task == 1 {
				after(ctx, g, first, moments[rank])
				for peer := range size {
					if sides[peer] != sides[rank] && fates[rank] > 1 {
						cutOff(g, groups[peer])
					}
				}
				if fates[rank] == 0 {
					g.Sever()
				}
				return
			}
			defer done()
			goOn(ctx, rank)
			goOn(ctx, rank)
		})
	})
	// With the faults over, one more round sheds the ranks that came to grief late.
	each(size, func(rank int) { goOn(within(t, hung), rank) })
	left := slices.DeleteFunc(slices.Clone(teams), func(team []int) bool { return team == nil })
	for _, a := range left {
		for _, b := range left {
			assert.NotEqual(t, a, without(a, b), "seed %d: %v", seed, teams)
		}
	}
}

func TestEachSideCountsOnlyTheExitsThatItSaw(t *testing.T) {
	// Ranks 0 and 1 are cut off from the rest, of which three then die.
	for quorum, want := range map[Quorum][]int{0: nil, 2: {0, 1}} {
		groups := localJob(t, 8)
		for _, far := range groups[2:] {
			cutOff(groups[0], far)
			cutOff(groups[1], far)
		}
		for _, dead := range groups[5:] {
			dead.Sever()
		}
		teams, next := make([][]int, 5), make([]*Group, 5)
		each(5, func(rank int) { teams[rank], next[rank], _ = shrink(within(t, hung), groups[rank], quorum, hung) })
		closeAll(next...)
		assert.Equal(t, [][]int{want, want, {2, 3, 4}, {2, 3, 4}, {2, 3, 4}}, teams)
	}
}

func TestUnresponsiveNamesOnlyAStoppedRank(t *testing.T) {
	t.Parallel()
	groups := localJob(t, 4)
	closeAll(groups[3])
	groups[2].mesh.mu.Lock()
	defer groups[2].mesh.mu.Unlock()
	assert.Equal(t, []int{2}, groups[0].Unresponsive(within(t, hung), 2*shortPatience))
}

func TestOnlyOneSideOfANetworkSplitGoesOn(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for a host to stay silent")
	}
	t.Parallel()
	for name, c := range map[string]struct {
		// hosts has a letter for each rank.
		hosts, want string
		// asleep stops host b's ranks, until the split has healed and the others have gone on and exited.
		asleep bool
	}{
		"a tie":               {hosts: "abab", want: "[0 2]"},
		"rank 0 is outvoted":  {hosts: "abb", want: "[1 2]"},
		"a split that healed": {hosts: "abbaa", want: "[0 3 4]", asleep: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, b := netnstest.Pair(t)
			var winners, losers []*child
			for rank, letter := range c.hosts {
				host := map[rune]netnstest.Host{'a': a, 'b': b}[letter]
				process := startChild(t, host.Command, role{Rank: rank, Size: len(c.hosts), Address: a.IP + ":29500", Token: "secret"})
				if slices.Contains([]rune(c.want), '0'+rune(rank)) {
					winners = append(winners, process)
				} else {
					losers = append(losers, process)
				}
			}
			for _, process := range slices.Concat(winners, losers) {
				require.Contains(t, process.outcome(), "hosts")
			}
			for _, process := range losers {
				if c.asleep {
					process.signal(syscall.SIGSTOP)
				}
			}
			b.Unplug(t)
			for _, process := range slices.Concat(winners, losers) {
				process.order("shrink")
			}
			for _, process := range winners {
				assert.Equal(t, "survivors "+c.want+" <nil>", process.outcome())
			}
			b.Replug(t)
			for _, process := range winners {
				process.signal(syscall.SIGKILL)
			}
			for _, process := range losers {
				process.signal(syscall.SIGCONT)
				// Once the split has healed, what the others sent across it may still arrive.
				assert.Regexp(t, `^survivors \[\] .*(`+ErrNoQuorum.Error()+"|"+ErrExpelled.Error()+")", process.outcome())
			}
		})
	}
}
