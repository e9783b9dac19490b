package collectives_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

func TestARankKeepsAtMost32CountersUnlessAsked(t *testing.T) {
	c := newTeam(t, 1).comms[0]
	first, err := c.Reserve(t.Context(), collectives.Needs{Counters: 20})
	require.NoError(t, err)
	_, err = c.Reserve(t.Context(), collectives.Needs{Counters: 13})
	require.ErrorContains(t, err, "33 counters")

	many, err := c.Reserve(t.Context(), collectives.Needs{Counters: 100, ManyCounters: true})
	require.NoError(t, err)
	require.NoError(t, many.Free())
	require.NoError(t, first.Free())
	require.ErrorContains(t, first.Free(), "freed")

	all, err := c.Reserve(t.Context(), collectives.Needs{Counters: 32})
	require.NoError(t, err)
	require.NoError(t, all.Free())
}

func TestReserveRefusesWhatItCannotGive(t *testing.T) {
	tm := newTeam(t, 2)
	for want, needs := range map[string]collectives.Needs{
		"needs.Barriers is -1":            {Barriers: -1},
		"needs.Counters is 4097":          {Counters: 4097, ManyCounters: true},
		"needs.Channels is -1":            {Channels: -1},
		"needs.Channels is 1025":          {Channels: 1025},
		"needs.ChannelBytes is -1":        {Channels: 1, ChannelBytes: -1},
		"needs.ChannelBytes is 16777217":  {Channels: 1, ChannelBytes: 16<<20 + 1},
		"at most 1073741824 bytes in all": {Channels: 65, ChannelBytes: 16 << 20},
	} {
		_, err := tm.comms[0].Reserve(t.Context(), needs)
		require.ErrorContains(t, err, want)
	}

	first, err := tm.comms[0].Reserve(t.Context(), collectives.Needs{Channels: 3, Barriers: 2, Counters: 1})
	require.NoError(t, err)
	_, err = tm.comms[1].Reserve(t.Context(), collectives.Needs{Channels: 3, Barriers: 3, Counters: 1})
	require.ErrorIs(t, err, collectives.ErrMismatch)
	second, err := tm.comms[1].Reserve(t.Context(), collectives.Needs{Channels: 3, Barriers: 2, Counters: 1})
	require.NoError(t, err)
	require.Equal(t, 3, second.Context().Channels())
	require.NoError(t, first.Free())
	require.NoError(t, second.Free())
}

func TestEmulationIsReportedAndCanBeRefused(t *testing.T) {
	cpu, err := cftdev.Open("cpu")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, cpu.Close()) })
	c := newTeamOn(t, []*cftdev.Device{cpu, cpu}, collectives.WithHardware(false, false)).comms[0]
	require.Equal(t, collectives.TransportInfo{Transport: collectives.CPU}, c.TransportInfo())
	for _, needs := range []collectives.Needs{{HardwareMulticast: true}, {HardwareCounting: true}} {
		_, err := c.Reserve(t.Context(), needs)
		require.ErrorIs(t, err, cftdev.ErrUnavailable)
		require.ErrorContains(t, err, "emulates")
	}
}

func TestAForcedTransportIsNeverReplaced(t *testing.T) {
	devices := slices.Repeat([]*cftdev.Device{testdev.Shared(t)}, 2)
	for _, forced := range []collectives.Transport{collectives.CPU, collectives.Mapped, collectives.Fabric} {
		parsed, err := collectives.ParseTransport(forced.String())
		require.NoError(t, err)
		comms, err := collectives.NewLocal(t.Context(), devices, collectives.WithTransport(parsed))
		if err != nil {
			require.ErrorIs(t, err, cftdev.ErrUnavailable)
			require.ErrorContains(t, err, forced.String())
			require.NotEqual(t, map[bool]collectives.Transport{true: collectives.Mapped, false: collectives.CPU}[onGPU(t)], forced)
			continue
		}
		require.Equal(t, forced, comms[1].TransportInfo().Transport)
		require.Equal(t, onGPU(t), forced != collectives.CPU)
		closeAll(t, comms)
	}
}

func TestAWindowIsAlignedSymmetricMemory(t *testing.T) {
	tm := newTeam(t, 2)
	c, symmetric := tm.comms[0], tm.alloc(true, cftdev.Float32, 100)
	window, err := c.Window(symmetric[0].Slice(4, 10))
	require.NoError(t, err)
	require.EqualValues(t, 24, window.Bytes())
	for want, b := range map[string]cftdev.Buffer{
		"4 bytes past":       symmetric[0].Slice(1, 10),
		"not this rank's":    symmetric[1],
		"symmetric memory":   tm.alloc(false, cftdev.Float32, 4)[0],
		"is the zero Buffer": {},
	} {
		_, err := c.Window(b)
		require.ErrorContains(t, err, want)
	}
}

func TestRegisteredMemoryIsZeroCopy(t *testing.T) {
	const n = 1 << 19
	tm := newTeam(t, 3)
	_, err := tm.comms[0].Register(t.Context(), tm.alloc(false, cftdev.Int32, 100)[0])
	require.ErrorContains(t, err, "Weft's own memory")

	buffers := make([]cftdev.Buffer, len(tm.comms))
	tm.each(func(rank int, c *collectives.Comm, _ *cftdev.Stream) error {
		foreign, err := c.Device().WrapBuffer(testdev.WindowMemory(t, c.Device(), 4*n), cftdev.Int32, n)
		require.NoError(t, err)
		if rank == 2 {
			_, err := c.Register(t.Context(), foreign.Slice(0, n/2))
			require.ErrorIs(t, err, collectives.ErrMismatch)
		}
		buffers[rank], err = c.Register(t.Context(), foreign)
		return err
	})
	require.True(t, buffers[2].Symmetric())
	newSumsIn(tm, buffers, buffers).run(collectives.WithProtocol(collectives.Bulk))
	tm.each(func(rank int, _ *collectives.Comm, _ *cftdev.Stream) error { return buffers[rank].Free() })
}
