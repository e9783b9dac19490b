package engine

import (
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/tuning"
)

// tiles are the sizes that are tried besides an algorithm's default, in TileUnits.
var tiles = [...]uint8{0, 2, 4, 8, 16, 48}

// ctaSteps is how many times the CTAs that a call would take are halved.
const ctaSteps = 2

// Typical returns the call that stands for a case, with at most so many bytes in its longer buffer, unless
// that leaves a rank less than a unit.
func Typical(c tuning.Case, bytes int64, ranks, channels int) Descriptor {
	d := Descriptor{Collective: c.Collective, DType: device.Float32, Choice: Choice{Channels: channels}}
	switch c.Elements {
	case tuning.Copy:
	case tuning.Sum32:
		d.Op = Sum
	case tuning.Sum16:
		d.DType, d.Op = device.BFloat16, Sum
	case tuning.General32:
		d.Op = Max
	case tuning.General64:
		d.DType, d.Op = device.Float64, Sum
	}
	d.Count = max(1, bytes/Parts(c.Collective, ranks)/unitBytes) * unitBytes / int64(d.DType.Size())
	if c.Buffers == tuning.Symmetric {
		d.Src.Allocation, d.Dst.Allocation = 2, 3
	}
	return d
}

// Parts returns how many times a collective's longer buffer holds its count.
func Parts(c plan.Collective, ranks int) int64 {
	if c == plan.AllReduce || c.Rooted() {
		return 1
	}
	return int64(ranks)
}

func (c Choice) public() tuning.Choice {
	return tuning.Choice{Algorithm: c.Algorithm, Protocol: tuning.Protocol(c.Protocol), CTAs: c.Channels, TileBytes: int(c.Tile) * TileUnit}
}

// Untuned returns the choice that a call gets without a table.
func (t *Team) Untuned(d Descriptor) tuning.Choice {
	_, _ = d.choose(&t.machine)
	return d.public()
}

// Candidates lists the choices that can serve a call, leaving out those that launch as an earlier one does.
func (t *Team) Candidates(d Descriptor) (all []tuning.Candidate) {
	type launch struct {
		variant
		geometry
	}
	seen := map[launch]bool{}
	for d.Algorithm = plan.OneShot; d.Algorithm <= plan.Hierarchical; d.Algorithm++ {
		for d.Protocol = Packet; d.Protocol <= Bulk; d.Protocol++ {
			call := Call{Descriptor: d}
			if t.Ranks[0].Route(&call) != nil {
				continue
			}
			mail := t.layout.mailOf(&call)
			taken := int(t.geometry(&call, mail).channels)
			for step := 0; step <= ctaSteps && call.Channels > 0; step++ {
				for _, call.Tile = range tiles {
					if l := (launch{variant{call.form, call.Protocol, false}, t.geometry(&call, mail)}); !seen[l] {
						seen[l] = true
						all = append(all, tuning.Candidate{Choice: call.public()})
					}
				}
				for call.Channels /= 2; call.Channels >= taken; {
					call.Channels /= 2
				}
			}
		}
	}
	return all
}

// GroupSize returns the ranks in each group, or 0.
func (t *Team) GroupSize() int { return t.machine.GroupSize }
