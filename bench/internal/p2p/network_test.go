package p2p

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/testutil/fakecuda"
)

func TestCoverPairs(t *testing.T) {
	cover := func(ranks int, works func(a, b int) bool) [][]int {
		var working []pair
		for a := range ranks {
			for b := range ranks {
				if a != b && works(min(a, b), max(a, b)) {
					working = append(working, pair{a, b})
				}
			}
		}
		return coverPairs(ranks, working)
	}
	assert.Equal(t, [][]int{{0, 1, 2, 3}}, cover(4, func(_, _ int) bool { return true }))
	assert.Empty(t, cover(4, func(_, _ int) bool { return false }))
	assert.Equal(t, [][]int{{0, 1}, {2, 3}}, cover(4, func(a, b int) bool { return a/2 == b/2 }))
	assert.Equal(t, [][]int{{0, 1, 3, 4}, {0, 2, 3, 4}}, cover(5, func(a, b int) bool { return a != 1 || b != 2 }))
}

// The pretend driver runs the link check and not the p2p kernels, so this covers the set-up alone.
func TestConnectsWhatPretendGPUsAllow(t *testing.T) {
	if !fakecuda.Active() {
		fakecuda.Rerun(t, "^"+t.Name()+"$", slices.Concat(fakecuda.Environment(t), fakecuda.Blackwell())...)
		return
	}
	for name, test := range map[string]struct {
		variable, value string
		devices         []string
		forced, used    string
		islands         [][]int
		status, reason  string // of ranks 0 and 2
	}{
		"healthy": {
			"FAKE_CUDA_ISOLATED", "-1", []string{"cuda:0", "cuda:1", "cuda:3"}, "auto", "fabric", [][]int{{0, 1, 2}}, Unfinished, "^$",
		},
		"no peer access": {
			"FAKE_CUDA_ISOLATED", "2", []string{"cuda:0", "cuda:1", "cuda:2"}, "mapped", "mapped", [][]int{{0, 1}}, NoAccess, "has no peer access to",
		},
		"lost writes": {
			"FAKE_CUDA_LOSE", "writes 6 4", []string{"cuda:4", "cuda:5", "cuda:6"}, "mapped", "mapped", [][]int{{0, 1}, {1, 2}},
			Failed, "data was lost: a write from cuda:6 .* to cuda:4",
		},
		"lost writes on fabric": {
			"FAKE_CUDA_LOSE", "fabric 7 1", []string{"cuda:1", "cuda:5", "cuda:7"}, "fabric", "fabric", [][]int{{0, 1}, {1, 2}},
			Failed, "from cuda:7 .* to cuda:1",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv(test.variable, test.value)
			class := func(from, to string) string { return from + ">" + to }
			config, err := Config{Devices: test.devices, Transport: test.forced, Bytes: 1 << 20, Class: class}.resolve()
			require.NoError(t, err)
			s := &run{Config: config}
			defer func() {
				require.NoError(t, s.close())
				assert.Zero(t, fakecuda.Resources(t), "leaked")
			}()
			require.NoError(t, s.open(t.Context()))
			var islands [][]int
			for _, i := range s.network.islands {
				islands = append(islands, i.ranks)
			}
			assert.Equal(t, test.islands, islands)
			assert.Equal(t, test.used, s.results.Transport.Name)
			assert.Equal(t, Unfinished, s.results.cell(pair{0, 1}).Status)
			for _, p := range []pair{{0, 2}, {2, 0}} {
				c := s.results.cell(p)
				assert.Equal(t, test.status, c.Status)
				assert.Regexp(t, test.reason, c.Reason)
				assert.Equal(t, class(s.results.Ranks[p.from], s.results.Ranks[p.to]), c.Class)
			}
		})
	}
}
