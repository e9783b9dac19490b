package device_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/device"
)

func TestAKernelOverlapsOnlyOneThatIsKnownToAllowIt(t *testing.T) {
	d, err := device.Open("cpu")
	require.NoError(t, err)
	defer func() { assert.NoError(t, d.Close()) }()
	for name, c := range map[string]struct {
		prepare func(*device.Stream) error
		want    [4]bool
	}{
		"by default":  {func(*device.Stream) error { return nil }, [4]bool{false, true, false, false}},
		"once shared": {func(s *device.Stream) error { s.Handle(); return nil }, [4]bool{}},
		"on":          {func(s *device.Stream) error { s.Handle(); return s.SetOverlap(true) }, [4]bool{true, true, false, true}},
		"off":         {func(s *device.Stream) error { return s.SetOverlap(false) }, [4]bool{}},
	} {
		s, err := d.NewStream()
		require.NoError(t, err)
		require.NoError(t, c.prepare(s))
		assert.Equal(t, c.want, [4]bool{s.Overlaps(true), s.Overlaps(true), s.Overlaps(false), s.Overlaps(true)}, name)
		require.NoError(t, s.Close())
		assert.ErrorIs(t, s.SetOverlap(true), device.ErrClosed)
	}
}
