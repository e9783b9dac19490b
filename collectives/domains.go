package collectives

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/collectives/internal/multinode"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/job/agree"
	"github.com/weft-gpu/weft/internal/job/peers"
	"github.com/weft-gpu/weft/internal/job/rendezvous"
	"github.com/weft-gpu/weft/internal/transport"
)

// WithDomainSize makes [Join] treat each run of n consecutive ranks as an NVLink domain of its own, even where
// more ranks could share memory. NCCL then crosses between them: see docs/domains.md. Split and Shrink apply it
// to their own numbering. [NewLocal] refuses a size that would divide its ranks.
func WithDomainSize(n int) Option {
	return optionFunc(func(s *settings) error {
		if n < 1 {
			return fmt.Errorf("WithDomainSize(%d): want 1 or more", n)
		}
		s.domainSize = n
		return nil
	})
}

// errSpans refuses what needs a single domain.
func errSpans(why string) error {
	return fmt.Errorf("%w: %s, and the ranks are in several: Split by TransportInfo's Domains first", device.ErrUnavailable, why)
}

// domain is the ranks that share memory with this one, as a group of their own.
type domain struct {
	*rendezvous.Group
	// ranks has each member's number in the communicator.
	ranks []int
	// whole is the communicator's group.
	whole *rendezvous.Group
}

// Exchange reports absent ranks only once the link has heard why they left.
func (d *domain) Exchange(ctx context.Context, topic string, own peers.Message) ([]peers.Message, error) {
	messages, err := d.Group.Exchange(ctx, topic, own)
	if isAbsence(err) {
		d.whole.CatchUp(ctx)
	}
	return messages, err
}

func pick[T any](all []T, indices []int) []T {
	picked := make([]T, len(indices))
	for i, index := range indices {
		picked[i] = all[index]
	}
	return picked
}

// findDomains gives the link its domain. together says that the ranks are known to share memory.
func (f *formation) findDomains(together bool) (err error) {
	l := f.link
	lowest := make([]int, l.Size())
	if !together {
		if lowest, err = transport.Domains(f.ctx, f.device, l); err != nil {
			return err
		}
	}
	if f.hostsOf != nil {
		lowest = f.hostsOf(f.parentRanks)
	}
	domains := divide(lowest, f.domainSize)
	for _, ranks := range domains {
		if len(ranks) > engine.MaxRanks {
			return fmt.Errorf("%d ranks in one domain: want at most %d, or divide them with WithDomainSize", len(ranks), engine.MaxRanks)
		}
	}
	if l.enterDomain(domains); !l.spans() {
		return nil
	}
	return multinode.CheckChoice(f.defaults)
}

func (l *link) enterDomain(domains [][]int) {
	own := domains[slices.IndexFunc(domains, func(ranks []int) bool { return slices.Contains(ranks, l.Rank()) })]
	l.domains, l.domain = domains, &domain{Group: l.Group, ranks: own, whole: l.Group}
	if l.spans() {
		l.domain.Group = l.Section(fmt.Sprint("domain ", own[0]), own)
	}
}

// divide lists the ranks that have the same label and, unless size is 0, lie in the same run of that many.
func divide(labels []int, size int) (domains [][]int) {
	indices := map[[2]int]int{}
	for rank, label := range labels {
		key := [2]int{label}
		if size > 0 {
			key[1] = rank / size
		}
		if _, known := indices[key]; !known {
			indices[key], domains = len(domains), append(domains, nil)
		}
		domains[indices[key]] = append(domains[indices[key]], rank)
	}
	return domains
}

func (l *link) spans() bool { return len(l.domains) > 1 }

// leaveDomain does nothing where the domain is the link's own group.
func (l *link) leaveDomain() error {
	if l.domain == nil || l.domain.Group == l.Group {
		return nil
	}
	return l.domain.Close()
}

// connect readies a rank whose team is made for calls that cross domains.
func (f *formation) connect(c *Comm, cards []card) error {
	g, l := c.group, f.link
	rank, err := multinode.New(f.ctx, multinode.Config{
		Device: c.device, Transport: g.choice.Mode.Transport, Engine: c.engine, Domains: l.domains, Rank: c.rank,
		CTAs: c.MaxCTAs(), SharedBytes: g.members[c.rank].Kernels.SharedBytes(), FirstCall: f.FirstCall,
	})
	if err != nil {
		return err
	}
	c.span = newSpan(c, l, rank)
	gpus := map[string]bool{}
	for _, card := range cards {
		gpus[card.Info.ID] = true
	}
	dial := f.dial
	if dial == nil {
		dial = multinode.DialNCCL
	}
	// A rank runs one kernel at a time, so the net's take the CTAs that it has reserved.
	net, err := dial(f.ctx, multinode.Seat{
		Device: c.device, Rank: c.rank, Ranks: c.Size(), CTAs: c.MaxCTAs(), SharedGPU: len(gpus) < len(cards),
		Share: func(own []byte) ([]byte, error) {
			all, err := agree.Gather(f.ctx, l, "starting NCCL", own, nil)
			if err != nil {
				return nil, err
			}
			return all[0], nil
		},
	})
	if err != nil {
		return fmt.Errorf("the ranks are in %d NVLink domains: %w", len(l.domains), err)
	}
	return rank.Connect(f.ctx, net)
}

// inEveryDomain makes a step that each domain's heap has taken fail on all ranks if it failed on one.
func (c *Comm) inEveryDomain(ctx context.Context, made *device.Buffer, err error) error {
	if c.span == nil || isAbsence(err) {
		return err
	}
	agreed := agree.On(ctx, c.group.link, "the outcome in each domain", err)
	if err != nil && !agree.Interrupted(agreed) {
		return err // It names its rank already.
	}
	if agreed != nil && err == nil {
		agreed, *made = errors.Join(agreed, engine.FreeIfOpen(*made)), device.Buffer{}
	}
	return agreed
}

// domains lists the ranks of each, if there are several.
func (g *group) domains() (domains [][]int) {
	if g.link == nil || !g.link.spans() {
		return nil
	}
	for _, ranks := range g.link.domains {
		domains = append(domains, slices.Clone(ranks))
	}
	return domains
}
