package main

import (
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/compile/program"
	"github.com/weft-gpu/weft/internal/testutil/buildtest"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// reference trains the network in float64.
func reference() (losses []float64) {
	var w [layers][width][width]float64
	for i, v := range noise(0, layers*width*width, 0.4) {
		w[i/width/width][i/width%width][i%width] = float64(v)
	}
	const weight = 1.0 / (microBatches * rows * width)
	for range steps {
		next, loss := w, 0.0
		for row := range microBatches * rows {
			var x [layers + 1][width]float64
			var dx [width]float64
			input, target := noise(uint64(1+row/rows), rows*width, 1), noise(uint64(100+row/rows), rows*width, 0.5)
			for i := range width {
				x[0][i] = float64(input[row%rows*width+i])
			}
			for l := range layers {
				for o := range width {
					for i := range width {
						x[l+1][o] += w[l][o][i] * x[l][i]
					}
					x[l+1][o] = math.Tanh(x[l+1][o])
				}
			}
			for o := range width {
				e := x[layers][o] - float64(target[row%rows*width+o])
				loss, dx[o] = loss+weight*e*e, 2*weight*e
			}
			for l := layers - 1; l >= 0; l-- {
				dy := dx
				clear(dx[:])
				for o := range width {
					dz := dy[o] * (1 - x[l+1][o]*x[l+1][o])
					for i := range width {
						next[l][o][i] -= float64(rate) * dz * x[l][i]
						dx[i] += dz * w[l][o][i]
					}
				}
			}
		}
		w, losses = next, append(losses, loss)
	}
	return losses
}

func TestEveryMeshFollowsTheReference(t *testing.T) {
	want := reference()
	require.Less(t, want[steps-1], want[0]/2)
	for _, mesh := range [][2]int{{2, 2}, {1, 1}, {4, 1}} {
		t.Run(fmt.Sprint(mesh), func(t *testing.T) {
			got, err := train(t.Context(), testdev.Name(), mesh[0], mesh[1])
			require.NoError(t, err)
			require.InDeltaSlice(t, want, got, 1e-5)
		})
	}
}

func TestKernelsBuildWithNVRTC(t *testing.T) {
	buildtest.Program(t, program.Source(source), "activate", "activate_backward", "descend", "embed", "multiply", "norm_rows", "silu", "squared_error")
}
