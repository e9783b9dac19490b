package spans

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// The model is a string with one character per unit, so the first fit is the first run of free ones.
func TestAllocatorMatchesAModel(t *testing.T) {
	const size = 200
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		a, model := New(size), strings.Repeat(".", size)
		paint := func(s span, with string) {
			model = model[:s.start] + strings.Repeat(with, int(s.end-s.start)) + model[s.end:]
		}
		var out []span
		for step := 0; step < 300 || len(out) > 0; step++ {
			if step < 300 && (len(out) == 0 || random.IntN(5) < 3) {
				n := 1 + random.Int64N(30)
				want := int64(strings.Index(model, strings.Repeat(".", int(n))))
				offset, ok := a.Take(n)
				require.Equal(t, want >= 0, ok, "seed %d", seed)
				if ok {
					require.Equal(t, want, offset, "seed %d", seed)
					out = append(out, span{offset, offset + n})
					paint(out[len(out)-1], "#")
				}
			} else {
				i := random.IntN(len(out))
				a.Give(out[i].start, out[i].end-out[i].start)
				paint(out[i], ".")
				out = slices.Delete(out, i, i+1)
			}
			require.EqualValues(t, strings.Count(model, "#"), a.Used(), "seed %d", seed)
		}
		require.Equal(t, []span{{0, size}}, a.free, "seed %d", seed)
	}
}
