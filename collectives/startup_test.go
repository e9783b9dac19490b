package collectives_test

import (
	"debug/buildinfo"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/testutil/fakecuda"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// buildUser builds a program that imports only collectives and cftdev.
func buildUser(t *testing.T) string {
	t.Helper()
	testdev.RequireNative(t)
	const source = "../examples/allreduce"
	if _, err := exec.LookPath("go"); err != nil {
		t.Skip("needs the go command")
	}
	if _, err := os.Stat(source); err != nil {
		t.Skip("needs the source tree")
	}
	program := filepath.Join(t.TempDir(), "allreduce")
	output, err := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-o", program, source).CombinedOutput()
	require.NoError(t, err, "%s", output)
	return program
}

func TestAProgramStartsWithoutAUsableDriver(t *testing.T) {
	program := buildUser(t)
	for _, module := range made(buildinfo.ReadFile(program))(t).Deps {
		require.Regexp(t, `^golang\.org/x/|/renameio/`, module.Path, "the library's users should not have to link this")
	}
	for name, c := range map[string]struct {
		variable, want string
		status         int
	}{
		"no GPU":         {"CUDA_VISIBLE_DEVICES=", "on cpu.*(no NVIDIA driver library|reports no GPU)", 0},
		"missing driver": {"WEFT_CUDA_LIB=" + filepath.Join(t.TempDir(), "missing.so"), `missing\.so.*install or repair.*"cpu"`, 1},
		"old driver":     {"WEFT_CUDA_LIB=" + fakecuda.OldLibrary(t), `lacks cu.*install or repair.*"cpu"`, 1},
	} {
		t.Run(name, func(t *testing.T) {
			child := exec.CommandContext(t.Context(), program)
			// This makes the dynamic linker refuse a program with any symbol that it cannot resolve.
			child.Env = append(os.Environ(), "LD_BIND_NOW=1", c.variable)
			output, err := child.CombinedOutput()
			require.Equal(t, c.status, child.ProcessState.ExitCode(), "%v: %s", err, output)
			require.Regexp(t, c.want, string(output))
		})
	}
}
