package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/weft-gpu/weft/internal/compile/kernelcache"
	"github.com/weft-gpu/weft/internal/device/gpu"
	"github.com/weft-gpu/weft/internal/sys/cuda"
	"github.com/weft-gpu/weft/internal/sys/dl"
	"github.com/weft-gpu/weft/internal/sys/nccl"
	"github.com/weft-gpu/weft/internal/sys/nvrtc"
)

const (
	oldestNVRTC = 13

	fixDriver = "Install NVIDIA's driver, 580 or later, until nvidia-smi works. A container needs the NVIDIA Container Toolkit."
	fixNVRTC  = "Install NVRTC 13 (the CUDA toolkit, or conda-forge's cuda-nvrtc) or name its libnvrtc.so with WEFT_NVRTC_LIB. " +
		"A bundle from `weft precompile`, named with WEFT_KERNEL_BUNDLE, stands in for it."
	fixNCCL = "Install NCCL 2.27 or later (conda-forge's nccl), or name its libnccl.so.2 with WEFT_NCCL_LIB."
)

type driverFacts struct {
	CUDA   string // the newest version that it supports, or empty if it did not start
	Module string // the kernel module's description of itself
	GPUs   []gpuFacts
	Absent string // why there is no GPU
	// These name a call that the driver lacks, if it does.
	NoEndpointCalls, NoMulticastCalls string
}

type compilerFacts struct {
	Known         bool
	Version, Path string
	Major         int    // 0 for a bundle
	Problem       string // why there is neither NVRTC nor a bundle
	NoFabric      string // why fabric kernels can be neither built nor found
	Cache         string
	CacheProblem  string
}

type ncclFacts struct {
	Version, Path, Problem string
	Absent                 bool
}

func (e *exam) software(ctx context.Context) {
	e.checkDriver(ctx)
	e.checkCompiler(ctx)
	a := e.ask(ctx, &e.libraries, request{Probe: probeNCCL})
	if a.NCCL.Version != "" {
		e.report.Versions["nccl"] = a.NCCL.Version
	}
	e.add(judgeNCCL(a))
}

func (e *exam) checkDriver(ctx context.Context) {
	a := e.ask(ctx, &e.cuda, request{Probe: probeDriver})
	facts := a.Driver
	if facts.Module != "" {
		e.report.Versions["driver"] = escape(facts.Module)
	}
	if facts.CUDA != "" {
		e.report.Versions["cuda"] = facts.CUDA
	}
	c := Check{Name: "driver", Status: Pass, Summary: "supports CUDA " + facts.CUDA}
	switch {
	case !a.ended():
		c, e.blocker = a.incompleteCheck(c.Name, fixDriver), "the driver did not start"
		if a.crash != "" {
			c.Fix = "See whether nvidia-smi answers, and look for Xid lines in dmesg. A wedged driver needs a restart of the host."
		}
	case len(facts.GPUs) == 0:
		c.Status, c.Summary, c.Fix = Warn, facts.Absent, fixDriver
		if _, set := e.report.Environment["CUDA_VISIBLE_DEVICES"]; set {
			c.Fix = "Check CUDA_VISIBLE_DEVICES. " + c.Fix
		}
	}
	if a.ended() {
		e.driver, e.report.GPUs = &facts, facts.GPUs
	}
	if facts.Module != "" {
		c.Details = []string{facts.Module}
	}
	e.add(c)
}

func (e *exam) checkCompiler(ctx context.Context) {
	a := e.ask(ctx, &e.libraries, request{Probe: probeCompiler, Archs: archsOf(e.report.GPUs)})
	if !a.ended() {
		e.add(a.incompleteCheck("NVRTC", fixNVRTC))
		return
	}
	facts, needed := a.Compiler, len(e.report.GPUs) > 0
	e.nvrtc = facts
	if facts.Version != "" {
		e.report.Versions["nvrtc"] = escape(facts.Version)
	}
	c := Check{Name: "NVRTC", Status: Pass, Summary: facts.Version + ", from " + facts.Path}
	var driverMajor int
	_, _ = fmt.Sscanf(e.report.Versions["cuda"], "%d", &driverMajor) // It stays 0 without a driver.
	switch {
	case facts.Problem != "" && needed:
		c = Check{Name: c.Name, Status: Fail, Summary: "kernels cannot be built", Details: []string{facts.Problem}, Fix: fixNVRTC}
		e.blocker = cmp.Or(e.blocker, "there is no compiler")
	case facts.Problem != "":
		c = Check{Name: c.Name, Status: Warn, Summary: "not usable, and a GPU will need it", Details: []string{facts.Problem}, Fix: fixNVRTC}
	case facts.Major == 0:
	case facts.Major < oldestNVRTC:
		c.Status, c.Summary, c.Fix = Warn, fmt.Sprintf("%s, is older than %d.0, the oldest that Weft is tested with", c.Summary, oldestNVRTC), fixNVRTC
	case driverMajor > 0 && facts.Major > driverMajor:
		c.Status, c.Summary = Warn, c.Summary+", is of a later major version than the driver, which may refuse its kernels"
		c.Fix = fmt.Sprintf("Upgrade the driver to one for CUDA %d.", facts.Major)
	}
	e.add(c)

	switch {
	case !needed || facts.Major == 0:
	case facts.CacheProblem != "":
		e.add(Check{
			Name: "kernel cache", Status: Warn, Summary: "every process compiles the kernels again: " + facts.CacheProblem,
			Fix: "Name a writable folder with WEFT_CACHE_DIR.",
		})
	default:
		e.add(Check{Name: "kernel cache", Status: Pass, Summary: facts.Cache + " is writable"})
	}
}

// judgeNCCL at most warns, since only jobs of several domains and comparisons need NCCL.
func judgeNCCL(a answer) Check {
	const name, uses = "NCCL", "only jobs of several NVLink domains and `weft bench --vs nccl` need it"
	switch facts := a.NCCL; {
	case !a.ended():
		c := a.incompleteCheck(name, fixNCCL)
		if c.Status == Fail {
			c.Status, c.Fix = Warn, fixNCCL
		}
		return c
	case facts.Absent:
		return Check{Name: name, Status: Pass, Summary: "not installed; " + uses}
	case facts.Problem != "":
		return Check{Name: name, Status: Warn, Summary: "not usable; " + uses, Details: []string{facts.Problem}, Fix: fixNCCL}
	default:
		return Check{Name: name, Status: Pass, Summary: facts.Version + ", from " + facts.Path}
	}
}

func archsOf(gpus []gpuFacts) (archs []int) {
	for _, g := range gpus {
		archs = append(archs, g.Arch)
	}
	slices.Sort(archs)
	return slices.Compact(archs)
}

func (w *worker) readDriver(_ context.Context, _ request, o *outcome) (err error) {
	w.begin(slow, "the start of the driver")
	facts := &o.Driver
	module, _ := os.ReadFile("/proc/driver/nvidia/version") // A sandbox may hide it.
	line, _, _ := strings.Cut(string(module), "\n")
	facts.Module = strings.Join(strings.Fields(line), " ")
	if _, facts.Absent, err = gpu.List(); err != nil || facts.Absent != "" {
		return err
	}
	driver, err := cuda.Load()
	if err != nil {
		return err
	}
	if facts.CUDA, err = driver.Version(); err != nil {
		return err
	}
	facts.NoEndpointCalls = errorText(driver.Require(cuda.EndpointCalls))
	facts.NoMulticastCalls = errorText(driver.Require(cuda.MulticastCalls))
	facts.GPUs, err = w.readGPUs(driver)
	return err
}

func (w *worker) readCompiler(_ context.Context, r request, o *outcome) error {
	w.begin(slow, "the loading of NVRTC")
	facts := &o.Compiler
	version, err := kernelcache.CompilerVersion()
	facts.Known, facts.Version, facts.Problem = true, version, errorText(err)
	if library, err := nvrtc.Load(); err == nil {
		facts.Path, facts.Major = library.Path(), library.Version().Major
	} else {
		facts.Path = os.Getenv(kernelcache.BundleVariable)
	}
	unbundled := func(arch int) bool { return !kernelcache.HasBundled(kernelcache.FabricTarget(arch)) }
	if len(r.Archs) == 0 || slices.ContainsFunc(r.Archs, unbundled) {
		if facts.NoFabric = errorText(gpu.CheckFabricCompiler()); facts.Major == 0 {
			facts.NoFabric = "there is no NVRTC, and no bundle with fabric kernels for the GPUs"
		}
	}
	if facts.Major > 0 && len(r.Archs) > 0 {
		facts.Cache, err = kernelcache.CheckFolder()
		facts.CacheProblem = errorText(err)
	}
	return nil
}

func (w *worker) readNCCL(_ context.Context, _ request, o *outcome) error {
	w.begin(slow, "the loading of NCCL")
	library, err := nccl.Load("")
	o.NCCL = ncclFacts{Problem: errorText(err), Absent: errors.Is(err, dl.ErrNotFound) && os.Getenv("WEFT_NCCL_LIB") == ""}
	if library != nil {
		o.NCCL.Version, o.NCCL.Path = library.Version().String(), library.Path()
	}
	return nil
}
