package rendezvous

import (
	"context"
	"log/slog"
	"net"
	"slices"
	"sync"
	"time"
)

// spareHandshakes is how many handshakes may be under way beyond one for each rank.
const spareHandshakes = 128

// arrival is an authenticated connection and the offer that came on it.
type arrival struct {
	*channel
	offer offer
}

// acceptor accepts and authenticates connections. It limits the handshakes under way, and drops the oldest, so that
// connections which never finish one cannot keep the job's ranks out.
type acceptor struct {
	arrivals chan arrival

	credentials credentials
	log         *slog.Logger
	limit       int
	listeners   []net.Listener
	closing     context.Context
	beginClose  context.CancelFunc
	running     sync.WaitGroup

	mu      sync.Mutex
	pending []net.Conn // oldest first
}

// newAcceptor starts accepting on the listeners, and closes them when it is closed.
func newAcceptor(c credentials, ranks int, log *slog.Logger, listeners ...net.Listener) *acceptor {
	a := &acceptor{arrivals: make(chan arrival), credentials: c, log: log, limit: ranks + spareHandshakes, listeners: listeners}
	a.closing, a.beginClose = context.WithCancel(context.Background())
	for _, listener := range listeners {
		a.running.Go(func() { a.accept(listener) })
	}
	return a
}

func (a *acceptor) accept(listener net.Listener) {
	for a.closing.Err() == nil {
		socket, err := listener.Accept()
		if err != nil {
			// Descriptors may have run out, until some handshakes end.
			if pause(a.closing, 50*time.Millisecond) {
				a.log.Warn("cannot accept a connection", "error", err)
			}
			continue
		}
		a.mu.Lock()
		if len(a.pending) == a.limit {
			_ = a.pending[0].Close()
			a.pending = slices.Delete(a.pending, 0, 1)
		}
		a.pending = append(a.pending, socket)
		a.mu.Unlock()
		a.running.Go(func() { a.admit(socket) })
	}
}

func (a *acceptor) admit(socket net.Conn) {
	stop := context.AfterFunc(a.closing, func() { _ = socket.Close() })
	var first note
	peer, err := a.credentials.handshake(socket, false)
	if err == nil {
		first, err = readNote(peer, maxNoteBytes)
	}
	a.mu.Lock()
	place := slices.Index(a.pending, socket)
	if place >= 0 {
		a.pending = slices.Delete(a.pending, place, place+1)
	}
	a.mu.Unlock()
	if stop() && place >= 0 && err == nil && first.Offer != nil {
		select {
		case a.arrivals <- arrival{peer, *first.Offer}:
			return
		case <-a.closing.Done():
		}
	}
	a.log.Debug("turned a connection away", "from", socket.RemoteAddr(), "error", err)
	_ = socket.Close()
}

// close stops accepting, and closes every connection that has not been received from arrivals.
func (a *acceptor) close() {
	a.beginClose()
	for _, listener := range a.listeners {
		_ = listener.Close()
	}
	a.running.Wait()
}

// pause reports whether the time passed before ctx ended.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}

// backOff pauses for longer after each failed attempt.
func backOff(ctx context.Context, attempt int) bool {
	return pause(ctx, 2*time.Millisecond<<min(attempt, 7))
}
