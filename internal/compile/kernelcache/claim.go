package kernelcache

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// claimPatience is how long a build waits for a kernel that another is compiling. That process may be stopped.
	claimPatience = 2 * time.Minute
	claimPause    = 20 * time.Millisecond
)

// claim marks an entry as being compiled, so that the processes of a job share the work. It reports false if another
// build still has the mark when ctx ends. Where files cannot be locked, every build gets it.
func (s store) claim(ctx context.Context, k key) (release func(), ok bool) {
	if s.dir == "" || os.MkdirAll(s.dir, 0o700) != nil {
		return func() {}, true
	}
	file, err := os.OpenFile(s.path(k)+".lock", os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return func() {}, true
	}
	for errors.Is(unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) {
		select {
		case <-ctx.Done():
			_ = file.Close()
			return func() {}, false
		case <-time.After(claimPause):
		}
	}
	// Errors cost at most a second compilation. A child that was forked meanwhile would keep the lock past a mere Close.
	return func() { _, _, _ = os.Remove(file.Name()), unix.Flock(int(file.Fd()), unix.LOCK_UN), file.Close() }, true
}
