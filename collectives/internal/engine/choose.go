package engine

import "github.com/weft-gpu/weft/collectives/plan"

// The size rule, in bytes that one rank sends. Packets save a fence and a signal, and cost a third
// more traffic and a load that is polled, so they win while latency dominates.
var (
	oneShotLimit      int64 = 256 << 10
	packetLimitDirect int64 = 1 << 20
	packetLimitMail   int64 = 4 << 20
)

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
func (d *Descriptor) choose(ranks int) (direct bool) {
	sent := d.countBytes() * int64(ranks-1)
	if d.Algorithm == 0 {
		d.Algorithm = plan.OneShot
		if d.Collective == plan.AllReduce && (sent > oneShotLimit || d.Protocol == Bulk && d.canReach()) {
			d.Algorithm = plan.TwoShot
		}
	}
	if d.Collective == plan.AllReduce && d.Algorithm != plan.OneShot {
		sent = 2 * sent / int64(ranks)
	}
	direct = d.canReach() && plan.CanBeDirect(d.Collective, d.Algorithm)
	switch {
	case d.Protocol != 0:
	case ranks == 1 || direct && sent > packetLimitDirect:
		d.Protocol = Bulk
	case sent > packetLimitMail:
		d.Protocol = Counted
	default:
		d.Protocol = Packet
	}
	return direct && d.Protocol == Bulk
}
