package cpulist_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/sys/cpulist"
)

func TestListsComeBackInTheirShortestForm(t *testing.T) {
	for text, want := range map[string]string{
		"": "", "7": "7", "0-31,64-95": "0-31,64-95", "6,14,22": "6,14,22", "0,1,2-63,64": "0-64", "8190-8191": "8190-8191",
	} {
		set, err := cpulist.Parse(text)
		require.NoError(t, err, text)
		assert.Equal(t, want, set.String())
	}
}

func TestBadListsAreRefused(t *testing.T) {
	for _, text := range []string{"N/A", "-1", "3-", "5-2", "1,,2", "8192", "0-999999999", "4,2", "0-7,7", "+1"} {
		_, err := cpulist.Parse(text)
		assert.ErrorContains(t, err, "is not a rising list", text)
	}
}

func TestAMaskHasABitForEachCPU(t *testing.T) {
	assert.Equal(t, "1,3,64-65", cpulist.FromMask([]uint{0b1010, 3}).String())
}
