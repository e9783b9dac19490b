package collectives

import (
	"context"
	"crypto/rand"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/job/agree"
	"github.com/weft-gpu/weft/internal/job/peers"
	"github.com/weft-gpu/weft/internal/job/rendezvous"
)

// linksInDomains returns the links of three ranks that are setting up, with the last two in one domain.
func linksInDomains(t *testing.T) []*link {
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
	var links []*link
	for _, processes := range groups {
		l := newLink(processes)
		l.enterDomain([][]int{{0}, {1, 2}})
		t.Cleanup(func() { assert.NoError(t, l.close()) })
		links = append(links, l)
	}
	return links
}

// The domain's group sees a rank go while the communicator's is still busy with what came before.
func TestADomainReportsWhyARankLeftIt(t *testing.T) {
	for name, c := range map[string]struct {
		leave func(*link) error
		kind  error
		want  string
	}{
		"failure": {func(l *link) error {
			_ = l.abandon(t.Context(), &settings{}, errors.New("out of memory"))
			return l.leaveDomain()
		}, ErrAborted, "rank 2 could not set up: out of memory"},
		"close": {(*link).leaveDomain, ErrAborted, "rank 2 never came to the set-up: rank 2 has closed"},
		"death": {func(l *link) error {
			l.Sever()
			return nil
		}, ErrLost, "rank 2 is gone"},
	} {
		t.Run(name, func(t *testing.T) {
			links := linksInDomains(t)
			busy := make(chan struct{})
			links[1].Listen("slow", func(int, []byte) {
				close(busy)
				time.Sleep(100 * time.Millisecond)
			})
			links[2].Post("slow", nil)
			<-busy
			require.NoError(t, c.leave(links[2]))

			_, err := links[1].domain.Exchange(t.Context(), "opening the heap", peers.Message{})
			require.Error(t, err)
			var failure *Error
			require.ErrorAs(t, links[1].abandon(t.Context(), &settings{}, err), &failure)
			assert.ErrorContains(t, failure, c.want)
			assert.ErrorIs(t, failure, c.kind)
			assert.Equal(t, []int{2}, failure.Ranks)
		})
	}
}

func TestAFailedStepOfADomainHasTheCommunicatorsRankAndKeepsItsCause(t *testing.T) {
	links := linksInDomains(t)
	var peer sync.WaitGroup
	peer.Go(func() {
		err := links[1].abandon(t.Context(), &settings{}, agree.On(t.Context(), links[1].domain, "loading", nil))
		assert.EqualError(t, err, "rank 2: device is closed: context canceled")
	})
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(errDeviceClosed)
	err := agree.On(ctx, links[2].domain, "loading", ctx.Err())
	peer.Wait()
	<-links[2].ctx.Done() // Its own failure has come back as the peer's.
	assert.ErrorIs(t, links[2].abandon(ctx, &settings{}, err), ErrClosed)
}
