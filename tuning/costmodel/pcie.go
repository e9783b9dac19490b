package costmodel

import (
	"slices"

	"github.com/weft-gpu/weft/collectives/plan"
)

// OverPCIe returns the profile of GPUs whose links have no atomics.
// It has NCCL's tuning constants for PCIe 4.0 x16: 24 GB/s, and a step of 1 us by packets or 5.7 us fenced.
func OverPCIe() Profile {
	p := published{name: "pcie", ranks: 8, packetCall: 4.9, bulkCall: 15.7, ctaRate: 65, linkRate: 24}.profile()
	p.PCIe = true
	return p
}

// PCIeLoad returns a plan's Work.Link on a PCIe machine whose links are known, in package topology's terms. What
// NVLink bridges carry is free beside PCIe, and the ranks of a group that has none share one link to the rest.
func PCIeLoad(p *plan.Plan, links [][]float64) int {
	size := max(1, p.Machine.GroupSize)
	ranks, groups := make([]plan.Load, p.Ranks), make([]plan.Load, p.Ranks)
	bridges, slow := false, false
	for a, row := range links {
		for b, quality := range row {
			bridges, slow = bridges || a != b && quality >= 1, slow || a != b && quality < 1
		}
	}
	cross := func(from, to int) {
		if from == to || slow && links[from][to] >= 1 {
			return
		}
		ranks[from].Sent++
		ranks[to].Received++
		if from/size != to/size && !bridges {
			groups[from/size].Sent++
			groups[to/size].Received++
		}
	}
	for rank, schedule := range p.Schedules {
		for _, step := range schedule.Steps {
			for _, move := range step.Moves {
				for _, from := range move.Sources {
					for peer, n := p.Reach(rank, from); n > 0; peer, n = peer+1, n-1 {
						cross(peer, rank)
					}
				}
				for _, to := range move.Destinations {
					for peer, n := p.Reach(rank, to); n > 0; peer, n = peer+1, n-1 {
						cross(rank, peer)
					}
				}
			}
		}
	}
	most := 0
	for _, load := range slices.Concat(ranks, groups) {
		most = max(most, load.Sent, load.Received)
	}
	return most
}
