package collectives_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
)

// Alone, a rank's result is its products, so their bits can be checked.
func TestScaledSumRoundsEachProductToTheDType(t *testing.T) {
	const count = 1024
	b := newBench(newTeam(t, 1), 8*count)
	for _, dtype := range dtypes {
		factors := []float64{0, 1, 3, 127}
		switch {
		case dtype.IsFloat():
			factors = append(factors, -1.0/3, 1e-3, 1e-40, math.MaxFloat32)
		case dtype == cftdev.Uint64:
			factors = append(factors, 1<<63+1<<20)
		case dtype != cftdev.Uint8 && dtype != cftdev.Uint32:
			factors = append(factors, -1, -128)
		}
		// Every bit pattern of the 8-bit types, and any of the others.
		input := make([]byte, count*dtype.Size())
		for i := range count {
			setElement(input, dtype, i, b.random.Uint64()<<8|uint64(i%256))
		}
		src, dst := b.alloc(false, dtype, count)[0], b.alloc(false, dtype, count)[0]
		require.NoError(t, cftdev.Upload(b.streams[0], src, input))
		for i, factor := range factors {
			op, protocol := collectives.ScaledSum(factor), protocols[i%len(protocols)]
			require.NoError(t, b.comms[0].AllReduce(b.streams[0], dst, src, op, collectives.WithProtocol(protocol)))
			b.wait()
			require.NoError(t, sameBytes(b.download(0, dst), prescaled(dtype, factor, input), "the reference's"), "%v, %v, %v", dtype, op, protocol)
		}
	}
}
