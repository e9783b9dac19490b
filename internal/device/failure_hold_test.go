package device_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/device"
)

type loneRank struct{}

func (loneRank) Halt() error               { return nil }
func (loneRank) Sibling(device.Owner) bool { return false }

func newRank(t *testing.T, d *device.Device) *device.Order {
	t.Helper()
	o := must(d.NewOrder())(t)
	must(o.Track(1))(t)
	o.Serve(loneRank{})
	return o
}

func failAndHold(t *testing.T, o *device.Order, s *device.Stream) {
	t.Helper()
	o.Refuse(s)
	require.NoError(t, o.HoldIfFailed(s, false))
}

func TestASmallCopyGivesUpBehindAHold(t *testing.T) {
	d := openNamed(t, "cpu")
	o, word := newRank(t, d), newWord(t, d)
	failAndHold(t, o, d.Private()) // On a GPU, any stream of the same hardware queue does that.
	written := make(chan error)
	go func() { written <- d.Write(word, []byte{7, 7, 7, 7, 7, 7, 7, 7}) }()
	require.ErrorIs(t, d.Read(make([]byte, 8), word), device.ErrHeld)
	require.ErrorIs(t, <-written, device.ErrHeld)
	o.LiftHolds()
	require.EqualValues(t, 0x0707070707070707, readWord(t, word))
}

func TestClosingADeviceLiftsItsHolds(t *testing.T) {
	d := openNamed(t, "cpu")
	owner := newStreamOwner(t, d)
	s := must(d.WrapStream(device.StreamHandle(owner.Stream())))(t)
	failAndHold(t, newRank(t, d), s)
	own := newStream(t, d)
	failAndHold(t, newRank(t, d), own)
	var err error
	d.OnClose(func() { err = own.Sync(t.Context()) })
	require.NoError(t, d.Close())
	require.NoError(t, err)
}

func TestADeviceOutlastsAHoldOnTheCallersStream(t *testing.T) {
	d, other := openNamed(t, "cpu"), openNamed(t, "cpu")
	theirs := newStream(t, other)
	earlier := newRank(t, other)
	failAndHold(t, earlier, theirs)
	require.NoError(t, newRank(t, d).HoldIfFailed(must(d.WrapStream(theirs.Handle()))(t), false))
	time.AfterFunc(glance, earlier.LiftHolds)
	require.NoError(t, d.Close())
	require.False(t, earlier.Holding(), "the word was freed before the stream had read it")
}

func TestALiftLastsAndLeavesTheFailureForKernelsToSee(t *testing.T) {
	d := openNamed(t, "cpu")
	earlier, later, s := newRank(t, d), newRank(t, d), newStream(t, d)
	failAndHold(t, earlier, s)
	require.NoError(t, later.HoldIfFailed(s, false))
	later.LiftHolds()
	later.Refuse(s) // It fails after its lift, and before the stream reaches its hold.
	earlier.LiftHolds()
	require.NoError(t, s.Sync(t.Context()))
	require.EqualValues(t, 1, earlier.PublishedFailure())
	require.EqualValues(t, 1, later.PublishedFailure())
}
