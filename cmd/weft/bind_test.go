package main

import (
	"encoding/json"
	"errors"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/sys/cpulist"
	"github.com/weft-gpu/weft/topology"
)

// runOn runs a script as each rank on a machine, and returns the line that each printed.
func runOn(t *testing.T, discover discovery, flags, script string) (lines map[string]string, stderr string, err error) {
	t.Setenv("NCCL_IB_HCA", "")
	t.Setenv("CUDA_VISIBLE_DEVICES", "as-given")
	stdout, stderr, err := executeAlone(t, newRunCommand(discover), "", append(strings.Fields(flags+" --tag -- sh -c"), script)...)
	lines = map[string]string{}
	for line := range strings.Lines(stdout) {
		tag, text, _ := strings.Cut(strings.TrimSpace(line), " ")
		lines[tag] = text
	}
	return lines, stderr, err
}

func TestRunGivesEachRankItsGPUAndNIC(t *testing.T) {
	s := loadMachine(t, "nvlink-pairs")
	var order []string
	for _, gpu := range []int{0, 2, 3, 1, 4, 5, 6, 7} {
		order = append(order, s.GPUs[gpu].UUID)
	}
	lines, stderr, err := runOn(t, finding(s, nil), "-n 4", `echo $CUDA_VISIBLE_DEVICES $NCCL_IB_HCA $WEFT_RUN_MACHINE`)
	require.NoError(t, err)
	assert.Empty(t, stderr)
	for rank, nic := range []string{"mlx5_0", "mlx5_1", "mlx5_1", "mlx5_0"} {
		words := strings.Fields(lines["["+strconv.Itoa(rank)+"]"])
		require.Len(t, words, 3)
		assert.Equal(t, []string{strings.Join(order, ","), "=" + nic}, words[:2])
		var machine plan.Machine
		require.NoError(t, json.Unmarshal([]byte(words[2]), &machine))
		assert.Equal(t, 2, machine.GroupSize)
		assert.Equal(t, []float64{0, 12, 0.2, 0.5}, machine.Links[0])
	}

	for flags, discover := range map[string]discovery{"-n 2": finding(loadMachine(t, "nvswitch"), nil), "-n 2 --no-bind": nil} {
		lines, _, err = runOn(t, discover, flags, `echo $CUDA_VISIBLE_DEVICES`)
		require.NoError(t, err)
		assert.Equal(t, map[string]string{"[0]": "as-given", "[1]": "as-given"}, lines, flags)
	}
}

func TestRunKeepsARankToTheCPUsNearItsGPU(t *testing.T) {
	allowed, err := cpulist.Allowed()
	require.NoError(t, err)
	if allowed.Size() < 2 {
		t.Skip("binding changes nothing on one CPU")
	}
	first := strings.FieldsFunc(allowed.String(), func(r rune) bool { return r == ',' || r == '-' })[0]
	s := loadMachine(t, "nvl72-tray")
	// Ranks 2 and 3 would have to share theirs, if it were allowed at all.
	s.GPUs[0].CPUs, s.GPUs[1].CPUs, s.GPUs[2].CPUs, s.GPUs[3].CPUs = first+",8191", "", first, first
	lines, stderr, err := runOn(t, finding(s, nil), "-n 4 --show-binding", `sed -n 's/^Cpus_allowed_list:\s*//p' /proc/self/status`)
	require.NoError(t, err)
	all := allowed.String()
	assert.Equal(t, map[string]string{"[0]": first, "[1]": all, "[2]": all, "[3]": all}, lines)
	assert.Regexp(t, `(?m)^0 +GPU0 +the first +`+first+` +on the GPU's NUMA node`, stderr)
	assert.Regexp(t, `(?m)^3 .* any +too few`, stderr)
}

func TestRunKeepsTheUsersChoiceOfNIC(t *testing.T) {
	t.Setenv("NCCL_IB_HCA", "^mlx5_0")
	stdout, _, err := executeAlone(t, newRunCommand(finding(loadMachine(t, "nvswitch"), nil)), "", "-n", "1", "printenv", "NCCL_IB_HCA")
	require.NoError(t, err)
	assert.Equal(t, "^mlx5_0\n", stdout)
}

func TestRunFollowsThePolicy(t *testing.T) {
	degraded, unreadable := finding(loadMachine(t, "link-down"), nil), finding(nil, errors.New("NVML is unwell"))
	for _, c := range []struct {
		discover      discovery
		flags         string
		ranks         int
		says, refusal string
	}{
		{degraded, "-n 8", 8, "weft: warning: carrying on with a degraded link: GPU2: NVLink 5 down: it has 17 NVLinks up, and GPU0 has 18\n", ""},
		{degraded, "-n 7 --degraded refuse", 7, "", ""},
		{degraded, "-n 8 --degraded refuse", 0, "", "GPU2: NVLink 5 down"},
		{unreadable, "-n 2", 2, "weft: warning: the ranks are not bound: NVML is unwell\n", ""},
		{unreadable, "-n 2 --degraded refuse", 0, "", "cannot be checked: NVML is unwell"},
		{finding(nil, topology.ErrNoDriver), "-n 2", 2, "", ""},
		{finding(&topology.Snapshot{}, nil), "-n 2", 2, "", ""},
		{finding(&topology.Snapshot{}, nil), "-n 2 --degraded refuse", 0, "", "sees no GPU"},
	} {
		lines, stderr, err := runOn(t, c.discover, c.flags, "echo started")
		assert.Len(t, lines, c.ranks, c.flags)
		assert.Equal(t, c.says, stderr)
		if c.refusal == "" {
			assert.NoError(t, err)
		} else {
			assert.ErrorContains(t, err, c.refusal)
		}
	}
}
