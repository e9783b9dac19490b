// Package kernelcache compiles CUDA C++, with NVRTC or for the host, and keeps the results on disk. It also
// writes and reads bundles of cubins, which stand in for NVRTC.
//
// The cache is the folder that WEFT_CACHE_DIR names, or else "weft" in the
// user's cache folder. It only saves time: a damaged entry is rebuilt, and a
// folder that cannot be written is ignored.
package kernelcache

import (
	"context"
	"fmt"
	"io/fs"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weft-gpu/weft/internal/sys/nvrtc"
)

// Source is one translation unit.
type Source struct {
	Name, Text string
	Headers    []fs.FS      // every file is a header, included by its path in its FS
	Files      []nvrtc.File // more headers
	Defines    []string     // each "NAME" or "NAME=VALUE"
}

// compiler is the part of [nvrtc.Library] that the cache uses.
type compiler interface {
	Identity() string
	Compile(nvrtc.Program) (nvrtc.Output, error)
}

// CompilerVersion returns the version of the default NVRTC, such as "13.0". Without one it returns that of
// a bundle's, such as "13.0 (bundle)".
func CompilerVersion() (string, error) {
	bundles, err := currentShelf()
	if err != nil {
		return "", err
	}
	switch library, err := nvrtc.Load(); {
	case err == nil:
		return library.Version().String(), nil
	case len(bundles) > 0:
		return bundles[0].Compiler + " (bundle)", nil
	default:
		return "", fmt.Errorf("%w, or %s to a bundle from weft precompile", err, BundleVariable)
	}
}

// FabricTarget returns the target of the fabric transport's kernels on an architecture such as 103.
// It is a family target, since some reductions exist only there. One build serves sm_100 and sm_103.
func FabricTarget(arch int) string {
	if arch == 103 {
		arch = 100
	}
	return fmt.Sprintf("sm_%df", arch)
}

// Build returns a cubin for each source, for a target such as "sm_90". It
// compiles the ones that are neither bundled nor cached in parallel.
//
// Build returns as soon as ctx ends. Compilations under way then finish in the
// background, and no more are started.
func Build(ctx context.Context, target string, sources []Source) ([][]byte, error) {
	bundles, err := currentShelf()
	if err != nil {
		return nil, err
	}
	return bundles.build(ctx, func() (compiler, error) { return nvrtc.Load() }, target, sources)
}

func (s shelf) build(ctx context.Context, load func() (compiler, error), target string, sources []Source) ([][]byte, error) {
	cubins := make([][]byte, len(sources))
	var missing []Source
	for i, source := range sources {
		if len(s) > 0 {
			program, err := source.program(target)
			if err != nil {
				return nil, err
			}
			cubins[i] = s.find(bundleKey(program))
		}
		if cubins[i] == nil {
			missing = append(missing, source)
		}
	}
	if len(missing) == 0 {
		return cubins, nil
	}
	c, err := load()
	if err != nil {
		why := s.whyNot(missing[0].Name, target)
		if slices.Contains(missing[0].Defines, SplitPackets) {
			why += " (over PCIe a bundle needs weft precompile --pcie)"
		}
		return nil, fmt.Errorf("%s, and there is %w: %w", why, ErrNoCompiler, err)
	}
	compiled, err := build(ctx, c, defaultStore(), target, missing)
	if err != nil {
		return nil, err
	}
	for i := range cubins {
		if cubins[i] == nil {
			cubins[i], compiled = compiled[0], compiled[1:]
		}
	}
	return cubins, nil
}

// Inspect compiles source as [Build] does, but with the given library, for a
// target such as "sm_100f", and past the cache. The log reports each kernel's
// registers, stack and spills.
func Inspect(library *nvrtc.Library, target string, source Source) (nvrtc.Output, error) {
	program, err := source.program(target)
	if err != nil {
		return nvrtc.Output{}, err
	}
	program.Options = append(program.Options, "--ptxas-options=-v")
	// A hit in the driver's own cache would skip ptxas, and its report with it.
	if version := library.Version(); version.Major > 12 || version.Minor >= 9 {
		program.Options = append(program.Options, "--no-cache")
	}
	return library.Compile(program)
}

func build(ctx context.Context, c compiler, cache store, target string, sources []Source) ([][]byte, error) {
	cubins := make([][]byte, len(sources))
	done := make(chan error, 1)
	pass := func(patience time.Duration) error {
		group, groupCtx := errgroup.WithContext(ctx)
		group.SetLimit(runtime.GOMAXPROCS(0))
		waitCtx, cancel := context.WithTimeout(groupCtx, patience)
		defer cancel()
		for i, source := range sources {
			if cubins[i] != nil {
				continue
			}
			group.Go(func() error {
				program, err := source.program(target)
				if err != nil {
					return err
				}
				k := keyOf(c.Identity(), program)
				if cubins[i] = cache.find(k); cubins[i] != nil {
					return nil
				}
				release, claimed := cache.claim(waitCtx, k)
				defer release()
				if err = context.Cause(groupCtx); err == nil && (claimed || patience > 0) {
					cubins[i], err = compile(c, cache, k, program)
				}
				return err
			})
		}
		return group.Wait()
	}
	go func() {
		// The first pass leaves what other builds have begun, and the second waits for it.
		err := pass(0)
		if err == nil {
			err = pass(claimPatience)
		}
		done <- err
	}()
	select {
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	case err := <-done:
		if err != nil {
			return nil, err
		}
		return cubins, nil
	}
}

// find returns an entry from the folder or from memory, or nil.
func (s store) find(k key) []byte {
	if cubin, ok := s.get(k); ok {
		return cubin
	}
	cubin, _ := unstored.get(s.path(k))
	return cubin
}

func compile(c compiler, cache store, k key, program nvrtc.Program) ([]byte, error) {
	if cubin := cache.find(k); cubin != nil { // The build that had the claim may have made it.
		return cubin, nil
	}
	output, err := c.Compile(program)
	if err != nil {
		return nil, err
	}
	if cache.dir == "" || cache.put(k, output.Cubin) != nil {
		unstored.put(cache.path(k), output.Cubin)
	}
	return output.Cubin, nil
}

func (s Source) program(target string) (nvrtc.Program, error) {
	program := nvrtc.Program{
		Source: nvrtc.File{Name: s.Name, Text: s.Text},
		Options: []string{
			"--gpu-architecture=" + target, "--std=c++17",
			"--fmad=false",                        // Fused multiply-adds would round differently from the cpu transport.
			"--device-as-default-execution-space", // Generic lambdas need it.
			"--no-source-include",                 // The working directory must not supply a header that the cache key misses.
		},
	}
	for _, define := range s.Defines {
		program.Options = append(program.Options, "--define-macro="+define)
	}
	var err error
	program.Headers, err = s.headers()
	return program, err
}

func (s Source) headers() ([]nvrtc.File, error) {
	files := slices.Clone(s.Files)
	for _, headers := range s.Headers {
		err := fs.WalkDir(headers, ".", func(path string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() {
				return err
			}
			if slices.ContainsFunc(files, func(f nvrtc.File) bool { return f.Name == path }) {
				return fmt.Errorf("%s is given twice", path)
			}
			text, err := fs.ReadFile(headers, path)
			files = append(files, nvrtc.File{Name: path, Text: string(text)})
			return err
		})
		if err != nil {
			return nil, fmt.Errorf("reading the headers of %s: %w", s.Name, err)
		}
	}
	return files, nil
}

// SplitPackets is the macro that kernels are built with where the links are PCIe.
const SplitPackets = "WEFT_SPLIT_PACKETS=1"
