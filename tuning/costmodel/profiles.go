package costmodel

import (
	"fmt"
	"strings"
)

//go:generate go run ../../collectives/internal/fit shared ../../collectives/internal/fit/testdata/shared.csv.gz profile_shared.go
//go:generate go run ../../collectives/internal/fit cpu ../../collectives/internal/fit/testdata/cpu.csv.gz profile_cpu.go

// published is a machine as others have measured it. Weft has not run on any of these.
type published struct {
	name  string
	ranks int
	// packetCall is a small one-shot call, and bulkCall a small direct two-shot one, in microseconds.
	packetCall, bulkCall float64
	// ctaRate is what one CTA puts on the link, in GiB/s. The others are in GB/s.
	ctaRate, linkRate, switchRate float64
	counts                        bool
}

// packetHop is NCCL 2.30's tuning constant for a step over NVLink with flags in the data, in microseconds.
const packetHop = 0.6

// issue is near what each peer adds to a packet call in the shared profile, in microseconds.
const issue = 0.01

// messageBytes assumes a unit of NVLink's framing on each side of a control message's one.
const messageBytes = 48

// No timing of CFT has been published, so its costs follow from the crossings that it takes.
func (m published) profile() Profile {
	const gibi = 1.073741824
	ctaRate := 2 * m.ctaRate * gibi // A CTA reads each byte that it sends.
	launch := m.packetCall - packetHop
	packet := Costs{Launch: launch, Exchange: packetHop, CTARate: ctaRate}
	bulk := Costs{Launch: launch, Exchange: (m.bulkCall - launch) / 2, CTARate: ctaRate}
	packet.Round, bulk.Round = packet.Exchange, bulk.Exchange
	p := Profile{
		Name: m.name, Basis: "derived from figures published for other libraries, and never measured with Weft", Ranks: m.ranks,
		Specialised: packet, Direct: bulk, Packet: packet, Counted: bulk, Bulk: bulk,
		RoundTrip: 2 * packetHop, Issue: issue, MessageBytes: messageBytes,
		LinkRate: m.linkRate, SwitchRate: m.switchRate, Counts: m.counts,
	}
	for c := range p.Margin {
		p.Margin[c] = 0.05
	}
	return p
}

// Profiles returns the machines that the cost model knows. docs/tuning.md gives the source of each figure.
func Profiles() []Profile {
	return []Profile{
		published{name: "a100", ranks: 8, packetCall: 4.5, bulkCall: 7.8, ctaRate: 65, linkRate: 244}.profile(),
		published{name: "h100", ranks: 8, packetCall: 4.5, bulkCall: 7.8, ctaRate: 65, linkRate: 366, switchRate: 307}.profile(),
		published{name: "b200", ranks: 8, packetCall: 8.5, bulkCall: 13, ctaRate: 55, linkRate: 682, switchRate: 542, counts: true}.profile(),
		published{name: "nvl72", ranks: 72, packetCall: 8.5, bulkCall: 13, ctaRate: 55, linkRate: 682, switchRate: 430, counts: true}.profile(),
		OverPCIe(),
		sharedProfile,
		cpuProfile,
	}
}

// ProfileNamed returns one of [Profiles]. It ignores case.
func ProfileNamed(name string) (Profile, error) {
	var names []string
	for _, p := range Profiles() {
		if strings.EqualFold(name, p.Name) {
			return p, nil
		}
		names = append(names, p.Name)
	}
	return Profile{}, fmt.Errorf("unknown machine %.64q: want one of %s", name, strings.Join(names, ", "))
}

// ProfileFor returns the profile nearest to so many GPUs of a compute capability, such as 90, or 0 for cpu.
func ProfileFor(arch, gpus int) Profile {
	name := "nvl72"
	switch {
	case arch == 0:
		return cpuProfile
	case gpus == 1:
		return sharedProfile
	case arch < 90 || arch >= 120:
		name = "a100"
	case arch < 100:
		name = "h100"
	case gpus <= 8:
		name = "b200"
	}
	p, _ := ProfileNamed(name)
	return p
}
