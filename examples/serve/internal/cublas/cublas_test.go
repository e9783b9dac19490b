package cublas_test

import (
	"math"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/examples/serve/internal/cublas"
	"github.com/weft-gpu/weft/examples/serve/internal/servetest"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// rig has real cuBLAS on a GPU, and the stand-in on cpu.
type rig struct {
	t         *testing.T
	device    *cftdev.Device
	stream    *cftdev.Stream
	workspace cftdev.Buffer
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, device: testdev.Open(t)}
	if !r.device.Info().GPU {
		servetest.StandInForCuBLAS(t)
	}
	var err error
	r.stream, err = r.device.NewStream()
	require.NoError(t, err)
	r.workspace = r.alloc(cftdev.Uint8, cublas.WorkspaceBytes)
	return r
}

func (r *rig) alloc(dtype cftdev.DType, n int) cftdev.Buffer {
	b, err := r.device.Alloc(dtype, n)
	require.NoError(r.t, err)
	return b
}

func upload[T cftdev.Element](r *rig, dtype cftdev.DType, values ...T) cftdev.Buffer {
	b := r.alloc(dtype, len(values))
	require.NoError(r.t, cftdev.Upload(r.stream, b, values))
	require.NoError(r.t, r.stream.Sync(r.t.Context()))
	return b
}

func download[T cftdev.Element](r *rig, b cftdev.Buffer) []T {
	values := make([]T, b.Len())
	require.NoError(r.t, cftdev.Download(r.stream, values, b))
	return values
}

// run replays the calls from a graph on a GPU. The stand-in cannot be captured.
func (r *rig) run(calls func() error) {
	if !r.device.Info().GPU {
		require.NoError(r.t, calls())
		return
	}
	graph, err := r.stream.Capture(calls)
	require.NoError(r.t, err)
	require.NoError(r.t, graph.Launch(r.stream))
}

func bfloats(values []float32) (bits []uint16) {
	for _, v := range values {
		bits = append(bits, uint16(math.Float32bits(v)>>16))
	}
	return bits
}

// No two sizes are equal, and the products are small whole numbers, which bfloat16 holds exactly.
const rows, columns, depth = 3, 16, 8

func matrix(height, seed int) (values []float32) {
	for i := range height * depth {
		values = append(values, float32((i*i*seed+i/3)%11-5))
	}
	return values
}

func product(x, w []float32) []float32 {
	y := make([]float32, rows*columns)
	for i := range y {
		for k := range depth {
			y[i] += x[i/columns*depth+k] * w[i%columns*depth+k]
		}
	}
	return y
}

func TestProductsAreOfRowsWithRows(t *testing.T) {
	r := newRig(t)
	h, err := cublas.Open(r.device, r.stream, r.workspace, 16)
	servetest.Require(t, err)
	x, w, otherW := matrix(rows, 1), matrix(columns, 2), matrix(columns, 3)
	onDevice := func(values []float32) cftdev.Buffer { return upload(r, cftdev.BFloat16, bfloats(values)...) }
	xs, ws, otherWs := onDevice(x), onDevice(w), onDevice(otherW)
	addresses := func(a, b cftdev.Buffer) cftdev.Buffer {
		return upload(r, cftdev.Uint64, uint64(a.Ptr()), uint64(b.Ptr()))
	}

	wide, narrow := r.alloc(cftdev.Float32, rows*columns), r.alloc(cftdev.BFloat16, rows*columns)
	r.run(func() error { return h.Multiply(wide, xs, ws, depth) })
	r.run(func() error { return h.Multiply(narrow, xs, ws, depth) })
	require.Equal(t, product(x, w), download[float32](r, wide))
	require.Equal(t, bfloats(product(x, w)), download[uint16](r, narrow))

	second := r.alloc(cftdev.BFloat16, rows*columns)
	yAt, xAt, wAt := addresses(narrow, second), addresses(xs, xs), addresses(otherWs, ws)
	r.run(func() error { return h.MultiplyEach(yAt, xAt, wAt, rows, columns, depth) })
	require.Equal(t, bfloats(product(x, otherW)), download[uint16](r, narrow))
	require.Equal(t, bfloats(product(x, w)), download[uint16](r, second))
	require.NoError(t, h.Close())
}

func TestFailuresSayWhy(t *testing.T) {
	t.Setenv("WEFT_TEST_DEVICE", "cpu") // The stand-in works on host memory.
	r := newRig(t)
	_, err := cublas.Open(r.device, r.stream, r.workspace.Slice(16, 1<<20), 0)
	require.ErrorContains(t, err, "cuBLAS: making a handle: an unsupported value")
	_, err = cublas.Open(r.device, r.stream, r.workspace, -1)
	require.ErrorContains(t, err, "cuBLAS: making a handle: an unsupported value")

	for path, want := range map[string]string{filepath.Join(t.TempDir(), "absent.so"): "absent.so", "libm.so.6": "cublasCreate_v2"} {
		t.Setenv("WEFT_CUBLAS_LIB", path)
		_, err = cublas.Open(r.device, r.stream, r.workspace, 0)
		require.ErrorIs(t, err, cftdev.ErrUnavailable)
		require.ErrorContains(t, err, want)
	}
}
