package nvrtc

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/weft-gpu/weft/internal/sys/dl"
)

const howToInstall = "NVRTC 13 compiles Weft's GPU kernels: install the CUDA toolkit or conda-forge's " +
	"cuda-nvrtc package, or set WEFT_NVRTC_LIB to the path of libnvrtc.so"

var defaultLibrary = sync.OnceValues(func() (*Library, error) { return open(candidates(os.Getenv)) })

// Load returns the default library: the file that WEFT_NVRTC_LIB names, or else
// the first found on the loader's path or under CUDA_HOME, CUDA_PATH,
// CONDA_PREFIX or /usr/local/cuda. It searches once per process.
func Load() (*Library, error) { return defaultLibrary() }

// Open loads the library at path.
func Open(path string) (*Library, error) { return open([]string{path}) }

func candidates(getenv func(string) string) []string {
	if path := getenv("WEFT_NVRTC_LIB"); path != "" {
		return []string{path}
	}
	files := []string{"libnvrtc.so.13", "libnvrtc.so.12"}
	names := append([]string(nil), files...)
	for _, root := range []string{getenv("CUDA_HOME"), getenv("CUDA_PATH"), getenv("CONDA_PREFIX"), "/usr/local/cuda"} {
		if root == "" {
			continue
		}
		for _, file := range files {
			names = append(names, filepath.Join(root, "lib64", file), filepath.Join(root, "lib", file))
		}
	}
	return names
}

func open(names []string) (*Library, error) {
	shared, err := dl.Open(names...)
	if err != nil {
		return nil, fmt.Errorf("loading NVRTC: %w; %s", err, howToInstall)
	}
	library, err := bind(shared)
	if err != nil {
		return nil, fmt.Errorf("loading NVRTC: %w; %s", err, howToInstall)
	}
	file, err := filepath.EvalSymlinks(shared.Path())
	if err != nil {
		return nil, fmt.Errorf("loading NVRTC: %w", err)
	}
	info, err := os.Stat(file)
	if err != nil {
		return nil, fmt.Errorf("loading NVRTC: %w", err)
	}
	library.identity = fmt.Sprintf("%s %d", library.version, info.Size())

	// NVRTC opens its builtins by bare name, which finds a copy that is already
	// loaded even when its folder is not on the loader's path.
	builtins := "libnvrtc-builtins.so." + library.version.String()
	_, err = dl.Open(filepath.Join(filepath.Dir(file), builtins), filepath.Join(filepath.Dir(shared.Path()), builtins), builtins)
	if err != nil {
		return nil, fmt.Errorf("loading the builtins of %s: %w; %s", shared.Path(), err, howToInstall)
	}
	return library, nil
}
