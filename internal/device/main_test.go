package device_test

import (
	"encoding/binary"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/testutil/fakecuda"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

const (
	mebibyte = 1 << 20
	patience = 20 * time.Second
	// glance is how long a test watches for something that must not happen.
	glance = 30 * time.Millisecond
)

func TestMain(m *testing.M) {
	// One device stays open, so that a GPU's context is not made afresh for each test.
	anchor, err := device.Open(testdev.Name())
	if err == nil {
		m.Run()
		err = anchor.Close()
	}
	if err == nil {
		err = goleak.Find()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func TestOnPretendGPUs(t *testing.T) {
	if fakecuda.Active() {
		t.Skip("already running on them")
	}
	fakecuda.Rerun(t, ".", append(fakecuda.Environment(t), "WEFT_REQUIRE=all")...)
}

func open(t *testing.T) *device.Device { return (*device.Device)(testdev.Open(t)) }

func openNamed(t *testing.T, name string) *device.Device {
	t.Helper()
	d := must(device.Open(name))(t)
	t.Cleanup(func() { require.NoError(t, d.Close()) })
	return d
}

func newCaller(t *testing.T, d *device.Device) *testdev.Caller {
	return testdev.NewCaller(t, (*cftdev.Device)(d))
}

func newStreamOwner(t *testing.T, d *device.Device) testdev.StreamOwner {
	return testdev.NewStreamOwner(t, (*cftdev.Device)(d))
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		require.NoError(t, err)
		return value
	}
}

func errorOf[T any](_ T, err error) error { return err }

func newStream(t *testing.T, d *device.Device) *device.Stream { return must(d.NewStream())(t) }

// newWord returns a zeroed buffer of one int64.
func newWord(t *testing.T, d *device.Device) device.Buffer {
	t.Helper()
	b := must(d.Alloc(device.Int64, 1))(t)
	require.NoError(t, d.Zero(b))
	return b
}

// readWord returns b's first int64 as it is now, without waiting for any stream.
func readWord(t *testing.T, b device.Buffer) uint64 {
	t.Helper()
	var bytes [8]byte
	require.NoError(t, b.Device().Read(bytes[:], b.Slice(0, 1)))
	return binary.NativeEndian.Uint64(bytes[:])
}

// settle polls through s until done holds, since a GPU takes a moment to pass a mark even on an idle stream.
func settle(t *testing.T, s *device.Stream, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); ; {
		require.NoError(t, s.Sync(t.Context()))
		if done() {
			return
		}
		require.True(t, time.Now().Before(deadline), "the condition never held")
	}
}
