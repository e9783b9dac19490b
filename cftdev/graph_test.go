package cftdev_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

func TestReplayReadsWhatTheBuffersThenHold(t *testing.T) {
	f := newFixture(t)
	a, b, c := f.buffer(1), f.buffer(0), f.buffer(0)
	graph := must(f.s.Capture(func() error { return errors.Join(cftdev.Copy(f.s, b, a), cftdev.Copy(f.s, c, b)) }))(t)
	require.Equal(t, []int32{0}, f.read(c), "capturing ran the work")

	other := fixture{t, f.d, must(f.d.NewStream())(t)}
	for round, on := range []fixture{f, other, f} {
		require.NoError(t, cftdev.Upload(on.s, a, []int32{int32(round + 5)}))
		require.NoError(t, graph.Launch(on.s))
		require.Equal(t, []int32{int32(round + 5)}, on.read(c))
	}
	require.ErrorContains(t, graph.Launch(newFixture(t).s), "stream belongs to another device")

	release := f.hold(f.s)
	require.NoError(t, cftdev.Upload(f.s, a, []int32{9}))
	require.NoError(t, graph.Launch(f.s))
	require.NoError(t, b.Free())
	require.ErrorContains(t, graph.Launch(f.s), "freed")
	require.NoError(t, graph.Close())
	require.NoError(t, graph.Close())
	require.ErrorIs(t, graph.Launch(f.s), cftdev.ErrClosed)
	release()
	require.Equal(t, []int32{9}, f.read(c), "the queued replay still runs")
}

func TestRefusedCallsLeaveACaptureValid(t *testing.T) {
	f := newFixture(t)
	a, b, outside := f.buffer(1), f.buffer(0), must(f.d.NewEvent())(t)
	require.NoError(t, f.s.Record(outside))
	empty := must(f.s.Capture(func() error { return nil }))(t)
	require.NoError(t, empty.Launch(f.s))
	graph := must(f.s.Capture(func() error {
		for _, err := range []error{
			cftdev.Upload(f.s, a, []int32{2}),
			cftdev.Download(f.s, []int32{0}, a),
			f.s.Sync(t.Context()),
			f.s.Close(),
			empty.Launch(f.s),
			errorOf(f.s.Capture(func() error { return nil })),
		} {
			require.ErrorContains(t, err, "while the stream is being captured")
		}
		require.ErrorContains(t, f.s.WaitEvent(outside), "capture")
		require.NoError(t, must(f.d.Alloc(cftdev.Int32, 1<<20))(t).Free())
		return cftdev.Copy(f.s, b, a)
	}))(t)
	require.NoError(t, graph.Launch(f.s))
	require.Equal(t, []int32{1}, f.read(b))
}

func TestAFailedCaptureIsDropped(t *testing.T) {
	f := newFixture(t)
	a, b := f.buffer(1), f.buffer(0)
	failure := errors.New("record failed")
	require.ErrorIs(t, errorOf(f.s.Capture(func() error { return errors.Join(cftdev.Copy(f.s, b, a), failure) })), failure)
	require.PanicsWithValue(t, failure, func() {
		_, _ = f.s.Capture(func() error {
			require.NoError(t, cftdev.Copy(f.s, b, a))
			panic(failure)
		})
	})
	require.Equal(t, []int32{0}, f.read(b))
	require.ErrorIs(t, errorOf(f.s.Capture(f.d.Close)), cftdev.ErrClosed)
}

func TestEventsForkAndJoinACapture(t *testing.T) {
	f := newFixture(t)
	a, b, c, side := f.buffer(1), f.buffer(0), f.buffer(0), must(f.d.NewStream())(t)
	fork, join := must(f.d.NewEvent())(t), must(f.d.NewEvent())(t)
	forkAndCopy := func() error { return errors.Join(f.s.Record(fork), side.WaitEvent(fork), cftdev.Copy(side, b, a)) }
	graph := must(f.s.Capture(func() error {
		require.NoError(t, forkAndCopy())
		require.ErrorContains(t, side.Sync(t.Context()), "being captured")
		require.ErrorContains(t, fork.Sync(t.Context()), "recorded in a capture")
		return errors.Join(side.Record(join), f.s.WaitEvent(join), cftdev.Copy(f.s, c, b))
	}))(t)
	require.NoError(t, side.Sync(t.Context()))
	require.ErrorContains(t, side.WaitEvent(fork), "recorded in a capture")
	require.NoError(t, graph.Launch(f.s))
	require.Equal(t, []int32{1}, f.read(c))
	require.NoError(t, a.Free())
	require.ErrorContains(t, graph.Launch(f.s), "freed")
}

func TestACaptureNeedsEveryForkJoined(t *testing.T) {
	f := newFixture(t)
	a, b, side := f.buffer(1), f.buffer(0), must(f.d.NewStream())(t)
	fork, join := must(f.d.NewEvent())(t), must(f.d.NewEvent())(t)
	require.Error(t, errorOf(f.s.Capture(func() error {
		require.NoError(t, errors.Join(f.s.Record(fork), side.WaitEvent(fork), side.Record(join), cftdev.Copy(side, b, a)))
		if !f.d.Info().GPU { // The stand-in driver does not see that this event comes too early.
			require.NoError(t, f.s.WaitEvent(join))
		}
		return nil
	})))
	require.NoError(t, side.Sync(t.Context()))
	require.Equal(t, []int32{0}, f.read(b))
}

func TestCopyInsideTheCallersCapture(t *testing.T) {
	f := newFixture(t)
	caller := testdev.NewStreamOwner(t, f.d)
	handle := caller.Stream()
	f.s = must(f.d.WrapStream(handle))(t)
	a, b := f.buffer(1), f.buffer(0)
	nodes, replay := caller.Capture(handle, func() {
		require.ErrorContains(t, cftdev.Upload(f.s, a, []int32{2}), "being captured")
		require.NoError(t, cftdev.Copy(f.s, b, a))
	})
	if f.d.Info().GPU {
		require.Equal(t, 1, nodes)
	}
	require.Equal(t, []int32{0}, f.read(b))
	replay()
	require.Equal(t, []int32{1}, f.read(b))
}
