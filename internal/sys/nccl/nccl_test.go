package nccl_test

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/sys/nccl"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

func buildStub(t *testing.T, version int) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "libnccl.so.2")
	output, err := exec.CommandContext(t.Context(), cmp.Or(os.Getenv("CC"), "gcc"), "-shared", "-fPIC", fmt.Sprintf("-DVERSION=%d", version),
		"-o", path, "testdata/stub.c").CombinedOutput()
	require.NoError(t, err, "%s", output)
	return path
}

func TestRealLibraryLoads(t *testing.T) {
	if os.Getenv("WEFT_NCCL_LIB") == "" {
		testdev.Skip(t, testdev.NCCL, "WEFT_NCCL_LIB does not name a libnccl")
	}
	library, err := nccl.Load("")
	folder := filepath.Dir(os.Getenv("WEFT_NCCL_LIB"))
	if err != nil && os.Getenv("LD_LIBRARY_PATH") != folder {
		// conda's build needs conda's C++ runtime. The error's advice must then work.
		require.ErrorContains(t, err, "to LD_LIBRARY_PATH")
		again := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^TestRealLibraryLoads$")
		again.Env = append(os.Environ(), "LD_LIBRARY_PATH="+folder)
		output, err := again.CombinedOutput()
		require.NoError(t, err, "%s", output)
		require.Contains(t, string(output), "--- PASS")
		return
	}
	require.NoError(t, err)
	assert.Equal(t, os.Getenv("WEFT_NCCL_LIB"), library.Path())
	assert.Regexp(t, `^2\.\d\d\.\d+$`, library.Version().String())
	assert.Equal(t, library.Version() >= 23000, library.CheckSharedGPU() == nil)
}

func TestUnusableLibrariesAreExplained(t *testing.T) {
	for path, want := range map[string]string{
		filepath.Join(t.TempDir(), "absent.so"): "absent.so: no such file",
		"libm.so.6":                             "no symbol ncclGetVersion",
		buildStub(t, 2804):                      "version 2.8.4, and symmetric windows need 2.27.0",
	} {
		_, err := nccl.Load(path)
		assert.ErrorContains(t, err, want)
		assert.ErrorContains(t, err, "--nccl-lib")
	}

	t.Setenv("WEFT_NCCL_LIB", buildStub(t, 22809))
	library, err := nccl.Load("")
	require.NoError(t, err)
	assert.ErrorContains(t, library.CheckSharedGPU(), "version 2.28.9, and ranks that share a GPU need NCCL 2.30.0")
}

func TestArgumentsReachTheLibrary(t *testing.T) {
	library, err := nccl.Load(buildStub(t, 23000))
	require.NoError(t, err)
	require.NoError(t, library.CheckSharedGPU())

	_, err = library.InitRank(nccl.ID{}, 1, 2)
	require.EqualError(t, err, "ncclCommInitRank: invalid argument")
	id, err := library.NewID()
	require.NoError(t, err)
	comm, err := library.InitRank(id, 3, 4)
	require.NoError(t, err)
	require.NoError(t, comm.Err())

	memory, err := library.Alloc(1 << 33)
	require.NoError(t, err)
	require.NoError(t, comm.RegisterWindow(memory, 1<<33))
	assert.ErrorContains(t, comm.RegisterWindow(memory, 1), "does not support symmetric windows")

	for want, call := range map[string]*nccl.Collective{
		"allreduce %s op=4":         library.Collective("AllReduce", true, false),
		"reducescatter %s op=4":     library.Collective("ReduceScatter", true, false),
		"allgather %s op=-1":        library.Collective("AllGather", false, false),
		"broadcast root=2 %s op=-1": library.Collective("Broadcast", false, true),
		"reduce root=2 %s op=4":     library.Collective("Reduce", true, true),
		"alltoall %s op=-1":         library.Collective("AllToAll", false, false),
	} {
		assert.ErrorContains(t, comm.Enqueue(call, 0x5, 0xd, 0xa, 1<<32, nccl.BFloat16, nccl.Avg, 2),
			fmt.Sprintf(want, "src=0xa dst=0xd count=4294967296 type=9")+" comm=0x43 stream=0x5")
	}
	assert.ErrorContains(t, comm.Enqueue(library.Collective("Scan", true, false), 0x5, 0xd, 0xa, 1, nccl.Int8, nccl.Sum, 0),
		"has no symbol ncclScan: this call needs a newer NCCL than 2.30.0")
	assert.Equal(t, []int{7, 4, 11, 5, 0, 3, 1}, []int{
		int(nccl.Float32), int(nccl.Int64), int(nccl.Float8E5M2), int(nccl.Uint64), int(nccl.Int8), int(nccl.Min), int(nccl.Prod),
	}, "the values of nccl.h")
	assert.ErrorContains(t, comm.Err(), "invalid argument")

	op, err := comm.PreMulSum([]byte{0, 64}, nccl.Float16)
	require.NoError(t, err)
	assert.Equal(t, nccl.Op(61064), op)
}

func TestAnOldLibraryExchangesWithSendsAndReceives(t *testing.T) {
	library, err := nccl.Load(buildStub(t, 22700))
	require.NoError(t, err)
	id, err := library.NewID()
	require.NoError(t, err)
	comm, err := library.InitRank(id, 1, 2)
	require.NoError(t, err)
	assert.ErrorContains(t, comm.Enqueue(library.Collective("AllToAll", false, false), 0x5, 0xd00, 0xa00, 8, nccl.Uint32, 0, 0),
		"group; send 0xa00 8 3 0 0x21 0x5; recv 0xd00 8 3 0 0x21 0x5; send 0xa20 8 3 1 0x21 0x5; recv 0xd20 8 3 1 0x21 0x5")
}
