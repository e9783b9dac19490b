package collectives_test

import (
	"context"
	"errors"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

func errorOf[T any](_ T, err error) error { return err }

// strangers returns a buffer and a stream of some other device.
func strangers(t *testing.T, n int) (cftdev.Buffer, *cftdev.Stream) {
	t.Helper()
	other := made(cftdev.Open("cpu"))(t)
	t.Cleanup(func() { require.NoError(t, other.Close()) })
	return made(other.Alloc(cftdev.Int32, n))(t), made(other.NewStream())(t)
}

func TestBadArgumentsAreRefusedByName(t *testing.T) {
	const n = 12
	sum := newSums(newTeam(t, 3), true, n)
	c, s, dst, src, op := sum.comms[1], sum.streams[1], sum.dst[1], sum.src[1], collectives.Sum
	d := c.Device()
	floats := made(d.WrapBuffer(src.Ptr(), cftdev.Float32, n))(t)
	freed, closed := made(d.Alloc(cftdev.Int32, n))(t), made(d.NewStream())(t)
	require.NoError(t, errors.Join(freed.Free(), closed.Close()))
	otherBuffer, otherStream := strangers(t, n)

	for want, err := range map[string]error{
		"AllReduce: dst has 12 elements and src has 11":          c.AllReduce(s, dst, src.Slice(0, 11), op),
		"AllReduce: dst has 0 elements and src has 12":           c.AllReduce(s, dst.Slice(0, 0), src, op),
		"AllGather: dst has 12 elements: want 3 ranks times":     c.AllGather(s, dst, src),
		"AllGather: dst has 11 elements: want 3 ranks times":     c.AllGather(s, dst.Slice(0, 11), src.Slice(0, 3)),
		"ReduceScatter: src has 12 elements: want 3 ranks times": c.ReduceScatter(s, dst.Slice(0, 5), src, op),
		"AllReduce: dst is int32 and src is float32":             c.AllReduce(s, dst, floats, op),
		"AllGather: dst is int32 and src is float32":             c.AllGather(s, dst, floats.Slice(0, 4)),
		"AllReduce: dst and src overlap":                         c.AllReduce(s, dst.Slice(0, 8), dst.Slice(1, 9), op),
		"AllGather: dst and src overlap.*src.*element 4 of dst":  c.AllGather(s, dst, dst.Slice(0, 4)),
		"ReduceScatter: dst and src overlap.*dst.*element 4":     c.ReduceScatter(s, dst.Slice(5, 9), dst, op),
		"AllReduce: src: buffer was freed":                       c.AllReduce(s, dst, freed, op),
		"AllReduce: dst: buffer was freed":                       c.AllReduce(s, freed, src, op),
		"AllReduce: src: buffer belongs to another device":       c.AllReduce(s, dst, otherBuffer, op),
		"ReduceScatter: dst: buffer belongs to another device":   c.ReduceScatter(s, otherBuffer.Slice(0, 4), src, op),
		"AllGather: src: buffer is the zero Buffer":              c.AllGather(s, dst, cftdev.Buffer{}),
		`AllReduce: src: buffer comes from Slice\(1, 13\)`:       c.AllReduce(s, dst, src.Slice(1, 13), op),
		"AllReduce: stream is nil":                               c.AllReduce(nil, dst, src, op),
		"AllReduce: stream is closed":                            c.AllReduce(closed, dst, src, op),
		"AllReduce: stream belongs to another device":            c.AllReduce(otherStream, dst, src, op),
		"AllReduce: op is the zero Op":                           c.AllReduce(s, dst, src, collectives.Op{}),
		"ReduceScatter: op is the zero Op":                       c.ReduceScatter(s, dst.Slice(0, 4), src, collectives.Op{}),
		"AllReduce: unknown algorithm.*99":                       c.AllReduce(s, dst, src, op, collectives.WithAlgorithm(99)),
		"AllReduce: unknown protocol.*99":                        c.AllReduce(s, dst, src, op, collectives.WithProtocol(99)),
		`AllReduce: WithMaxCTAs\(0\)`:                            c.AllReduce(s, dst, src, op, collectives.WithMaxCTAs(0)),
		`AllReduce: WithMaxCTAs\(257\)`:                          c.AllReduce(s, dst, src, op, collectives.WithMaxCTAs(257)),
		"Wait: stream is nil":                                    c.Wait(t.Context(), nil),
		"Wait: stream belongs to another device":                 c.Wait(t.Context(), otherStream),
		"timeout is -1s":                                         c.SetTimeout(-time.Second),
		"Alloc: .*-1":                                            errorOf(c.Alloc(t.Context(), cftdev.Int32, -1)),
		"Alloc: .*(?i:dtype)":                                    errorOf(c.Alloc(t.Context(), 0, 1)),
		"Alloc: .*2305843009213693952":                           errorOf(c.Alloc(t.Context(), cftdev.Int64, math.MaxInt/4+1)),
	} {
		if assert.Error(t, err, want) {
			assert.Regexp(t, "^"+want, err.Error())
		}
	}

	require.NoError(t, sum.outcome(1))
	sum.requireUnwritten(1, dst)
	// This would fail if a refused call had taken a number, or a refused Alloc a turn.
	newSums(sum.team, true, n).run()
}

func TestNewLocalRefusals(t *testing.T) {
	d := testdev.Shared(t)
	closed := made(cftdev.Open("cpu"))(t)
	require.NoError(t, closed.Close())
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	over := func(devices ...*cftdev.Device) error { return errorOf(collectives.NewLocal(t.Context(), devices)) }
	with := func(option collectives.Option) error {
		return errorOf(collectives.NewLocal(t.Context(), []*cftdev.Device{d, d}, option))
	}
	for want, err := range map[string]error{
		"devices has 0 entries":        over(),
		"devices has 73 entries":       over(slices.Repeat([]*cftdev.Device{d}, 73)...),
		"devices[1]: device is nil":    over(d, nil),
		"devices[0]: device is closed": over(closed),
		"option 0 is nil":              with(nil),
		"timeout is 0s":                with(collectives.WithTimeout(0)),
		"timeout is 25h":               with(collectives.WithTimeout(25 * time.Hour)),
		"WithMaxCTAs(-1)":              with(collectives.WithMaxCTAs(-1)),
		"unknown algorithm":            with(collectives.WithAlgorithm(99)),
		"unknown protocol":             with(collectives.WithProtocol(99)),
		"context canceled":             errorOf(collectives.NewLocal(cancelled, []*cftdev.Device{d})),
	} {
		assert.ErrorContains(t, err, "NewLocal: "+want)
	}
	requireUsableDevice(t)
}

func TestNilAndZeroCommsGiveErrors(t *testing.T) {
	var none cftdev.Buffer
	for _, c := range []*collectives.Comm{nil, {}} {
		c.Abort(nil)
		<-c.Done()
		require.Zero(t, c.Rank()+c.Size()+c.MaxCTAs())
		require.Nil(t, c.Device())
		require.Zero(t, c.TransportInfo())
		for _, err := range []error{
			c.AllReduce(nil, none, none, collectives.Sum), c.AllGather(nil, none, none),
			c.ReduceScatter(nil, none, none, collectives.Sum), errorOf(c.Alloc(t.Context(), cftdev.Int32, 1)),
			c.Wait(t.Context(), nil), c.Err(), c.SetTimeout(time.Second), c.Close(), errorOf(c.Reserve(t.Context(), collectives.Needs{})),
		} {
			require.ErrorContains(t, err, "communicator is nil or was not made by NewLocal")
		}
	}
	var r *collectives.Reservation
	require.Zero(t, r.Context())
	require.ErrorContains(t, r.Free(), "nil")
}

func TestNamesParseBack(t *testing.T) {
	for _, algorithm := range append(slices.Clone(algorithms), collectives.AutoAlgorithm) {
		require.Equal(t, algorithm, made(collectives.ParseAlgorithm(strings.ToUpper(algorithm.String())))(t))
	}
	for _, protocol := range append(slices.Clone(protocols), collectives.AutoProtocol) {
		require.Equal(t, protocol, made(collectives.ParseProtocol(protocol.String()))(t))
	}
	require.EqualError(t, errorOf(collectives.ParseAlgorithm("star")),
		`unknown algorithm "star": want one of auto, one-shot, two-shot, ring, tree, multimem, hierarchical`)
	require.EqualError(t, errorOf(collectives.ParseProtocol("")),
		`unknown protocol "": want one of auto, packet, counted, bulk`)
	require.Less(t, len(errorOf(collectives.ParseProtocol(strings.Repeat("x", 1<<20))).Error()), 200)
}

func TestMismatchedAllocCanBeRetried(t *testing.T) {
	const n = 100
	tm := newTeam(t, 3)
	buffers := make([]cftdev.Buffer, len(tm.comms))
	for rank, c := range tm.comms {
		if rank == 2 {
			var failure *collectives.Error
			err := errorOf(c.Alloc(t.Context(), cftdev.Int32, n+1))
			require.ErrorIs(t, err, collectives.ErrMismatch)
			require.ErrorAs(t, err, &failure)
			require.Equal(t, []int{2}, failure.Ranks)
			require.Regexp(t, "100 x int32.*101 x int32", err.Error())
			require.ErrorIs(t, errorOf(c.Alloc(t.Context(), cftdev.Float32, n)), collectives.ErrMismatch)
		}
		buffers[rank] = made(c.Alloc(t.Context(), cftdev.Int32, n))(t)
		require.True(t, buffers[rank].Symmetric())
		t.Cleanup(func() { require.NoError(t, buffers[rank].Free()) })
	}
	newSumsIn(tm, buffers, buffers).run(collectives.WithProtocol(collectives.Bulk))
}

func TestFailedAllocTakesNoTurn(t *testing.T) {
	tm := newTeam(t, 2)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, errorOf(tm.comms[0].Alloc(cancelled, cftdev.Int32, 7)), context.Canceled)
	tooMany := int(tm.comms[1].Device().Info().MemoryBytes) + 1
	require.ErrorIs(t, errorOf(tm.comms[1].Alloc(t.Context(), cftdev.Uint8, tooMany)), cftdev.ErrOutOfMemory)
	newSums(tm, true, 100).run()
}
