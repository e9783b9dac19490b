package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/kernelcache"
	"github.com/weft-gpu/weft/internal/nccl"
	"github.com/weft-gpu/weft/internal/nvrtc"
	"github.com/weft-gpu/weft/internal/testdev"
)

func compilers(t *testing.T) []*nvrtc.Library {
	t.Helper()
	var libraries []*nvrtc.Library
	for _, path := range filepath.SplitList(os.Getenv("WEFT_TEST_NVRTC_LIBS")) {
		library, err := nvrtc.Open(path)
		require.NoError(t, err)
		libraries = append(libraries, library)
	}
	if len(libraries) > 0 {
		return libraries
	}
	testdev.RequireNVRTC(t)
	library, err := nvrtc.Load()
	require.NoError(t, err)
	return []*nvrtc.Library{library}
}

func TestFloorKernelCompiles(t *testing.T) {
	for _, library := range compilers(t) {
		for _, target := range []string{"sm_80", "sm_90", "sm_100"} {
			for _, shape := range []struct {
				collective collective
				ranks      int
			}{{allReduce, 2}, {allReduce, 8}, {allReduce, maxRanks}, {allGather, 8}, {reduceScatter, 3}, {allToAll, 3}, {allToAll, maxRanks}} {
				t.Run(fmt.Sprint(library.Version(), " ", target, " ", shape), func(t *testing.T) {
					source := floorSource(shape.collective, shape.ranks)
					output, err := kernelcache.Inspect(library, target, kernelcache.Source{Name: "floor.cu", Text: source.Text})
					require.NoError(t, err)
					assert.Contains(t, output.PTX, ".entry "+source.Name+"(")
					assert.Regexp(t, `ld\.global\.(v4\..32|v2\..64)`, output.PTX)
					assert.Contains(t, output.Log, " 0 bytes spill stores")
				})
			}
		}
	}
}

func TestFloorShares(t *testing.T) {
	rankZero := floorArguments{Source: 1000, Destination: 2000, RankStride: 10000}
	shares := func(c collective, count int) (all []floorArguments) {
		for rank := range 2 {
			w := testWorkload(t, c, "float", "sum", 2, count)
			w.Root = 1
			all = append(all, floorShare(w, rank, rankZero))
		}
		return all
	}
	assert.Equal(t, []floorArguments{{1000, 2000, 10000, 1}, {1016, 2016, 10000, 2}}, shares(allReduce, 9))
	assert.Equal(t, []floorArguments{{1000, 2000, 10000, 2}, {11000, 2032, 10000, 2}}, shares(allGather, 8))
	assert.Equal(t, []floorArguments{{1000, 2000, 10000, 2}, {1032, 12000, 10000, 2}}, shares(reduceScatter, 8))
	assert.Equal(t, []floorArguments{{1000, 2000, 10000, 2}, {1032, 12000, 10000, 2}}, shares(allToAll, 8))
	assert.Equal(t, []floorArguments{{11000, 2000, 10000, 1}, {11016, 2016, 10000, 2}}, shares(broadcast, 9))
	assert.Equal(t, []floorArguments{{1000, 12000, 10000, 1}, {1016, 12016, 10000, 2}}, shares(reduce, 9))
}

// The host orders the ranks during a check, and then the floor is a correct int32 sum.
func TestFloorMovesEveryByte(t *testing.T) {
	testdev.RequireGPU(t)
	for _, c := range allCollectives {
		config := Config{
			Collective: string(c), Ranks: 3, Root: 1, DTypes: []string{"int32"}, Sizes: []int{1000, largeBytes + 1000}, Checks: 1, Replays: 1,
		}
		settings, err := config.resolve()
		require.NoError(t, err)
		s := &sweep{settings: settings}
		require.NoError(t, s.open(t.Context()))
		require.NoError(t, s.openFloor(t.Context(), s.rows[1].arenaBytes()))
		for _, w := range s.rows {
			w.Modes = []mode{outOfPlace}
			for _, floor := range s.contenders[1:3] {
				wrong, err := floor.prepare(t.Context(), w)
				require.NoError(t, err)
				assert.Equal(t, map[mode]int{outOfPlace: 0}, wrong, "%s of %s, %d bytes", floor.name, c, w.bytes())
			}
		}
		require.NoError(t, s.close())
	}
}

func TestComparisonWithRealNCCL(t *testing.T) {
	testdev.RequireGPU(t)
	library, err := nccl.Load("")
	if err == nil {
		err = library.CheckSharedGPU()
	}
	if err != nil {
		testdev.Skip(t, testdev.NCCL, err.Error())
	}
	results, output, err := runSweep(t, Config{
		Collective: string(allReduce), Ranks: 2, Sizes: []int{4096}, DTypes: []string{"all"}, Ops: []string{"all"},
		Calls: 2, Checks: 1, Replays: 1, NCCL: &NCCLConfig{Worker: standIn("nccl")},
	})
	require.NoError(t, err, output)
	for _, row := range results.Rows {
		if row.NCCLLacks == "" {
			assert.Equal(t, new(0), row.best(subjectNCCL, outOfPlace).Wrong)
		}
		assert.Positive(t, row.best(subjectFloor, outOfPlace).Median)
	}
}
