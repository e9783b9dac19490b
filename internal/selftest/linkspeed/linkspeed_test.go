package linkspeed

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/weft-gpu/weft/internal/testutil/buildtest"
)

func TestArgsHaveTheKernelsSize(t *testing.T) {
	assert.Len(t, new(Args).Bytes(), kernelArgsBytes())
}

func TestMappedBuilds(t *testing.T) {
	for _, library := range buildtest.Compilers(t) {
		for _, b := range []buildtest.Build{
			buildtest.Mapped("sm_80"), buildtest.Mapped("sm_90"), buildtest.Mapped("sm_90", "WEFT_STAGED=1"), buildtest.Mapped("sm_100"),
		} {
			buildtest.Each(t, library, b, Sources(), func(t *testing.T, built buildtest.Output) {
				buildtest.RequireSystemScope(t, built)
				assert.Contains(t, built.Log, " 0 bytes stack frame, 0 bytes spill stores")
			})
		}
	}
}

func TestFabricBuilds(t *testing.T) {
	for _, target := range buildtest.FabricTargets {
		buildtest.Each(t, buildtest.FabricCompiler(t), buildtest.Fabric(target), Sources(), func(t *testing.T, built buildtest.Output) {
			buildtest.RequireSystemScope(t, built)
			buildtest.RequireFabricLifeCycle(t, built)
			built.Require(t, "fabric.try_put")
			if built.Name == "weft_p2p_payloads" {
				built.Require(t, "fabric.try_get")
			}
		})
	}
}
