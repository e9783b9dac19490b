package spans

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/weft-gpu/weft/internal/testutil/property"
)

// The model is a string with one character per unit, so the first fit is the first run of free ones.
func TestAllocatorMatchesAModel(t *testing.T) {
	const size = 200
	property.Check(t, 500, func(t *rapid.T) {
		a, model := New(size), strings.Repeat(".", size)
		paint := func(s span, with string) {
			model = model[:s.start] + strings.Repeat(with, int(s.end-s.start)) + model[s.end:]
		}
		var out []span
		give := func(i int) {
			a.Give(out[i].start, out[i].end-out[i].start)
			paint(out[i], ".")
			out = slices.Delete(out, i, i+1)
		}
		for range 60 {
			if len(out) > 0 && rapid.IntRange(0, 2).Draw(t, "action") == 2 {
				give(rapid.IntRange(0, len(out)-1).Draw(t, "give"))
			} else {
				n := rapid.Int64Range(1, 30).Draw(t, "take")
				want := int64(strings.Index(model, strings.Repeat(".", int(n))))
				offset, ok := a.Take(n)
				if require.Equal(t, want >= 0, ok); ok {
					require.Equal(t, want, offset)
					out = append(out, span{offset, offset + n})
					paint(out[len(out)-1], "#")
				}
			}
			require.EqualValues(t, strings.Count(model, "#"), a.Used())
		}
		for len(out) > 0 {
			give(0)
		}
		require.Equal(t, []span{{0, size}}, a.free)
	})
}
