package collectives

import (
	"crypto/rand"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/peers"
	"github.com/weft-gpu/weft/internal/rendezvous"
)

// linksInDomains returns the links of three ranks that are setting up, with the first two in one domain.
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
		l.enterDomain([][]int{{0, 1}, {2}})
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
			_ = l.abandon(t.Context(), errors.New("out of memory"))
			return l.leaveDomain()
		}, ErrAborted, "rank 1 could not set up: out of memory"},
		"close": {(*link).close, ErrAborted, "rank 1 never came to the set-up: rank 1 has closed"},
		"death": {func(l *link) error {
			l.Sever()
			return nil
		}, ErrLost, "rank 1 is gone"},
	} {
		t.Run(name, func(t *testing.T) {
			links := linksInDomains(t)
			busy := make(chan struct{})
			links[0].Listen("slow", func(int, []byte) {
				close(busy)
				time.Sleep(100 * time.Millisecond)
			})
			links[1].Post("slow", nil)
			<-busy
			require.NoError(t, c.leave(links[1]))

			_, err := links[0].domain.Exchange(t.Context(), "opening the heap", peers.Message{})
			require.Error(t, err)
			var failure *Error
			require.ErrorAs(t, links[0].abandon(t.Context(), err), &failure)
			assert.ErrorContains(t, failure, c.want)
			assert.ErrorIs(t, failure, c.kind)
			assert.Equal(t, []int{1}, failure.Ranks)
		})
	}
}
