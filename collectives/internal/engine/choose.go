package engine

import "github.com/weft-gpu/weft/collectives/plan"

// The size rule, in bytes that one CTA sends. Packets save a fence and a signal, and cost a third more
// traffic, so they win while latency dominates. The limits are the crossovers measured with 2, 4 and 8
// ranks sharing a Hopper GPU.
const (
	oneShotLimit      = 32 << 10
	packetLimitDirect = 56 << 10
	packetLimitMail   = 80 << 10
	// Past this many bytes from all CTAs together, packets take more than one round.
	packetLimitRank = 4 << 20
)

// LiveCounters is the most counters that hardware which counts bytes prefers a rank to use at once.
const LiveCounters = 32

// canReach reports whether the buffers that a direct plan would touch at the peers are symmetric,
// and their slices aligned as transfers require.
func (d *Descriptor) canReach() bool {
	switch d.Collective {
	case plan.AllGather:
		return d.Dst.reachable() && d.countBytes()%unitBytes == 0
	case plan.ReduceScatter:
		return d.Src.reachable() && d.countBytes()%unitBytes == 0
	default:
		return d.Src.reachable() && d.Dst.reachable()
	}
}

// choose fills in what the caller left open, and reports whether the plan is to be direct.
// It uses nothing that ranks do not compare, so ranks that agree choose alike.
func (d *Descriptor) choose(ranks int, hardwareCounts bool) (direct bool) {
	channels := int64(d.Channels)
	sent := d.countBytes() * int64(ranks-1)
	packetLimit := min(channels*packetLimitMail, packetLimitRank)
	if d.canReach() && (d.Algorithm == 0 || plan.CanBeDirect(d.Collective, d.Algorithm)) {
		packetLimit = min(channels*packetLimitDirect, packetLimitRank)
	}
	if d.Algorithm == 0 {
		d.Algorithm = plan.OneShot
		// Two ranks send as much in one shot as in two, so only going direct is a reason for the second.
		goesDirect := d.canReach() && (d.Protocol == Bulk || d.Protocol == 0 && sent > packetLimit)
		if d.Collective == plan.AllReduce && (goesDirect || ranks > 2 && sent > channels*oneShotLimit) {
			d.Algorithm = plan.TwoShot
		}
	}
	if d.Collective == plan.AllReduce && d.Algorithm != plan.OneShot {
		sent = 2 * sent / int64(ranks)
	}
	direct = d.canReach() && plan.CanBeDirect(d.Collective, d.Algorithm)
	switch {
	case d.Protocol != 0:
	case ranks > 1 && sent <= packetLimit:
		d.Protocol = Packet
	case direct || hardwareCounts && d.Algorithm != plan.Ring && d.Channels*(ranks-1) > LiveCounters:
		d.Protocol = Bulk
	default:
		d.Protocol = Counted
	}
	return direct && d.Protocol == Bulk
}
