package gpu

import (
	"slices"
	"strings"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/sys/cuda"
	"github.com/weft-gpu/weft/internal/sys/nvml"
)

// overPCIe reports whether the GPUs with these IDs must do without atomics in a mode, and count on only 8 bytes
// arriving whole. Native atomics are the driver's one sign of a link that does better, such as NVLink.
func (g group) overPCIe(mode backend.Mode, ids []string) (bool, error) {
	switch {
	case mode.Transport != backend.Mapped || mode.Multicast:
		return false, nil
	case mode.PCIe || slices.ContainsFunc(g.gpus, func(d *device) bool { return d.path.PCIe }):
		return true, nil
	case mode.Host:
		gpu, err := g.lacking(cuda.HostAtomics)
		return gpu != nil, err
	}
	found, err := discover()
	if err != nil {
		return false, err
	}
	for _, id := range ids {
		peer := slices.IndexFunc(found.gpus, func(h *hardware) bool { return h.id() == id })
		for _, d := range g.gpus {
			has := true
			if peer < 0 { // The driver cannot be asked about a GPU that this process does not see.
				has = nvml.HasAtomics(d.hardware.UUID, strings.TrimPrefix(id, "cuda:"))
			} else if d.hardware != found.gpus[peer] {
				has, err = d.hardware.HasAtomicsOn(found.gpus[peer].Device)
			}
			if !has {
				return true, err
			}
		}
	}
	return false, nil
}
