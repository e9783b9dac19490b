package kernels_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev/include"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/kernelcache"
	"github.com/weft-gpu/weft/internal/nvrtc"
	"github.com/weft-gpu/weft/internal/testdev"
	"github.com/weft-gpu/weft/kernels"
)

type build struct {
	target  string
	defines []string
}

func compile(t *testing.T, library *nvrtc.Library, b build, kernel device.KernelSource) nvrtc.Output {
	t.Helper()
	output, err := kernelcache.Inspect(library, b.target, kernelcache.Source{
		Name:    kernel.Name,
		Text:    kernel.Text,
		Headers: append(kernel.Headers, include.FS),
		Defines: b.defines,
	})
	require.NoError(t, err)
	require.NotEmpty(t, output.Cubin)
	assert.NotContains(t, output.Log, "warning")
	if folder := os.Getenv("WEFT_TEST_KEEP_CUBINS"); folder != "" {
		name := strings.ReplaceAll(strings.TrimPrefix(t.Name(), "Test"), "/", "-") + ".cubin"
		require.NoError(t, os.WriteFile(filepath.Join(folder, name), output.Cubin, 0o600))
	}
	return output
}

var spillReport = regexp.MustCompile(`(\d+) bytes stack frame`)

func stackBytes(t *testing.T, log string) int {
	t.Helper()
	match := spillReport.FindStringSubmatch(log)
	require.NotNil(t, match, log)
	bytes, err := strconv.Atoi(match[1])
	require.NoError(t, err)
	return bytes
}

// WEFT_TEST_NVRTC_LIBS lists the compilers to build with. The builds take minutes, so they run only on request.
func TestBuilds(t *testing.T) {
	paths := filepath.SplitList(os.Getenv("WEFT_TEST_NVRTC_LIBS"))
	if len(paths) == 0 {
		testdev.Skip(t, testdev.NVRTC, "WEFT_TEST_NVRTC_LIBS names no compiler")
	}
	direct, staged := []string{"WEFT_MAPPED=1"}, []string{"WEFT_MAPPED=1", "WEFT_STAGED=1"}
	builds := map[string]build{
		"sm_80": {"sm_80", direct}, "sm_90": {"sm_90", direct}, "sm_100": {"sm_100", direct},
		"sm_80_staged": {"sm_80", staged}, "sm_90_staged": {"sm_90", staged},
	}
	for _, path := range paths {
		library, err := nvrtc.Open(path)
		require.NoError(t, err)
		for name, b := range builds {
			for _, kernel := range kernels.Sources(0) {
				t.Run(fmt.Sprintf("%s/%s/%s", library.Version(), name, kernel.Name), func(t *testing.T) {
					t.Parallel()
					output := compile(t, library, b, kernel)
					t.Logf("stack: %d bytes %s", stackBytes(t, output.Log), regexp.MustCompile(`Used \d+`).FindString(output.Log))
				})
			}
		}
	}
}
