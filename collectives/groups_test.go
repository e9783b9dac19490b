package collectives_test

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// runGroup makes one grouped call with a pair of buffers for each count, and checks every pair and the gaps between.
func (b *bench) runGroup(tr trial, counts []int) {
	b.t.Helper()
	ranks, size := len(b.comms), tr.dtype.Size()
	inputs, outputs := make([][][]byte, len(counts)), make([][][]byte, len(counts))
	for i := range counts {
		tr.count = counts[i]
		inputs[i], outputs[i] = b.randomInputs(tr), make([][]byte, ranks)
	}
	images, dsts := make([][2]guarded, ranks), make([][]cftdev.Buffer, ranks)
	for rank, c := range b.own() {
		room := b.arenas[false][0][rank].Len()/size - 4*guardBytes
		in, out := b.place(rank, 0, tr.src, tr.dtype, room), b.place(rank, 1, tr.dst, tr.dtype, room)
		if tr.inPlace {
			out = in
		}
		var srcs []cftdev.Buffer
		for i, at := 0, 0; i < len(counts); i++ {
			tr.count = counts[i]
			srcLen, dstLen := tr.lengths(ranks)
			srcAt, dstAt := tr.starts(rank)
			srcAt, dstAt = at+srcAt, at+dstAt
			srcs, dsts[rank] = append(srcs, in.buffer.Slice(srcAt, srcAt+srcLen)), append(dsts[rank], out.buffer.Slice(dstAt, dstAt+dstLen))
			from, _ := in.span(srcs[i])
			copy(in.image[from:], inputs[i][rank])
			at += max(srcLen, dstLen)/16*16 + 32
		}
		images[rank] = [2]guarded{in, out}
		require.NoError(b.t, errors.Join(cftdev.Upload(b.streams[rank], in.whole, in.image), cftdev.Upload(b.streams[rank], out.whole, out.image)))
		require.NoError(b.t, tr.enqueueGroup(c, b.streams[rank], dsts[rank], srcs), tr)
	}
	b.wait()
	for rank := range b.own() {
		out := images[rank][1]
		got := b.download(rank, out.whole)
		for i, dst := range dsts[rank] {
			from, to := out.span(dst)
			outputs[i][rank] = got[from:to]
			copy(out.image[from:to], got[from:to])
		}
		require.NoError(b.t, sameBytes(got, out.image, "the guard's"), tr)
	}
	for i := range counts {
		tr.count = counts[i]
		require.NoError(b.t, b.verify(tr, outputs[i], inputs[i]), "pair %d of %v: %v", i, counts, tr)
	}
}

func (tr trial) enqueueGroup(c *collectives.Comm, s *cftdev.Stream, dst, src []cftdev.Buffer) error {
	switch tr.collective {
	case plan.AllGather:
		return c.AllGatherGroup(s, dst, src, tr.options()...)
	case plan.ReduceScatter:
		return c.ReduceScatterGroup(s, dst, src, tr.opOf(c.Rank()), tr.options()...)
	default:
		return c.AllReduceGroup(s, dst, src, tr.opOf(c.Rank()), tr.options()...)
	}
}

// sampleGroup draws a trial, and counts whose buffers take under maxBytes in all.
func (b *bench) sampleGroup(schedule trial, most, maxBytes int) (tr trial, counts []int) {
	tr = sample(b.random, len(b.comms), maxBytes, schedule)
	counts = make([]int, 1+b.random.IntN(most))
	whole := b.random.IntN(2) == 0
	for i := range counts {
		counts[i] = b.random.IntN(1 + maxBytes/len(counts)/len(b.comms)/tr.dtype.Size()>>b.random.IntN(6))
		if whole {
			counts[i] &^= 15
		}
	}
	return tr, counts
}

func TestGroups(t *testing.T) {
	testdev.Parallel(t)
	const maxBytes = 64 << 10
	for i, ranks := range []int{1, 2, 4, 5} {
		t.Run(fmt.Sprintf("%d ranks", ranks), func(t *testing.T) {
			b := newBench(newTeam(t, ranks, collectives.WithMaxCTAs(3), collectives.WithHostThreads(hostWidths[i%2])), 2*maxBytes)
			eachSchedule(func(schedule trial) {
				if slices.Contains(grouped, schedule.collective) {
					b.runGroup(b.sampleGroup(schedule, pick(b.random, []int{3, 20, 150}), maxBytes))
				}
			})
		})
	}
}

func TestGroupsUnderTheModel(t *testing.T) {
	testdev.Parallel(t)
	needsCPU(t)
	for seed := range modelSeeds(16) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			team, random := seededTeam(seed)
			team.ranks, team.mailBytes = min(team.ranks, 4), 32*smallMail
			b := team.open(t)
			for range 3 {
				collective := pick(random, grouped)
				r := seededRoute(random, collective)
				b.runGroup(b.sampleGroup(trial{collective: collective, algorithm: r.algorithm, protocol: r.protocol}, 12, modelBytes/2))
			}
		})
	}
}

// A long tensor's packets must not pass for those of a later one, whatever comes between.
func TestLongAndShortTensorsTakeTurnsInPackets(t *testing.T) {
	b := newBench(newTeam(t, 2, collectives.WithMaxCTAs(1)), 128<<10)
	b.runGroup(trial{collective: plan.AllReduce, dtype: cftdev.Int32, op: collectives.Sum, protocol: collectives.Packet},
		slices.Repeat([]int{2000, 2000, 1, 1}, 4))
}

func TestPacketsThatDoNotFitGiveWayOrAreRefused(t *testing.T) {
	b := newBench(newTeam(t, 2, collectives.WithMaxCTAs(1), collectives.WithMailBytes(16<<10)), 64<<10)
	b.runGroup(trial{collective: plan.AllReduce, dtype: cftdev.Int32, op: collectives.Sum}, slices.Repeat([]int{1000, 1}, 5))
	x := b.alloc(false, cftdev.Int32, 10_000)[:1]
	require.ErrorContains(t, b.comms[0].AllReduceGroup(b.streams[0], x, x, collectives.Sum, collectives.WithProtocol(collectives.Packet)), "do not fit")
}

func pieces(b cftdev.Buffer, lengths ...int) (parts []cftdev.Buffer) {
	for _, n := range lengths {
		parts, b = append(parts, b.Slice(0, n)), b.Slice(n, b.Len())
	}
	return parts
}

func TestABadGroupIsRefusedWhole(t *testing.T) {
	sum := newSums(newTeam(t, 2), true, 2000)
	c, s := sum.comms[0], sum.streams[0]
	ones := slices.Repeat([]int{1}, 1025)
	dst, src, floats := pieces(sum.dst[0], ones...), pieces(sum.src[0], ones...), sum.alloc(false, cftdev.Float32, 1)[0]
	for reason, pair := range map[string][2][]cftdev.Buffer{
		"dst has 2 buffers and src has 1":       {dst[:2], src[:1]},
		"dst has 0 buffers: want 1 to 1024":     {nil, nil},
		"dst has 1025 buffers":                  {dst, src},
		"pair 100: src: ":                       {dst[:101], slices.Concat(src[:100], []cftdev.Buffer{{}})},
		"pair 1: src is float32":                {{dst[0], floats}, {src[0], floats}},
		"pairs 0 and 2 overlap":                 {{dst[0], dst[1], dst[0]}, src[:3]},
		"pairs 0 and 1 overlap: a dst may over": {{dst[0], dst[1]}, {dst[1], dst[2]}},
	} {
		require.ErrorContains(t, c.AllReduceGroup(s, pair[0], pair[1], collectives.Sum), reason)
	}
	require.Equal(t, bytes.Repeat([]byte{poison}, 8000), sum.download(0, sum.dst[0]))
	sum.run()
}

func TestRanksThatCutAGroupDifferentlyGetAMismatch(t *testing.T) {
	for _, symmetric := range []bool{false, true} {
		sum := newSums(newTeam(t, 3, collectives.WithMaxCTAs(4)), symmetric, 64)
		sum.each(func(rank int, c *collectives.Comm, s *cftdev.Stream) error {
			lengths := [][]int{{16, 48}, {48, 16}, {16, 48}}[rank]
			return c.AllReduceGroup(s, pieces(sum.dst[rank], lengths...), pieces(sum.src[rank], lengths...), collectives.Sum)
		})
		require.ErrorContains(t, sum.requireFailure(collectives.ErrMismatch, 1).err, "AllReduceGroup(64 x int32 in all")
	}

	// The first launch is alike on both, and only one has a second.
	sum := newSums(newTeam(t, 2), true, 65)
	sum.each(func(rank int, c *collectives.Comm, s *cftdev.Stream) error {
		ones := slices.Repeat([]int{1}, 64+rank)
		return c.AllReduceGroup(s, pieces(sum.dst[rank], ones...), pieces(sum.src[rank], ones...), collectives.Sum)
	})
	require.ErrorIs(t, sum.comms[0].Wait(t.Context(), sum.streams[0]), collectives.ErrMismatch)
}

func TestAGroupIsCapturedAndDoesNotAllocate(t *testing.T) {
	lengths := slices.Repeat([]int{10}, 70)
	sum := newSums(newTeam(t, 2), true, 700)
	dst := [][]cftdev.Buffer{pieces(sum.dst[0], lengths...), pieces(sum.dst[1], lengths...)}
	src := [][]cftdev.Buffer{pieces(sum.src[0], lengths...), pieces(sum.src[1], lengths...)}
	call := func(rank int) error {
		return sum.comms[rank].AllReduceGroup(sum.streams[rank], dst[rank], src[rank], collectives.Sum)
	}
	sum.replay(sum.capture(call))
	sum.check()
	requireNoAllocations(t, func() error { return errors.Join(call(0), call(1)) })
	sum.check()
}
