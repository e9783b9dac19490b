package readback

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/selftest/reference"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

func TestTheDeviceFindsThePeriod(t *testing.T) {
	d := (*device.Device)(testdev.Open(t))
	s, err := d.NewStream()
	require.NoError(t, err)
	data, err := d.Alloc(device.Uint8, 3<<20)
	require.NoError(t, err)
	c, err := New(t.Context(), s, data.Len())
	require.NoError(t, err)
	require.NoError(t, reference.Fill(s, data, []byte("seven b")))
	for period, want := range map[int]bool{7: true, 7000: true, 8: false} {
		got, err := c.repeats(data.Slice(1, data.Len()), period)
		require.NoError(t, err)
		assert.Equal(t, want, got, period)
	}
	require.NoError(t, c.Close())
}
