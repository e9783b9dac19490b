package health

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/job/agree"
	"github.com/weft-gpu/weft/internal/job/peers"
	"github.com/weft-gpu/weft/internal/job/rendezvous"
)

// monitorsInDomains returns the monitors of three ranks that are setting up, with the last two in one domain.
func monitorsInDomains(t *testing.T) []*PeerMonitor {
	t.Helper()
	groups, problems := make([]*rendezvous.Group, 3), make([]error, 3)
	address := "@weft-test-" + rand.Text()
	var all sync.WaitGroup
	for rank := range groups {
		all.Go(func() {
			groups[rank], problems[rank] = rendezvous.Join(t.Context(), rendezvous.Config{Rank: rank, Size: len(groups), Address: address})
		})
	}
	all.Wait()
	require.NoError(t, errors.Join(problems...))
	var monitors []*PeerMonitor
	for _, processes := range groups {
		m := NewPeerMonitor(processes)
		m.EnterDomain([][]int{{0}, {1, 2}})
		t.Cleanup(func() { assert.NoError(t, m.close()) })
		monitors = append(monitors, m)
	}
	return monitors
}

func asIs(f *Failure) error { return f }

// The domain's group sees a rank go while the communicator's is still busy with what came before.
func TestADomainReportsWhyARankLeftIt(t *testing.T) {
	for name, c := range map[string]struct {
		leave func(*PeerMonitor) error
		kind  error
		want  string
	}{
		"failure": {func(m *PeerMonitor) error {
			_ = m.Abandon(t.Context(), errors.New("out of memory"), asIs)
			return nil
		}, ErrAborted, "rank 2 could not set up: out of memory"},
		"close": {(*PeerMonitor).leaveDomain, ErrAborted, "rank 2 never came to the set-up: rank 2 has closed"},
		"death": {func(m *PeerMonitor) error {
			m.Sever()
			return nil
		}, ErrLost, "rank 2 is gone"},
	} {
		t.Run(name, func(t *testing.T) {
			monitors := monitorsInDomains(t)
			busy := make(chan struct{})
			monitors[1].Listen("slow", func(int, []byte) {
				close(busy)
				time.Sleep(100 * time.Millisecond)
			})
			monitors[2].Post("slow", nil)
			<-busy
			require.NoError(t, c.leave(monitors[2]))

			_, err := monitors[1].Domain.Exchange(t.Context(), "opening the heap", peers.Message{})
			require.Error(t, err)
			var failure *Failure
			require.ErrorAs(t, monitors[1].Abandon(t.Context(), err, asIs), &failure)
			assert.ErrorContains(t, failure, c.want)
			assert.ErrorIs(t, failure, c.kind)
			assert.Equal(t, []int{2}, failure.Ranks)
		})
	}
}

func TestAFailedStepOfADomainHasTheCommunicatorsRankAndKeepsItsCause(t *testing.T) {
	monitors := monitorsInDomains(t)
	var peer sync.WaitGroup
	peer.Go(func() {
		err := monitors[1].Abandon(t.Context(), agree.On(t.Context(), monitors[1].Domain, "loading", nil), asIs)
		assert.EqualError(t, err, "rank 2: device is closed: context canceled")
	})
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(fmt.Errorf("device is %w", device.ErrClosed))
	err := agree.On(ctx, monitors[2].Domain, "loading", ctx.Err())
	peer.Wait()
	<-monitors[2].Healthy.Done() // Its own failure has come back as the peer's.
	assert.ErrorIs(t, monitors[2].Abandon(ctx, err, asIs), device.ErrClosed)
}

func TestALossSaysWhetherTheProcessHasEnded(t *testing.T) {
	monitors := monitorsInDomains(t)
	monitors[2].Sever()
	<-monitors[0].Healthy.Done()
	lost := monitors[0].knownFailure()
	require.ErrorIs(t, lost, ErrLost)
	require.True(t, lost.exited)

	// A rank that has not seen the loss for itself learns that too.
	others := monitorsInDomains(t)
	lost.Post(others[0].Group)
	<-others[1].Healthy.Done()
	require.True(t, others[1].knownFailure().exited)
}
