package collectives_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

func TestInputMayBeOverwrittenStraightAfterACall(t *testing.T) {
	testdev.Parallel(t)
	const ranks, count, slow = 4, 4096, 3
	hold := newHolder(t)
	b := newBench(newTeam(t, ranks), ranks*count*4)
	kept, nans := b.alloc(false, cftdev.Float32, ranks*count), b.alloc(false, cftdev.Float32, ranks*count)
	b.each(func(rank int, _ *collectives.Comm, s *cftdev.Stream) error {
		return cftdev.Upload(s, nans[rank], bytes.Repeat([]byte{poison}, ranks*count*4))
	})
	eachSchedule(func(tr trial) {
		tr.dtype, tr.op, tr.count = cftdev.Float32, collectives.Sum, count
		tr.src.symmetric, tr.dst.symmetric = true, true
		srcLen, dstLen := tr.lengths(ranks)
		for _, tr.inPlace = range []bool{false, true} {
			inputs, stages := b.randomInputs(tr), make([]staged, ranks)
			for rank := range stages {
				stages[rank] = b.stage(tr, rank, inputs[rank])
			}
			release := hold(b.streams[slow])
			b.each(func(rank int, c *collectives.Comm, s *cftdev.Stream) error {
				st := stages[rank]
				return errors.Join(tr.enqueue(c, s, st.dst, st.src),
					cftdev.Copy(s, kept[rank].Slice(0, dstLen), st.dst), cftdev.Copy(s, st.src, nans[rank].Slice(0, srcLen)))
			})
			release()
			b.wait()
			outputs := make([][]byte, ranks)
			for rank := range outputs {
				outputs[rank] = b.download(rank, kept[rank].Slice(0, dstLen))
			}
			require.NoError(t, tr.verify(outputs, inputs), tr)
		}
	})
}

// An odd number of calls in a graph makes its replays swap halves of the scratch space.
const callsPerGraph = 199

var mixedLengths = []int{1, 300, 7, 8192, 64, 2, 1023}

// mixedChain returns a chain, graphs that call it by every route at mixed lengths, and how much ballast delays a rank.
func mixedChain(tm *team) (chain *sums, graphs []*cftdev.Graph, ballastBytes int) {
	chain, ballastBytes = newChain(tm, slices.Max(mixedLengths)), 256<<10
	if onGPU(tm.t) {
		ballastBytes = 128 << 20
	}
	return chain, tm.capture(func(rank int) (err error) {
		for i := range callsPerGraph {
			err = errors.Join(err, chain.callPrefix(rank, mixedLengths[i%len(mixedLengths)], forced(i)...))
		}
		return err
	}), ballastBytes
}

// checkMixed checks a mixed chain after so many replays.
func (s *sums) checkMixed(replays int) {
	for i := range callsPerGraph {
		s.expectAgain(replays, mixedLengths[i%len(mixedLengths)])
	}
	s.check()
}

// On a GPU this makes a million calls. They form a chain, so one wrong element in any of them shows at the next check.
func TestLongRunOfMixedCallsUnderLoad(t *testing.T) {
	testdev.Parallel(t)
	const replaysPerCheck = 10
	tm := newTeam(t, 3)
	chain, graphs, ballastBytes := mixedChain(tm)
	ballast, beside := tm.alloc(false, cftdev.Uint8, 2*ballastBytes), tm.newStreams()[0]
	shift := func(s *cftdev.Stream, b cftdev.Buffer, n int) {
		require.NoError(t, cftdev.Copy(s, b.Slice(0, n), b.Slice(ballastBytes, ballastBytes+n)))
	}
	random := rand.New(rand.NewPCG(3, 1))
	for calls := 0; calls < scaled(t, 1_000_000, 30_000); calls += callsPerGraph * replaysPerCheck {
		chain.refill()
		chain.callAll()
		for range replaysPerCheck {
			late := random.IntN(len(tm.comms))
			shift(tm.streams[late], ballast[late], random.IntN(ballastBytes))
			tm.replay(graphs)
			for range 8 {
				shift(beside, ballast[0], ballastBytes)
			}
		}
		chain.checkMixed(replaysPerCheck)
		require.NoError(t, beside.Sync(t.Context()))
	}
}

func TestCallNumbersAndCountersWrap(t *testing.T) {
	testdev.Parallel(t)
	const large, tiny = 100_000, 5
	for _, edge := range []struct{ call, count uint64 }{
		{1 << 29, 1 << 31}, {1 << 30, 1 << 32}, {1 << 31, 1 << 63}, {1 << 32, 0}, {1 << 63, 0},
	} {
		t.Run(fmt.Sprintf("call %#x, count %#x", edge.call, edge.count), func(t *testing.T) {
			calls := scaled(t, 1000, 1000)
			// The counters cross their edge, where 0 stands for 2^64, during the tiny calls.
			chain := newChain(newTeam(t, 3, collectives.WithStart(edge.call-uint64(calls/2), edge.count-64)), large)
			chain.callAll(collectives.WithProtocol(collectives.Packet))
			for i := range calls {
				for rank := range chain.comms {
					require.NoError(t, chain.callPrefix(rank, tiny, forced(i)...))
				}
			}
			chain.expectAgain(calls, tiny)
			chain.check()
			for _, protocol := range protocols {
				chain.run(collectives.WithProtocol(protocol))
			}

			require.NoError(t, errors.Join(chain.callPrefix(0, 1), chain.callPrefix(1, 1), chain.callPrefix(2, 2)))
			want := edge.call + uint64(calls-calls/2+1+len(protocols))
			require.Equal(t, want, chain.requireFailure(collectives.ErrMismatch, 2).call)
		})
	}
}

// Calls k*2^29 and k*2^29+1 each wipe half of the packet area, while peers may be a call ahead or behind.
func TestWipingThePacketAreaLosesNothing(t *testing.T) {
	testdev.Parallel(t)
	for i := range routes {
		first := uint64(1+i)<<29 - 2 + uint64(i%4)
		t.Run(fmt.Sprintf("from call %#x", first), func(t *testing.T) {
			const calls, n = 6, 30_000
			chain := newChain(newTeam(t, 3, collectives.WithStart(first, 0)), n)
			for rank := range chain.comms {
				for range calls {
					require.NoError(t, chain.call(rank, forced(i)...))
				}
			}
			chain.expectAgain(calls-1, n)
			chain.check()
		})
	}
}
