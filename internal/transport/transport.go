// Package transport chooses how a group of ranks reach each other. Device attributes can be wrong, so a mode is
// used only after data has crossed every link in it.
//
// A fabric fault can kill the CUDA context, so that transport is tried in a child process, which is this
// program or the weft command, started with WEFT_FABRIC_PROBE set. This package's init does the work there and exits.
package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/job/agree"
	"github.com/weft-gpu/weft/internal/transport/links"
)

// Choice is the mode that Open chose, and the better modes that it could not use.
type Choice struct {
	Mode    device.Mode
	Skipped []Skip
	Findings
	// Warnings has a line for each thing that the user can change to get a better mode.
	Warnings []string
}

// Findings is what the check of a mode shows, besides that it works.
type Findings struct {
	links.Sums
	Times
}

// Skip is a mode that the ranks cannot use. It also rules out every mode that includes it.
type Skip struct {
	Mode   device.Mode
	Reason string // one line
}

// NarrowSums reports whether the ranks have a switch that adds 16-bit floats, and it failed to do that in float32.
func (c Choice) NarrowSums() bool {
	return c.Mode.Transport == device.Mapped && c.Mode.Multicast && !c.WideSums
}

// Reasons has a line for each better mode or capability that is not in use.
func (c Choice) Reasons() (lines []string) {
	for _, skip := range c.Skipped {
		lines = append(lines, skip.String())
	}
	if c.NarrowSums() {
		lines = append(lines, "multimem for sums of 16-bit floats: the switch did not add them in float32")
	}
	for _, t := range []device.DType{device.Float32, device.Float16, device.BFloat16} {
		if c.Flushed.Has(t) {
			lines = append(lines, fmt.Sprintf("multimem for sums of %v: the switch did not keep subnormals", t))
		}
	}
	return lines
}

func (s Skip) String() string { return s.Mode.String() + ": " + s.Reason }

// Open returns a fresh heap, with a rank per device, of the best mode that works on all of them: fabric with
// the capabilities that pass, unless it is slower than mapped; mapped with multicast; mapped; or mapped through host memory. If
// forced is not zero, only that transport's modes are tried. The error matches device.ErrUnavailable if none works.
//
// On a machine with several GPUs, the first Open with a device waits for the GPU's running kernels to end.
func Open(ctx context.Context, devices []*device.Device, forced device.Transport) (*device.Heap, Choice, error) {
	return processChecks.open(ctx, devices, forced)
}

// candidates are the ranks to choose a mode for. They are all in this process, or each in its own.
type candidates interface {
	// claim returns an error unless the GPUs report that they support a mode.
	claim(ctx context.Context, mode device.Mode) error
	// verify returns nil if data crosses every link in a mode that they claim.
	verify(ctx context.Context, mode device.Mode) (Findings, error)
	newHeap(ctx context.Context, mode device.Mode) (*device.Heap, error)
}

// localRanks are all in this process.
type localRanks struct {
	checks  *checkCache
	devices []*device.Device
}

func (r localRanks) claim(_ context.Context, mode device.Mode) error {
	return device.CheckMode(r.devices, mode)
}

func (r localRanks) verify(ctx context.Context, mode device.Mode) (Findings, error) {
	return r.checks.check(ctx, r.devices, mode)
}

func (r localRanks) newHeap(ctx context.Context, mode device.Mode) (*device.Heap, error) {
	return device.NewHeap(ctx, r.devices, mode)
}

// search is one call of Open or OpenShared.
type search struct {
	ranks   candidates
	skipped []Skip
	failure error    // of the latest mode that was skipped
	found   Findings // of the latest mode that worked
}

func (c *checkCache) open(ctx context.Context, devices []*device.Device, forced device.Transport) (*device.Heap, Choice, error) {
	if err := checkRequest(ctx, devices, forced); err != nil {
		return nil, Choice{}, err
	}
	if err := loadEarly(ctx, devices); err != nil {
		return nil, Choice{}, err
	}
	return choose(ctx, localRanks{c, devices}, devices[0].Info().GPU, forced)
}

func choose(ctx context.Context, ranks candidates, gpu bool, forced device.Transport) (*device.Heap, Choice, error) {
	if !gpu {
		mode := device.Mode{Transport: cmp.Or(forced, device.CPU), Multicast: true, Counted: true}
		heap, err := ranks.newHeap(ctx, mode)
		if err != nil {
			return nil, Choice{}, err
		}
		return heap, Choice{Mode: mode}, nil
	}
	s := &search{ranks: ranks}
	var heap *device.Heap
	if forced != device.Mapped {
		heap = s.fabric(ctx)
	}
	if heap != nil && forced != device.Fabric && s.found.FabricIsSlower() {
		var err error
		if heap, err = s.preferMapped(ctx, heap); err != nil {
			return nil, Choice{}, err
		}
	}
	if heap == nil && forced != device.Fabric {
		heap = s.first(ctx, device.Mode{Transport: device.Mapped, Multicast: true}, device.Mode{Transport: device.Mapped},
			device.Mode{Transport: device.Mapped, Host: true})
	}
	switch {
	case heap != nil:
		return heap, Choice{Mode: heap.Endpoints().Mode, Skipped: s.skipped, Findings: s.found}, nil
	case agree.Interrupted(s.failure):
		return nil, Choice{}, s.failure
	case ctx.Err() != nil:
		return nil, Choice{}, ctx.Err()
	default:
		return nil, Choice{Skipped: s.skipped}, s.refusal()
	}
}

// checkRequest returns the errors that no choice of mode would avoid.
func checkRequest(ctx context.Context, devices []*device.Device, forced device.Transport) error {
	switch {
	case ctx == nil:
		return errors.New("ctx is nil")
	case len(devices) == 0:
		return errors.New("devices is empty")
	}
	if err := device.CheckRanks(devices, cmp.Or(forced, devices[0].Plain())); err != nil {
		return err
	}
	_, err := device.SetupTimeout()
	return err
}

// loadEarly loads the link check even if these ranks do not need it. Loading waits for running kernels,
// and when a later group needs it on one of these devices, this group's kernels may be waiting for the caller.
func loadEarly(ctx context.Context, devices []*device.Device) error {
	if !devices[0].Info().GPU {
		return nil
	}
	visible, err := device.GPUs()
	if err != nil || len(visible) < 2 {
		return err
	}
	for _, d := range devices {
		if _, err := links.Load(ctx, d, device.Mapped); err != nil {
			return err
		}
	}
	return nil
}

// fabric first tries all the claimed capabilities together, so that a healthy machine needs only one child process.
func (s *search) fabric(ctx context.Context) *device.Heap {
	plain := device.Mode{Transport: device.Fabric}
	counted := device.Mode{Transport: device.Fabric, Counted: true}
	multicast := device.Mode{Transport: device.Fabric, Multicast: true}
	if !s.claims(ctx, plain) {
		return nil
	}
	best := device.Mode{Transport: device.Fabric, Multicast: s.claims(ctx, multicast), Counted: s.claims(ctx, counted)}
	if heap := s.first(ctx, best); heap != nil || best == plain || agree.Interrupted(s.failure) {
		return heap
	}
	if _, err := s.ranks.verify(ctx, plain); err != nil {
		s.skip(plain, err)
		return nil
	}
	if best.Multicast && best.Counted {
		return s.first(ctx, counted, multicast, plain)
	}
	return s.first(ctx, plain)
}

// preferMapped gives up a heap of fabric for one of mapped, if that works on all ranks too.
func (s *search) preferMapped(ctx context.Context, fabric *device.Heap) (*device.Heap, error) {
	times := s.found.Times
	mapped := s.first(ctx, device.Mode{Transport: device.Mapped, Multicast: true}, device.Mode{Transport: device.Mapped})
	switch {
	case agree.Interrupted(s.failure):
		return nil, errors.Join(s.failure, fabric.Close())
	case mapped == nil:
		return fabric, nil
	}
	if err := fabric.Close(); err != nil {
		return nil, errors.Join(err, mapped.Close())
	}
	s.found.Times = times
	s.skip(device.Mode{Transport: device.Fabric}, fmt.Errorf("it is slower: %s", times.Describe()))
	return mapped, nil
}

// first returns a heap of the first of some modes that works, or nil.
func (s *search) first(ctx context.Context, modes ...device.Mode) *device.Heap {
	for _, mode := range modes {
		if !s.claims(ctx, mode) {
			continue
		}
		var heap *device.Heap
		found, err := s.ranks.verify(ctx, mode)
		if err == nil {
			heap, err = s.ranks.newHeap(ctx, mode)
		}
		if err == nil {
			s.found = found
			return heap
		}
		s.skip(mode, err)
	}
	return nil
}

func (s *search) claims(ctx context.Context, mode device.Mode) bool {
	if agree.Interrupted(s.failure) {
		return false // The ranks are out of step, and the search is over.
	}
	err := s.ranks.claim(ctx, mode)
	if err != nil {
		s.skip(mode, err)
	}
	return err == nil
}

func (s *search) skip(mode device.Mode, err error) {
	reason := strings.Replace(err.Error(), device.ErrUnavailable.Error()+": ", "", 1)
	s.skipped, s.failure = append(s.skipped, Skip{mode, strings.ReplaceAll(reason, "\n", "; ")}), err
}

// refusal explains, for each transport that was tried, why even its plain mode failed.
func (s *search) refusal() error {
	var reasons []string
	for _, skip := range s.skipped {
		if !skip.Mode.Multicast && !skip.Mode.Counted {
			reasons = append(reasons, fmt.Sprintf("cannot use the %v transport: %s", skip.Mode, skip.Reason))
		}
	}
	return &unavailableError{text: strings.Join(reasons, "; "), cause: s.failure}
}

type unavailableError struct {
	text  string
	cause error
}

func (e *unavailableError) Error() string   { return e.text }
func (e *unavailableError) Unwrap() []error { return []error{device.ErrUnavailable, e.cause} }
