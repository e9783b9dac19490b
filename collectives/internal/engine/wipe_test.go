package engine

import (
	"encoding/binary"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/device"
)

// A flag that lasted 2^30 calls would pass for a new packet's.
func TestNoPacketOutlastsAWipe(t *testing.T) {
	const wipingCall, firstCall = 1 << 29, 1<<29 - 2
	tt := newTracedTeam(t, 2, firstCall)
	packetsOf := func(call uint32) (count int) {
		for rank, r := range tt.Ranks {
			area := make([]byte, 2*tt.layout.signals.half)
			start := int(tt.layout.signals.offset)
			require.NoError(t, r.device.Read(area, tt.scratch[rank].Slice(start, start+len(area))))
			for unit := range slices.Chunk(area, unitBytes) {
				if binary.NativeEndian.Uint32(unit[12:]) == call<<2|1 {
					count++
				}
			}
		}
		return count
	}
	d := Descriptor{Collective: plan.AllReduce, DType: device.Float32, Op: Sum, Count: 1000, Choice: Choice{Protocol: Packet, Channels: 2}}
	tt.run(d, false, false)
	tt.run(d, false, false)
	require.Greater(t, packetsOf(firstCall), 100)
	require.Greater(t, packetsOf(firstCall+1), 100)

	// These are too short to overwrite them.
	d.Count = 1
	tt.run(d, false, false)
	require.Positive(t, packetsOf(wipingCall))
	tt.run(d, false, false)
	require.Zero(t, packetsOf(firstCall))
	require.Zero(t, packetsOf(firstCall+1))
}
