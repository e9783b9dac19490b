package collectives

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/job/agree"
	"github.com/weft-gpu/weft/internal/job/peers"
	"github.com/weft-gpu/weft/internal/job/rendezvous"
	"github.com/weft-gpu/weft/internal/sys/version"
	"github.com/weft-gpu/weft/internal/transport"
	"github.com/weft-gpu/weft/tuning"
)

// joinTimeout bounds a Join whose context has no deadline.
const joinTimeout = 5 * time.Minute

// Join makes this process's rank of a communicator whose other ranks are in other processes. All pass the same
// options, apart from the logger and the name, and run the same version of Weft; a difference is an [ErrMismatch] on every rank.
// Rank 0's tuning table steers them all. The checking model needs [NewLocal]. Ranks that cannot share memory are
// in different NVLink domains, each steered by its first rank's table, and NCCL crosses between them: see docs/domains.md.
//
// It blocks until every rank has joined, and then as NewLocal does. If ctx has no deadline it gives up after
// five minutes. Processes that share a GPU need MPS, or they take turns: see [TransportInfo].
func Join(ctx context.Context, dev *cftdev.Device, job Job, options ...Option) (*Comm, error) {
	c, err := join(ctx, (*device.Device)(dev), job, options)
	if err != nil {
		return nil, fmt.Errorf("Join: %w", err)
	}
	return c, nil
}

func join(ctx context.Context, d *device.Device, job Job, options []Option) (*Comm, error) {
	s, err := newSettings(options)
	if err = errors.Join(err, job.Err(), d.Check()); err != nil {
		return nil, err
	}
	if s.Machine.GroupSize == 0 && s.Machine.Links == nil {
		s.Machine.GroupSize = job.machine.GroupSize
	}
	if s.Machine.Links == nil {
		s.Machine.Links = job.machine.Links
	}
	if ctx == nil {
		return nil, errNoContext
	}
	if _, bounded := ctx.Deadline(); !bounded {
		var cancel func()
		ctx, cancel = context.WithTimeout(ctx, joinTimeout)
		defer cancel()
	}
	kernels, err := engine.KernelVersion()
	if err != nil {
		return nil, err
	}
	ctx = rendezvous.WarnOfWaits(ctx, s.logger)
	config := job.config
	config.Logger = s.logger
	config.Settings = []rendezvous.Setting{
		{Name: "Weft's version", Value: version.Module()}, {Name: "the kernels' version", Value: kernels}, {Name: "WithQuorum", Value: s.quorumText()},
	}
	processes, err := rendezvous.Join(ctx, config)
	if mismatch, ok := errors.AsType[*rendezvous.MismatchError](err); ok {
		return nil, s.describeFailure(&Error{Ranks: mismatch.Ranks, kind: ErrMismatch, detail: mismatch.Detail}, job.Rank())
	}
	if failure := absenceFromJoin(err, errors.Is(ctx.Err(), context.DeadlineExceeded)); failure != nil {
		return nil, s.describeFailure(failure, job.Rank())
	}
	if err != nil {
		return nil, err
	}
	c, err := s.form(ctx, processes, d, nil)
	if err != nil {
		return nil, errors.Join(err, processes.Close())
	}
	return c, nil
}

// absenceFromJoin returns nil unless err is a rendezvous that some ranks took no part in.
func absenceFromJoin(err error, overdue bool) *Error {
	absent, ok := errors.AsType[*peers.AbsentError](err)
	if !ok {
		return nil
	}
	kind := ErrAborted
	if errors.Is(err, rendezvous.ErrLost) {
		kind = ErrLost
	} else if overdue || errors.Is(err, context.DeadlineExceeded) {
		kind = ErrTimeout
	}
	return &Error{Ranks: absent.Ranks, kind: kind, cause: absent.Cause, detail: err.Error()}
}

// form makes this process's rank of a communicator of some processes, which then owns them. If it fails it tells
// the others why. inherited is the transport of a parent, or nil.
func (s *settings) form(ctx context.Context, processes *rendezvous.Group, d *device.Device, inherited *transport.Choice) (*Comm, error) {
	l := newLink(processes)
	ctx, done := bind(ctx, l.ctx)
	defer done()
	ctx, release, err := holdDevices(ctx, d)
	defer release()
	var g *group
	if err == nil {
		g, err = (&formation{settings: s, ctx: ctx, link: l, device: d}).run(inherited)
	}
	if err != nil {
		err = l.abandon(ctx, s, err)
		_ = l.leaveDomain() // It cannot fail.
		return nil, err
	}
	l.serve(g)
	g.open()
	return g.local[0], nil
}

// formation is one call of form. It is the team's engine.Bootstrap.
type formation struct {
	*settings
	ctx    context.Context
	link   *link
	device *device.Device
	heap   *device.Heap
}

// card is how a rank introduces itself.
type card struct {
	Info     device.Info
	MPS      bool
	Settings []string
}

func (f *formation) run(inherited *transport.Choice) (*group, error) {
	l, rank := f.link, f.link.Rank()
	cards, err := agree.Gather(f.ctx, l, "set-up", card{f.device.Info(), f.device.MPS(), f.compared()}, nil)
	if err != nil {
		return nil, err
	}
	if err := f.checkCards(cards); err != nil {
		return nil, err
	}
	if err := f.findDomains(inherited != nil); err != nil {
		return nil, err
	}
	choice, err := f.openHeap(inherited)
	if err != nil {
		return nil, err
	}
	members := make([]engine.Member, len(cards))
	for peer, c := range cards {
		members[peer].Info = c.Info
	}
	members[rank].Device = f.device
	var resident []int
	if members[rank].Kernels, err = engine.Load(f.ctx, f.device, choice.Mode.Transport); err == nil {
		resident, err = agree.Gather(f.ctx, l, "loading kernels", members[rank].Kernels.ResidentCTAs, nil)
	}
	if err != nil {
		return nil, errors.Join(err, f.heap.Close())
	}
	g, err := f.newGroup(members, l.domain.ranks, resident, f.heap, choice, f)
	if err != nil {
		return nil, err
	}
	if l.spans() {
		err = f.connect(g.local[0], cards)
	}
	if err == nil {
		// No rank may call before all have zeroed their scratch space.
		err = agree.On(f.ctx, l, "starting", nil)
	}
	if err != nil {
		return nil, errors.Join(err, g.local[0].release())
	}
	g.warnings = timeSlicing(cards)
	return g, nil
}

// compared has all that the processes must agree on.
func (f *formation) compared() []string {
	kind := "cpu"
	if f.device.Info().GPU {
		kind = "a GPU"
	}
	return append(f.fields(), "device "+kind, fmt.Sprint("Transport ", f.transport), fmt.Sprint("staging ", f.device.Staged(device.Mapped)))
}

func (f *formation) checkCards(cards []card) error {
	own := cards[f.link.Rank()].Settings
	if slices.ContainsFunc(cards, func(c card) bool { return len(c.Settings) != len(own) }) {
		return errors.New("ranks have different settings, so they were built from different sources")
	}
	for i := range own {
		values := make([]string, len(cards))
		for rank, c := range cards {
			values[rank] = c.Settings[i]
		}
		if e := differing(values, "set"); e != nil {
			return f.describeFailure(e, f.link.Rank())
		}
	}
	if f.Model != nil {
		return errors.New("WithModel: the checking model needs all ranks in one process")
	}
	return nil
}

func (f *formation) openHeap(inherited *transport.Choice) (choice transport.Choice, err error) {
	open := func(mode device.Mode) (*device.Heap, error) {
		return device.NewSharedHeap(f.ctx, f.device, mode, f.link.domain)
	}
	switch {
	case inherited != nil:
		f.heap, choice, err = inheritHeap(f.ctx, *inherited, open)
	case f.mode != nil:
		choice.Mode = *f.mode
		f.heap, err = open(choice.Mode)
	default:
		f.heap, choice, err = transport.OpenShared(f.ctx, f.device, f.transport, f.link.domain)
	}
	return choice, err
}

func (f *formation) Alloc(t device.DType, n int) (buffers []device.Buffer, err error) {
	buffers = make([]device.Buffer, f.link.domain.Size())
	buffers[f.link.domain.Rank()], err = f.heap.AllocShared(f.ctx, t, n)
	return buffers, err
}

// Table is that of the domain's first rank, whatever files the others have.
func (f *formation) Table(find func() (tuning.Found, error)) (found tuning.Found, err error) {
	var text []byte
	first := f.link.domain.ranks[0]
	if f.link.Rank() == first {
		if found, err = find(); err == nil && found.Table != nil {
			text, err = found.Table.Encode()
		}
		if err != nil {
			return found, err
		}
	}
	found.Table = nil
	all, err := agree.Gather(f.ctx, f.link, "finding a tuning table", found, nil)
	if err != nil {
		return found, err
	}
	// A large table fits in a message only as it is, and not encoded again.
	texts, err := f.link.Exchange(f.ctx, "sharing the tuning table", peers.Message{Data: text})
	if found = all[first]; err == nil && len(texts[first].Data) > 0 {
		found.Table, err = tuning.Decode(texts[first].Data)
	}
	return found, err
}

// timeSlicing has a warning for each GPU that processes share without MPS.
func timeSlicing(cards []card) (warnings []string) {
	for first, c := range cards {
		var ranks []int
		sliced := false
		for rank, other := range cards {
			if other.Info.ID == c.Info.ID {
				ranks, sliced = append(ranks, rank), sliced || !other.MPS
			}
		}
		if c.Info.GPU && sliced && len(ranks) > 1 && ranks[0] == first {
			warnings = append(warnings, fmt.Sprintf("%s share %s without MPS, so they are time-sliced and a call takes milliseconds: "+
				"give each a GPU, or start nvidia-cuda-mps-control -d first", rankList(ranks), strings.TrimPrefix(c.Info.ID, "cuda:")))
		}
	}
	return warnings
}
