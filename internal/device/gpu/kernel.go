package gpu

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/weft-gpu/weft/cftdev/include"
	"github.com/weft-gpu/weft/internal/compile/kernelcache"
	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/sys/cuda"
)

// firstOverlapArch is the first architecture with programmatic dependent launch.
const firstOverlapArch = 90

type kernel struct {
	function     cuda.Function
	residentCTAs int
	canOverlap   bool
	fabric       bool
}

func (k *kernel) ResidentCTAs() int { return k.residentCTAs }

func (p Path) defines() []string {
	defines := []string{"WEFT_MAPPED=1"}
	if p.Staged {
		defines = append(defines, "WEFT_STAGED=1")
	}
	if p.SM80 {
		defines = append(defines, "WEFT_FORCE_SM80=1")
	}
	return defines
}

// Build is how kernels are compiled for one architecture and transport.
type Build struct {
	Target  string
	defines []string
}

// BuildFor returns the build for an architecture such as 90.
func BuildFor(arch int, t backend.Transport, path Path) Build {
	if t == backend.Fabric {
		return Build{kernelcache.FabricTarget(arch), []string{"WEFT_FABRIC=1"}}
	}
	return Build{fmt.Sprintf("sm_%d", arch), path.defines()}
}

// Kernels returns the translation units of Weft's own kernels.
func (b Build) Kernels(sources []backend.KernelSource) []kernelcache.Source {
	units := make([]kernelcache.Source, len(sources))
	for i, source := range sources {
		headers := append([]fs.FS{include.FS}, source.Headers...)
		units[i] = kernelcache.Source{Name: source.Name, Text: source.Text, Headers: headers, Defines: slices.Concat(b.defines, source.Defines)}
	}
	return units
}

// Program returns the translation unit of a user's program.
func (b Build) Program(unit kernelcache.Source) kernelcache.Source {
	unit.Defines = slices.Concat(b.defines, unit.Defines)
	return unit
}

func (d *device) build(t backend.Transport) (Build, error) {
	if t == backend.Fabric {
		if err := d.checkFabricCode(); err != nil {
			return Build{}, fmt.Errorf("%w: %w", backend.ErrUnavailable, err)
		}
	}
	return BuildFor(d.info.Arch, t, d.path), nil
}

func (d *device) Load(ctx context.Context, t backend.Transport, sources []backend.KernelSource) ([]backend.Kernel, error) {
	build, err := d.build(t)
	if err != nil {
		return nil, err
	}
	cubins, err := kernelcache.Build(ctx, build.Target, build.Kernels(sources))
	if err != nil {
		return nil, backend.BuildError(err)
	}
	functions := make([]cuda.Function, len(sources))
	largestShared := 0
	for i, source := range sources {
		var static int
		if functions[i], static, err = d.loadFunction(cubins[i], source.Name); err != nil {
			return nil, d.loadError(source.Name, err)
		}
		if source.SharedBytes > 0 {
			largestShared = max(largestShared, static+source.SharedBytes)
		}
	}
	kernels := make([]backend.Kernel, len(sources))
	for i, source := range sources {
		if kernels[i], err = d.prepare(functions[i], source, largestShared, t == backend.Fabric); err != nil {
			return nil, fmt.Errorf("kernel %s with %d threads and %d bytes of shared memory: %w",
				source.Name, source.Threads, source.SharedBytes, err)
		}
	}
	return kernels, nil
}

func (d *device) loadError(name string, err error) error {
	return fmt.Errorf("kernel %s (NVRTC %s, driver for CUDA %s): %w", name, d.info.Compiler, d.info.Driver, classify(err))
}

func (d *device) loadFunction(cubin []byte, name string) (function cuda.Function, staticShared int, err error) {
	module, err := d.loadModule(cubin)
	if err != nil {
		return 0, 0, err
	}
	return d.function(module, name)
}

func (d *device) loadModule(cubin []byte) (cuda.Module, error) {
	module, err := d.context.LoadModule(cubin)
	if err == nil {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.modules = append(d.modules, module)
	}
	return module, err
}

func (d *device) function(module cuda.Module, name string) (function cuda.Function, staticShared int, err error) {
	if function, err = d.context.LoadFunction(module, name); err != nil {
		return 0, 0, err
	}
	staticShared, err = d.context.FunctionAttribute(function, cuda.StaticSharedBytes)
	return function, staticShared, err
}

// prepare gives every kernel of a set the same split of shared memory and L1. A multiprocessor changes its
// split only when it is empty, so kernels that differ could not be resident together.
func (d *device) prepare(function cuda.Function, source backend.KernelSource, largestShared int, fabric bool) (*kernel, error) {
	if largestShared > 0 {
		twoCTAs := 2 * (largestShared + d.reservedShared)
		percent := min(100, (100*twoCTAs+d.sharedPerSM-1)/d.sharedPerSM)
		if err := d.context.SetFunctionAttribute(function, cuda.SharedCarveOutPercent, percent); err != nil {
			return nil, err
		}
	}
	if source.SharedBytes > 0 {
		if err := d.context.SetFunctionAttribute(function, cuda.MaxDynamicSharedBytes, source.SharedBytes); err != nil {
			return nil, err
		}
	}
	perSM, err := d.context.Occupancy(function, source.Threads, source.SharedBytes)
	if err != nil {
		return nil, err
	}
	if perSM == 0 {
		return nil, fmt.Errorf("one CTA does not fit on a multiprocessor of %s", d.info.Name)
	}
	return &kernel{
		function:     function,
		residentCTAs: perSM * d.info.Multiprocessors,
		canOverlap:   d.info.Arch >= firstOverlapArch && (fabric || !d.path.SM80),
		fabric:       fabric,
	}, nil
}

func (d *device) Unload() (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, module := range d.modules {
		err = errors.Join(err, d.context.UnloadModule(module))
	}
	d.modules = nil
	return err
}
