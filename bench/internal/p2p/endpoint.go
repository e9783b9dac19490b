package p2p

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/weft-gpu/weft/bench/internal/rig"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/selftest/linkspeed"
)

// The layout of endpoint.watched.
const (
	peerAbortOffset = 16 // behind the error word
	watchBytes      = 32
)

const (
	// Two CTAs on each multiprocessor keep megabytes in flight, several times what fills an NVLink.
	ctasPerMultiprocessor = 2
	maxEndpointCTAs       = 1024
	// stallLimit is how long a kernel may outlast its own timeout: a load or a store has none.
	stallLimit = time.Minute
	// Loading may include compiling.
	loadLimit, closeLimit = 5 * time.Minute, 20 * time.Second
)

// board is the pinned memory that a rank's kernels share with the host.
type board struct {
	control, hostError atomic.Uint64
	records            [maxEndpointCTAs]linkspeed.Record
}

// endpoint launches one rank's kernels and reads what they report. Its memory lasts as long as the device.
type endpoint struct {
	*rig.Rank
	config        *Config
	kernels       linkspeed.Kernels
	ctas, threads int // with the device to itself
	board         *board
	watched       device.Buffer // the error word and the peer abort flag
	watch         device.Watch
	records       device.Ptr
}

func (e *endpoint) open(ctx context.Context, t device.Transport) (err error) {
	d := (*device.Device)(e.Device)
	if e.kernels, err = linkspeed.Load(ctx, d, t); err != nil {
		return err
	}
	e.ctas, e.threads = 1, 1
	if info := d.Info(); info.GPU {
		e.ctas, e.threads = min(ctasPerMultiprocessor*info.Multiprocessors, e.kernels.ResidentCTAs(), maxEndpointCTAs), linkspeed.Threads
	}
	pinned, err := d.AllocPinned(int(unsafe.Sizeof(board{})))
	if err != nil {
		return err
	}
	if e.watched, err = d.Alloc(device.Uint8, watchBytes); err != nil {
		return err
	}
	e.board = (*board)(unsafe.Pointer(&pinned.Bytes()[0]))
	e.board.control.Store(uint64(device.Ticks(e.config.Timeout)))
	e.records = pinned.Ptr() + device.Ptr(unsafe.Offsetof(e.board.records))
	e.watch = device.Watch{
		HostControl: pinned.Ptr(), HostError: pinned.Ptr() + device.Ptr(unsafe.Offsetof(e.board.hostError)),
		Error: e.watched.Ptr(), PeerAbort: e.watched.Ptr() + peerAbortOffset,
	}
	return d.Zero(e.watched)
}

// abort ends the rank's waits, now and later.
func (e *endpoint) abort() { e.board.control.Or(device.AbortBit) }

// launch queues an action on some lanes, with a share of the device's CTAs. It returns how many it took.
func (e *endpoint) launch(action linkspeed.Action, count int, lanes []linkspeed.Lane, sharers int) (ctas int, err error) {
	args := linkspeed.Args{Watch: e.watch, Records: e.records, Count: uint64(count), Action: action}
	args.LaneCount = uint32(copy(args.Lanes[:], lanes))
	launch := e.kernels.Launch(&args, e.ctas/sharers, e.threads)
	if hook := e.config.hooks.launch; hook == nil || hook(e, &args, &launch) {
		err = (*device.Stream)(e.Stream).Launch(&launch)
	}
	return launch.CTAs, err
}

// laneReport is what the CTAs of one lane did.
type laneReport struct {
	// elapsed runs from the start of the launch's first CTA, so it includes any wait for a multiprocessor.
	elapsed time.Duration
	matches int
	// fault is a phrase such as "timed out waiting for", to go between the rank and its peer. It is empty if there was none.
	fault string
}

// collect waits for the rank's launches, of which the last had so many CTAs and lanes. It resets the endpoint for the next.
func (e *endpoint) collect(ctx context.Context, ctas, lanes int) ([]laneReport, error) {
	limit := e.config.Timeout + stallLimit
	bounded, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	if err := e.Stream.Sync(bounded); err != nil {
		if bounded.Err() != nil && ctx.Err() == nil {
			err = fmt.Errorf("its kernel had not ended after %v; a link is stalled, or other kernels fill the GPU", limit)
		}
		return nil, err
	}
	records := e.board.records[:ctas]
	defer clear(records)
	reports, start := make([]laneReport, lanes), records[0].Start
	for _, record := range records {
		start = min(start, record.Start)
	}
	for cta, record := range records {
		report := &reports[cta%lanes]
		report.matches += int(record.Matches)
		if start != 0 { // Otherwise a CTA has not run.
			report.elapsed = max(report.elapsed, time.Duration(record.Stop-start))
		}
	}
	word := device.ErrorWord(e.board.hostError.Swap(0))
	if word == 0 {
		return reports, nil
	}
	reports[word.CTA()%lanes].fault = faultOf(word)
	return reports, (*device.Device)(e.Device).Zero(e.watched)
}

func faultOf(word device.ErrorWord) string {
	switch word.Fault() {
	case device.FaultTimeout:
		return "timed out waiting for"
	case device.FaultFabric:
		return fmt.Sprintf("had a fabric error (report %#x) with", word.Detail())
	default:
		return fmt.Sprintf("gave up (error word %#x) on", word)
	}
}
