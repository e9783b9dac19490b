package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// fallbackDelay is the head start of each address on the next, so that most jobs touch only their first.
	fallbackDelay = 250 * time.Millisecond
	// strangerDelay is how long an address is left alone once something other than this job has answered there.
	strangerDelay = time.Second
)

// search looks for the job's root at all of its addresses, again and again. So it does not matter which of them
// were free when rank 0 came, and a program that holds one and never answers delays nothing.
type search struct {
	cancel  context.CancelFunc
	running sync.WaitGroup

	places []endpoint
	mu     sync.Mutex
	// obstacles has the most telling failure at each place.
	obstacles []error
}

// search calls visit with each authenticated connection, and stops trying an address once visit returns nil for it.
func (j *joiner) search(ctx context.Context, visit func(context.Context, *channel) error) *search {
	s := &search{places: j.places, obstacles: make([]error, len(j.places))}
	ctx, s.cancel = context.WithCancel(ctx)
	for i, at := range j.places {
		s.running.Go(func() {
			for attempt, more := 0, pause(ctx, time.Duration(i)*fallbackDelay); more; attempt++ {
				root, err := j.rootCredentials().connect(ctx, at)
				if err == nil {
					if err = visit(ctx, root); err == nil {
						return
					}
				}
				s.record(i, err, ctx.Err() != nil)
				j.log.Debug("cannot reach rank 0 yet", "address", at.address, "error", err)
				if errors.Is(err, unix.ECONNREFUSED) {
					more = backOff(ctx, attempt)
				} else {
					more = pause(ctx, strangerDelay)
				}
			}
		})
	}
	return s
}

func (s *search) record(place int, err error, interrupted bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	// A refusal explains more than the errors after it, which may only mean that rank 0 has given up, so it is kept.
	before := s.obstacles[place]
	if before == nil || !interrupted && (turnedAway(err) || !turnedAway(before)) {
		s.obstacles[place] = err
	}
}

func turnedAway(err error) bool {
	return errors.Is(err, errTokenRefused) || errors.Is(err, errOtherJob)
}

// obstacle returns the error from the first address, with those of any others that refused this rank.
func (s *search) obstacle() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	err := s.obstacles[0]
	if err == nil {
		err = errors.New("nothing has answered")
	}
	for i, other := range s.obstacles {
		if i > 0 && turnedAway(other) {
			err = fmt.Errorf("%w; at %q: %w", err, s.places[i].address, other)
		}
	}
	return err
}

func (s *search) stop() {
	s.cancel()
	s.running.Wait()
}
