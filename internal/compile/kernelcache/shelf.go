package kernelcache

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
)

// BundleVariable names a bundle's file.
const BundleVariable = "WEFT_KERNEL_BUNDLE"

// shelf is the entries of all the bundles in use.
type shelf []bundled

var (
	usedMu sync.Mutex
	used   shelf

	fromEnvironment = sync.OnceValues(func() ([]bundled, error) {
		path := os.Getenv(BundleVariable)
		if path == "" {
			return nil, nil
		}
		entries, err := readBundle(path)
		if err != nil {
			return nil, fmt.Errorf("%s names %.300q: %w", BundleVariable, path, err)
		}
		return entries, nil
	})
)

func readBundle(path string) ([]bundled, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	if !info.Mode().IsRegular() {
		return nil, errors.New("it is not a regular file")
	}
	if err := checkBundleSize(info.Size()); err != nil {
		return nil, err
	}
	file, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return decodeBundle(file)
}

// UseBundle makes [Build] look in a bundle from now on, besides those given before.
func UseBundle(file []byte) error {
	entries, err := decodeBundle(file)
	if err != nil {
		return fmt.Errorf("the kernel bundle is refused: %w", err)
	}
	usedMu.Lock()
	defer usedMu.Unlock()
	for _, entry := range entries {
		if used.find(entry.Key) == nil {
			used = append(used, entry)
		}
	}
	return nil
}

func currentShelf() (shelf, error) {
	entries, err := fromEnvironment()
	usedMu.Lock()
	defer usedMu.Unlock()
	return slices.Concat(used, entries), err
}

// HasBundled reports whether a bundle in use has kernels for a target.
func HasBundled(target string) bool {
	s, _ := currentShelf() // A device does not open if that fails.
	return slices.Contains(s.targets(), target)
}

// Excerpt returns the file of a bundle that holds every build of one kernel in the bundles in use, or nil if there is none.
func Excerpt(name string) ([]byte, error) {
	s, err := currentShelf()
	if s = slices.DeleteFunc(s, func(e bundled) bool { return e.Name != name }); err != nil || len(s) == 0 {
		return nil, err
	}
	return (&Bundle{s}).Encode()
}

func (s shelf) find(k key) []byte {
	if i := slices.IndexFunc(s, func(e bundled) bool { return e.Key == k }); i >= 0 {
		return s[i].Cubin
	}
	return nil
}

func (s shelf) targets() (targets []string) {
	for _, entry := range s {
		targets = append(targets, entry.Target)
	}
	slices.Sort(targets)
	return slices.Compact(targets)
}

// whyNot says why no bundle in use has a kernel.
func (s shelf) whyNot(name, target string) string {
	switch {
	case len(s) == 0:
		return "no kernel bundle is in use"
	case !slices.Contains(s.targets(), target):
		return fmt.Sprintf("the kernel bundle is for %v, not %s (rebuild it with weft precompile --arch)", s.targets(), target)
	case slices.ContainsFunc(s, func(e bundled) bool { return e.Name == name && e.Target == target }):
		return fmt.Sprintf("the kernel bundle's %s was built from other source, headers or defines, or by another version of Weft "+
			"(rebuild it with weft precompile)", name)
	default:
		return fmt.Sprintf("the kernel bundle lacks %s for %s (add it with weft precompile)", name, target)
	}
}
