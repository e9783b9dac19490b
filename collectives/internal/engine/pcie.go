package engine

import "github.com/weft-gpu/weft/collectives/plan"

// The size rule for ranks that meet in host memory, where a byte crosses the link once to be sent and again to be read.
const (
	// Polling a packet crosses the link too, so packets serve only calls that send up to this much.
	hostPacketLimit = 96 << 10
	// Past this much, one shot costs more in bytes than it saves in steps.
	hostOneShotLimit = 48 << 10
	// Two ranks move as much in two shots as in one, but the middle step reads and writes at once. That pays from here on.
	hostDuplexFrom = 1 << 20
	// A CTA writes in some steps and reads in others, so both directions stay busy only if the CTAs are out of step.
	// That takes several rounds, and so no more CTAs and bytes a step than cover the link's latency.
	hostCTAsPerLink, hostLeastCTAs = 32, 4
	hostStepBytes                  = 32 << 10
)

// applyHostRule fills in what a call that moves data has left open.
func (d *Descriptor) applyHostRule(m *Machine) {
	if d.Algorithm == 0 {
		switch d.Algorithm = plan.OneShot; {
		case m.Ranks == 2 && d.Collective == plan.AllReduce && d.countBytes() >= hostDuplexFrom:
			d.Algorithm = plan.TwoShot
		case m.Ranks <= 2 || !plan.Serves(plan.Ring, d.Collective) || d.sent(m, plan.OneShot) <= hostOneShotLimit:
		case d.Collective.Rooted() && d.mayChoose(m, plan.Ring):
			d.Algorithm = plan.Ring
		default:
			d.Algorithm = plan.TwoShot
		}
	}
	if d.Protocol != 0 {
		return
	}
	if d.Protocol = Packet; m.Ranks > 1 && d.sent(m, d.Algorithm) <= hostPacketLimit && !m.multimemIn(d.Algorithm) {
		return
	}
	if d.Protocol = Bulk; m.Ranks == 1 || d.Fusion != 0 || d.Grouped {
		return
	}
	d.Channels = min(d.Channels, max(hostLeastCTAs, hostCTAsPerLink/m.Sharing))
	if d.Tile == 0 {
		peers := m.Ranks - 1
		if hops(d.Algorithm) {
			peers = 1
		}
		d.Tile = uint8(max(1, (hostStepBytes/TileUnit+peers-1)/peers))
	}
}
