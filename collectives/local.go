package collectives

import (
	"context"
	"errors"
	"fmt"
	"math/bits"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/transport"
)

const (
	// More CTAs than this add no bandwidth.
	maxDefaultCTAs = 64
	// A cpu rank runs all of its CTAs on one core.
	defaultHostCTAs = 1
)

// NewLocal makes a communicator whose ranks, up to 72, are all in this process: rank i runs on
// devices[i]. A device may repeat. The devices are all GPUs with peer access to each other, or all cpu.
//
// It blocks while the kernels are compiled, unless they are cached, and the first communicator on a
// device also waits for the device's running kernels to end. Each rank takes under 64 MiB of device
// memory, and needs a stream of its own.
//
// It looks for a tuning table in [github.com/weft-gpu/weft/tuning.Dir], and a damaged one is an
// error: see [Comm.TuningInfo].
//
// Between separate GPUs it first tries each link. On GPUs that may have the [Fabric] transport it also
// starts this program again as a child process, to try that safely: package initialisers may run there,
// but main does not. That can take a minute once per boot, and WithTransport([Mapped]) avoids it.
func NewLocal(ctx context.Context, devices []*cftdev.Device, options ...Option) ([]*Comm, error) {
	comms, err := newLocal(ctx, devices, options)
	if err != nil {
		return nil, fmt.Errorf("NewLocal: %w", err)
	}
	return comms, nil
}

func newLocal(ctx context.Context, public []*cftdev.Device, options []Option) ([]*Comm, error) {
	s, err := newSettings(options)
	if err != nil {
		return nil, err
	}
	if ctx == nil {
		return nil, errNoContext
	}
	devices, err := checkDevices(public)
	if err != nil {
		return nil, err
	}
	if err := s.checkModel(devices); err != nil {
		return nil, err
	}
	heap, choice, err := s.openHeap(ctx, devices)
	if err != nil {
		return nil, err
	}
	return s.newComms(ctx, devices, heap, choice)
}

// newComms makes a rank on each device. It takes over the heap, even if it fails.
func (s *settings) newComms(ctx context.Context, devices []*device.Device, heap *device.Heap, choice transport.Choice) ([]*Comm, error) {
	loaded, releases, err := s.loadAndReserve(ctx, devices, choice.Mode.Transport)
	if err != nil {
		return nil, errors.Join(err, heap.Close())
	}
	team, err := engine.NewTeam(heap, devices, loaded, s.Config, s.defaults)
	if err != nil {
		callAll(releases)
		return nil, err
	}
	g := newGroup(team, choice, *s)
	for rank, d := range devices {
		g.comms[rank] = &Comm{
			group: g, rank: rank, device: d, engine: team.Ranks[rank], defaults: s.defaults,
			releaseCTAs: releases[rank], done: make(chan struct{}),
		}
	}
	for _, c := range g.comms {
		c.closeWithDevice()
	}
	return append([]*Comm(nil), g.comms...), nil
}

// loadAndReserve loads each rank's kernels, settles the cap on CTAs, and reserves that many.
func (s *settings) loadAndReserve(ctx context.Context, devices []*device.Device, t device.Transport) (
	loaded []*engine.Kernels, releases []func(), err error,
) {
	loaded = make([]*engine.Kernels, len(devices))
	for rank, d := range devices {
		if loaded[rank], err = engine.Load(ctx, d, t); err != nil {
			return nil, nil, err
		}
	}
	if s.defaults.Channels == 0 {
		s.defaults.Channels = defaultCTAs(devices, loaded)
	}
	s.Channels = s.defaults.Channels
	releases, err = reserveCTAs(devices, loaded, s.Channels)
	return loaded, releases, err
}

func checkDevices(public []*cftdev.Device) ([]*device.Device, error) {
	if len(public) < 1 || len(public) > engine.MaxRanks {
		return nil, fmt.Errorf("devices has %d entries: want 1 to %d", len(public), engine.MaxRanks)
	}
	devices := make([]*device.Device, len(public))
	for rank, d := range public {
		devices[rank] = (*device.Device)(d)
		if err := devices[rank].Check(); err != nil {
			return nil, fmt.Errorf("devices[%d]: %w", rank, err)
		}
	}
	for _, d := range devices {
		if n := ranksOn(d, devices); d.Info().GPU && n > d.Queues() {
			return nil, fmt.Errorf("%d ranks share %s, which has %d hardware queues, and ranks that share a queue "+
				"deadlock: raise CUDA_DEVICE_MAX_CONNECTIONS (32 at most)", n, d.Info().ID, d.Queues())
		}
	}
	return devices, nil
}

func ranksOn(d *device.Device, devices []*device.Device) (n int) {
	for _, other := range devices {
		if d.Same(other) {
			n++
		}
	}
	return n
}

// defaultCTAs shares out at most half of each GPU's room, so that two communicators fit.
func defaultCTAs(devices []*device.Device, loaded []*engine.Kernels) int {
	if !devices[0].Info().GPU {
		return defaultHostCTAs
	}
	ctas := maxDefaultCTAs
	for rank, d := range devices {
		half := loaded[rank].ResidentCTAs / 2
		if half > maxDefaultCTAs {
			half = 1 << (bits.Len(uint(half)) - 1) // Powers of two divide the usual sizes evenly.
		}
		ctas = min(ctas, half/ranksOn(d, devices))
	}
	return max(ctas, 1)
}

func reserveCTAs(devices []*device.Device, loaded []*engine.Kernels, ctas int) (releases []func(), err error) {
	for rank, d := range devices {
		release, err := d.ReserveCTAs(ctas, loaded[rank].ResidentCTAs)
		if err != nil {
			callAll(releases)
			return nil, fmt.Errorf("rank %d: %w; close a communicator, or ask for fewer with WithMaxCTAs", rank, err)
		}
		releases = append(releases, release)
	}
	return releases, nil
}

func callAll(functions []func()) {
	for _, f := range functions {
		f()
	}
}
