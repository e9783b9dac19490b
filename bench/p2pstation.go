package bench

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/weft-gpu/weft/bench/internal/p2p"
	"github.com/weft-gpu/weft/internal/device"
)

// The layout of station.watched.
const (
	alarmOffset = 16 // behind the verdict
	watchBytes  = 32
)

const (
	// Two CTAs on each multiprocessor keep megabytes in flight, several times what fills an NVLink.
	ctasPerMultiprocessor = 2
	maxStationCTAs        = 1024
	// stallLimit is how long a kernel may outlast its own timeout: a load or a store has none.
	stallLimit = time.Minute
	// Loading may include compiling.
	loadLimit, closeLimit = 5 * time.Minute, 20 * time.Second
)

// board is the pinned memory that a rank's kernels share with the host.
type board struct {
	orders, notice atomic.Uint64
	records        [maxStationCTAs]p2p.Record
}

// station launches one rank's kernels and reads what they report. Its memory lasts as long as the device.
type station struct {
	*rank
	config        *P2PConfig
	kernels       p2p.Kernels
	ctas, threads int // with the device to itself
	board         *board
	watched       device.Buffer // the verdict and the alarm
	watch         device.Watch
	records       device.Ptr
}

func (s *station) open(ctx context.Context, t device.Transport) (err error) {
	d := (*device.Device)(s.device)
	if s.kernels, err = p2p.Load(ctx, d, t); err != nil {
		return err
	}
	s.ctas, s.threads = 1, 1
	if info := d.Info(); info.GPU {
		s.ctas, s.threads = min(ctasPerMultiprocessor*info.Multiprocessors, s.kernels.ResidentCTAs(), maxStationCTAs), p2p.Threads
	}
	pinned, err := d.AllocPinned(int(unsafe.Sizeof(board{})))
	if err != nil {
		return err
	}
	if s.watched, err = d.Alloc(device.Uint8, watchBytes); err != nil {
		return err
	}
	s.board = (*board)(unsafe.Pointer(&pinned.Bytes()[0]))
	s.board.orders.Store(uint64(device.Ticks(s.config.Timeout)))
	s.records = pinned.Ptr() + device.Ptr(unsafe.Offsetof(s.board.records))
	s.watch = device.Watch{
		HostControl: pinned.Ptr(), HostError: pinned.Ptr() + device.Ptr(unsafe.Offsetof(s.board.notice)),
		Error: s.watched.Ptr(), PeerAbort: s.watched.Ptr() + alarmOffset,
	}
	return d.Zero(s.watched)
}

// abort ends the rank's waits, now and later.
func (s *station) abort() { s.board.orders.Or(device.AbortBit) }

// launch queues an action on some lanes, with a share of the device's CTAs. It returns how many it took.
func (s *station) launch(action p2p.Action, count int, lanes []p2p.Lane, sharers int) (ctas int, err error) {
	args := p2p.Args{Watch: s.watch, Records: s.records, Count: uint64(count), Action: action}
	args.LaneCount = uint32(copy(args.Lanes[:], lanes))
	launch := s.kernels.Launch(&args, s.ctas/sharers, s.threads)
	if hook := s.config.hooks.launch; hook == nil || hook(s, &args, &launch) {
		err = (*device.Stream)(s.stream).Launch(&launch)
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

// collect waits for the rank's launches, of which the last had so many CTAs and lanes. It resets the station for the next.
func (s *station) collect(ctx context.Context, ctas, lanes int) ([]laneReport, error) {
	limit := s.config.Timeout + stallLimit
	bounded, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	if err := s.stream.Sync(bounded); err != nil {
		if bounded.Err() != nil && ctx.Err() == nil {
			err = fmt.Errorf("its kernel had not ended after %v; a link is stalled, or other kernels fill the GPU", limit)
		}
		return nil, err
	}
	records := s.board.records[:ctas]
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
	verdict := device.ErrorWord(s.board.notice.Swap(0))
	if verdict == 0 {
		return reports, nil
	}
	reports[verdict.CTA()%lanes].fault = faultOf(verdict)
	return reports, (*device.Device)(s.device).Zero(s.watched)
}

func faultOf(verdict device.ErrorWord) string {
	switch verdict.Fault() {
	case device.FaultTimeout:
		return "timed out waiting for"
	case device.FaultFabric:
		return fmt.Sprintf("had a fabric error (report %#x) with", verdict.Detail())
	default:
		return fmt.Sprintf("gave up (verdict %#x) on", verdict)
	}
}
