package tuning

import (
	"fmt"
	"strings"
)

// published is a machine as others have measured it. Weft has not run on any of these.
type published struct {
	name  string
	ranks int
	// packetCall is a small one-shot call, and bulkCall a small direct two-shot one, in microseconds.
	packetCall, bulkCall float64
	// The rates are in GB/s. ctaRate is the bytes that one CTA puts on the link.
	ctaRate, linkRate, switchRate float64
	counts                        bool
}

// NCCL 2.30's tuning constants for one step over NVLink, in microseconds: with flags in the data, and with a fence.
const packetHop, bulkHop = 0.6, 3.4

func (m published) profile() Profile {
	const gibi = 1.073741824
	// A CTA that sends a byte also reads it, and reads and writes one that it receives.
	ctaRate := 2 * m.ctaRate * gibi
	packet := Costs{Launch: m.packetCall - packetHop, Exchange: packetHop, CTARate: ctaRate}
	bulk := Costs{Launch: m.bulkCall - 2*bulkHop, Exchange: bulkHop, CTARate: ctaRate}
	counted := bulk
	if m.counts { // The signal then travels with the data, as a packet's does.
		counted.Launch, counted.Exchange = m.bulkCall-2*bulkHop+bulkHop-packetHop, packetHop
	}
	p := Profile{
		Name: m.name, Basis: "derived from figures published for other libraries, and never measured with Weft", Ranks: m.ranks,
		WrittenOut: packet, Packet: packet, Counted: counted, Bulk: bulk,
		LinkRate: m.linkRate, SwitchRate: m.switchRate, Counts: m.counts, Doubt: 0.05,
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
	case arch < 90 || arch >= 120: // The latter have no NVLink, so the slowest is the nearest.
		name = "a100"
	case arch < 100:
		name = "h100"
	case gpus <= 8:
		name = "b200"
	}
	p, _ := ProfileNamed(name)
	return p
}
