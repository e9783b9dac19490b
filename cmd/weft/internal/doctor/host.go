package doctor

import (
	"os"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/weft-gpu/weft/internal/sys/version"
)

// shownVariables are the variables that a report may show. A list of the secret ones could never be complete.
var shownVariables = []string{
	"WEFT_CUDA_LIB", "WEFT_NVRTC_LIB", "WEFT_NCCL_LIB", "WEFT_CACHE_DIR", "WEFT_KERNEL_BUNDLE", "WEFT_TUNING_DIR",
	"WEFT_SETUP_TIMEOUT", "WEFT_MAPPED_PATH", "WEFT_HELPER",
	"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING",
	"CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX",
	"NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES", "NVIDIA_IMEX_CHANNELS",
	"LD_LIBRARY_PATH", "LD_PRELOAD", "LD_BIND_NOW",
}

func describeHost() (name string, versions map[string]string) {
	versions = map[string]string{"weft": version.Module(), "go": runtime.Version() + " " + runtime.GOOS + "/" + runtime.GOARCH}
	var system unix.Utsname
	if unix.Uname(&system) != nil {
		return "", versions
	}
	versions["kernel"] = escape(unix.ByteSliceToString(system.Release[:]))
	return escape(unix.ByteSliceToString(system.Nodename[:])), versions
}

func relevantEnvironment() map[string]string {
	values := map[string]string{}
	for _, name := range shownVariables {
		if value, set := os.LookupEnv(name); set {
			values[name] = escape(value)
		}
	}
	return values
}

// workerEnvironment leaves out the job's token, so that a worker cannot print it into the report.
func workerEnvironment() []string {
	return slices.DeleteFunc(os.Environ(), func(variable string) bool { return strings.HasPrefix(variable, "WEFT_TOKEN") })
}
