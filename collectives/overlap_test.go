package collectives_test

import (
	_ "embed"
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
)

//go:embed testdata/overlap.cu
var overlapText string

func TestOverlappedKernelsAndCallsSeeEachOthersResults(t *testing.T) {
	const rounds = 20
	tm := newTeam(t, 2)
	var kernels []*cftdev.Kernel
	for rank, c := range tm.comms {
		kernels = append(kernels, made(made(c.Compile(t.Context(), cftdev.Source{Name: "overlap.cu", Text: overlapText}))(t).Kernel("step"))(t))
		require.NoError(t, tm.streams[rank].SetOverlap(true))
	}
	for _, protocol := range []collectives.Protocol{collectives.Packet, collectives.Bulk} {
		const count = 4096
		src, dst := tm.alloc(true, cftdev.Float32, count), tm.alloc(true, cftdev.Float32, count)
		tm.each(func(rank int, _ *collectives.Comm, s *cftdev.Stream) error {
			return cftdev.Upload(s, dst[rank], make([]float32, count))
		})
		tm.replay(tm.capture(func(rank int) (err error) {
			for round := range rounds {
				s, delay := tm.streams[rank], uint32((round+rank)%2*50)
				err = errors.Join(err, kernels[rank].Launch(s, cftdev.Grid{CTAs: 2, Threads: 32}, dst[rank], src[rank], delay),
					tm.comms[rank].AllReduce(s, dst[rank], src[rank], collectives.Sum, collectives.WithProtocol(protocol)))
			}
			return err
		}))
		tm.wait()
		for rank, s := range tm.streams {
			got := make([]float32, count)
			require.NoError(t, cftdev.Download(s, got, dst[rank]))
			require.Equal(t, slices.Repeat([]float32{2 * rounds}, count), got, protocol)
		}
	}
}
