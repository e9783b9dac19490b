package engine

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/device"
)

func TestAFailingKernelTellsOnlyThePeersThatHaveNotExited(t *testing.T) {
	tt := newTracedTeam(t, 4, 1)
	r := tt.Ranks[0]
	call := Call{Descriptor: Descriptor{Collective: plan.Barrier, Choice: Choice{Channels: 1}}}
	require.NoError(t, r.Route(&call))
	require.NoError(t, r.Enqueue(tt.streams[0], call, device.Buffer{}, device.Buffer{}))
	r.NoteExited(2)
	r.Interrupt()
	require.NoError(t, tt.streams[0].Sync(t.Context()))
	require.Nil(t, tt.Model.Violation())
	require.Equal(t, device.FaultAborted, r.Fault())

	var told []int
	for rank, scratch := range tt.scratch {
		flag, at := make([]byte, unitBytes), int(tt.Ranks[rank].Watch().PeerAbort-scratch.Ptr())
		require.NoError(t, r.device.Read(flag, scratch.Slice(at, at+unitBytes)))
		if flag[12] != 0 {
			told = append(told, rank)
		}
	}
	require.Equal(t, []int{1, 3}, told)
}
