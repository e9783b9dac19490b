package gpu

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/weft-gpu/weft/internal/compile/kernelcache"
	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/sys/cuda"
	"github.com/weft-gpu/weft/internal/sys/nvrtc"
)

const firstFabricArch = 100

func (d *device) CheckMode(ranks []backend.Device, mode backend.Mode) error {
	if value := os.Getenv("CUDA_LAUNCH_BLOCKING"); len(ranks) > 1 && value != "" && value != "0" {
		return fmt.Errorf("CUDA_LAUNCH_BLOCKING=%s makes each launch wait for its kernel, "+
			"which waits for ranks that are not launched yet; unset it", value)
	}
	return groupOf(ranks).checkMode(mode)
}

func (g group) checkMode(mode backend.Mode) error {
	check := g.checkMapped
	switch {
	case mode.Host:
		check = g.checkHost
	case slices.ContainsFunc(g.gpus, func(d *device) bool { return d.path.Host }):
		return fmt.Errorf("%w: WEFT_MAPPED_PATH allows only host memory", backend.ErrUnavailable)
	case (mode.Transport == backend.Fabric || mode.Multicast) && slices.ContainsFunc(g.gpus, func(d *device) bool { return d.path.PCIe }):
		return fmt.Errorf("%w: WEFT_MAPPED_PATH allows only what PCIe has", backend.ErrUnavailable)
	case mode.Transport == backend.Fabric:
		check = g.checkFabric
	}
	if err := check(mode); err != nil {
		return fmt.Errorf("%w: %w", backend.ErrUnavailable, err)
	}
	return nil
}

func (g group) checkMapped(mode backend.Mode) error {
	if mode.Counted {
		return errors.New("only the fabric transport has counted writes in hardware")
	}
	if err := g.checkPeerAccess(); err != nil || !mode.Multicast {
		return err
	}
	if err := g.checkOneRankPerGPU(); err != nil {
		return err
	}
	for _, d := range g.gpus {
		if d.path.SM80 {
			return errors.New("WEFT_MAPPED_PATH allows only sm_80's instructions, which have no multicast")
		}
	}
	if err := g.gpus[0].driver.Require(cuda.MulticastCalls); err != nil {
		return err
	}
	if err := g.require(cuda.MulticastObjects, "multicast objects"); err != nil {
		return err
	}
	return g.checkClique(cuda.MulticastPointerClique, "multicast")
}

func (g group) checkFabric(mode backend.Mode) error {
	for _, d := range g.gpus {
		if err := d.checkFabricCode(); err != nil {
			return err
		}
	}
	if err := g.gpus[0].driver.Require(cuda.EndpointCalls); err != nil {
		return err
	}
	if err := g.require(cuda.UnicastEndpoints, "logical endpoints"); err != nil {
		return err
	}
	if g.checkOneRankPerGPU() != nil {
		const need = "access to an endpoint from its own GPU, which a lone rank and ranks that share a GPU need"
		if err := g.require(cuda.OwnEndpointAccess, need); err != nil {
			return err
		}
	}
	if mode.Counted {
		if err := g.require(cuda.CountedEndpoints, "counted writes"); err != nil {
			return err
		}
	}
	if err := g.checkClique(cuda.UnicastEndpointClique, "endpoint"); err != nil || !mode.Multicast {
		return err
	}
	if err := g.checkOneRankPerGPU(); err != nil {
		return err
	}
	if err := g.require(cuda.MulticastEndpoints, "multicast endpoints"); err != nil {
		return err
	}
	return g.checkClique(cuda.MulticastEndpointClique, "multicast endpoint")
}

// checkFabricCode says why fabric instructions cannot be built for the GPU, or would not work there.
func (d *device) checkFabricCode() error {
	switch arch := d.info.Arch; {
	case arch < firstFabricArch:
		return fmt.Errorf("%v is sm_%d, and fabric instructions need sm_%d or later", d.hardware, arch, firstFabricArch)
	case !HasFabric(arch):
		return fmt.Errorf("%v is sm_%d, and the sm_12x family has no fabric instructions", d.hardware, arch)
	case kernelcache.HasBundled(kernelcache.FabricTarget(arch)):
		return nil
	}
	return CheckFabricCompiler()
}

// HasFabric reports whether an architecture has fabric instructions. On sm_12x they assemble, but to a trap.
func HasFabric(arch int) bool { return arch >= firstFabricArch && arch/10 != 12 }

// CheckFabricCompiler says why NVRTC cannot build fabric instructions.
func CheckFabricCompiler() error {
	library, err := nvrtc.Load()
	if err != nil {
		return err
	}
	if v := library.Version(); v.Major < 13 || v.Major == 13 && v.Minor < 3 {
		return fmt.Errorf("NVRTC is version %v, and fabric instructions need 13.3 or later; WEFT_NVRTC_LIB can name another", v)
	}
	return nil
}

func (g group) checkOneRankPerGPU() error {
	if len(g.ranks) < 2 {
		return errors.New("multicast needs at least 2 ranks")
	}
	for rank, name := range g.names {
		if first := slices.Index(g.names, name); first != rank {
			return fmt.Errorf("multicast needs a GPU per rank, and ranks %d and %d share %s", first, rank, name)
		}
	}
	return nil
}

// lacking returns the first GPU without an attribute, or nil.
func (g group) lacking(attribute cuda.Attribute) (*hardware, error) {
	for _, d := range g.gpus {
		if has, err := d.hardware.Has(attribute); !has {
			return d.hardware, err
		}
	}
	return nil, nil
}

func (g group) require(attribute cuda.Attribute, what string) error {
	gpu, err := g.lacking(attribute)
	if err == nil && gpu != nil {
		err = fmt.Errorf("%v does not support %s (device attribute %d)", gpu, what, attribute)
	}
	return err
}

// checkClique refuses only GPUs that are known to be in different cliques.
func (g group) checkClique(kind cuda.CliqueType, what string) error {
	var first *hardware
	var firstID uint32
	for _, d := range g.gpus {
		switch id, known, err := d.hardware.Clique(kind); {
		case err != nil:
			return err
		case !known:
		case first == nil:
			if first, firstID = d.hardware, id; g.cliques != nil {
				g.cliques[what] = id
			}
		case id != firstID:
			return fmt.Errorf("%v is in %s clique %d and %v in clique %d", first, what, firstID, d.hardware, id)
		}
	}
	return nil
}

func (g group) checkPeerAccess() error {
	for _, from := range g.gpus {
		for _, to := range g.gpus {
			if err := from.hardware.checkAccess(to.hardware); err != nil {
				return err
			}
		}
	}
	return nil
}

func (h *hardware) checkAccess(to *hardware) error {
	if h == to {
		return nil
	}
	ok, err := h.CanAccess(to.Device)
	if err == nil && !ok {
		err = fmt.Errorf("%v has no peer access to %v; nvidia-smi topo -p2p r shows which pairs do", h, to)
	}
	return err
}
