package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCheckModel(t *testing.T) {
	status, stdout, stderr := execute(t.Context(), "bench allreduce --check-model --seed 7 -g 3 -b 4K -e 4K -G 1")
	require.Zero(t, status, stderr)
	require.Contains(t, stdout, "with seed 7")

	for flags, want := range map[string]string{
		"--seed 7":                       "--seed: has no effect",
		"--check-model --device cuda:0":  "--check-model: runs only on cpu",
		"--check-model --vs nccl":        "--check-model: runs only on cpu",
		"--check-model -g 4 -b 4M -e 4M": "--maxbytes, with --check-model on 4 ranks",
	} {
		status, _, stderr := execute(t.Context(), "bench allreduce "+flags)
		require.NotZero(t, status, flags)
		require.Contains(t, stderr, want, flags)
	}
}
