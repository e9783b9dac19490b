package gpu

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/sys/cuda"
)

const (
	firstPause, longestPause = 10 * time.Millisecond, 320 * time.Millisecond
	// A fabric manager that is down gives the errors of one that has stalled. So for this many set-up timeouts after a call
	// has given up, others get briefPatience. Otherwise every mode of every communicator would wait in full.
	timeoutsPresumedDown = 20
	briefPatience        = 600 * time.Millisecond
)

// gaveUpAt is when a call last gave up on the fabric manager, or nil.
var gaveUpAt atomic.Pointer[time.Time]

func stalled(err error) bool {
	return cuda.HasStatus(err, cuda.IllegalState) || cuda.HasStatus(err, cuda.SystemNotReady)
}

// retry repeats a call while it fails in a way that may pass. Its last try begins once patience is over.
func retry(patience time.Duration, passing func(error) bool, call func() error) error {
	err := call()
	for pause, waited := firstPause, time.Duration(0); err != nil && waited < patience && passing(err); pause = min(2*pause, longestPause) {
		time.Sleep(pause)
		waited += pause
		err = call()
	}
	return err
}

// patiently makes a call that needs the fabric manager, which may be starting or busy. It retries for up to the set-up timeout,
// or until interrupted returns an error.
func patiently(interrupted, call func() error) error {
	patience, _ := backend.SetupTimeout() // Set-up has refused a bad value already.
	if last := gaveUpAt.Load(); last != nil && time.Since(*last) < timeoutsPresumedDown*patience {
		patience = min(patience, briefPatience)
	}
	err := retry(patience, func(err error) bool { return stalled(err) && interrupted() == nil }, call)
	if stalled(err) {
		if cause := interrupted(); cause != nil {
			return fmt.Errorf("%w while retrying: %w", cause, err)
		}
		gaveUpAt.Store(new(time.Now()))
		return fmt.Errorf("%w, also when retried for %v; check that nvidia-fabricmanager is running", err, patience)
	}
	return err
}
