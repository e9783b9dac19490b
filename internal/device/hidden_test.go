package device_test

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/device/gpu"
	"github.com/weft-gpu/weft/internal/testutil/fakecuda"
)

func TestNVMLTellsOfTheLinkToAHiddenGPU(t *testing.T) {
	if !fakecuda.Active() {
		for _, status := range []string{"0", "9"} {
			fakecuda.Rerun(t, "^"+t.Name()+"$", append(fakecuda.Environment(t), fakecuda.NVML(t), "FAKE_NVML_INIT="+status, "FAKE_CUDA_PCIE=0x20")...)
		}
		return
	}
	d, err := gpu.Open("0", gpu.Path{})
	require.NoError(t, err)
	defer func() { require.NoError(t, d.Close()) }()
	// The driver shows three GPUs, and NVML knows none whose UUID starts with b.
	for hidden, pcie := range map[string]bool{"a4": os.Getenv("FAKE_NVML_INIT") != "0", "a5": true, "b4": true} {
		own := d.Info().ID
		team := backend.Team{IDs: []string{own, strings.ReplaceAll(own, "a0", hidden)}, Hosts: []int{0, 0}}
		limits, err := d.Limits(team, backend.ViewSpec{Mode: backend.Mode{Transport: backend.Mapped}, Shift: 30})
		require.NoError(t, err)
		require.Equal(t, pcie, limits.PCIe, hidden)
	}
}
