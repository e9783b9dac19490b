package engine

import (
	"slices"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/tuning"
)

// tiles are the sizes that are tried, in TileUnits. The first is the algorithm's default.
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
	if c.Buffers == tuning.Symmetric {
		d.Src.Allocation, d.Dst.Allocation = 2, 3
	}
	return d.Resized(bytes, ranks)
}

// Resized returns the call with so many bytes in its longer buffer, rounded as [Typical] does.
func (d Descriptor) Resized(bytes int64, ranks int) Descriptor {
	d.Count = max(1, bytes/int64(d.Collective.Parts(ranks))/unitBytes) * unitBytes / int64(d.DType.Size())
	return d
}

func (d *Descriptor) elements() tuning.Elements {
	switch lean := d.Op == Sum || d.Op == Avg; {
	case d.Op == 0:
		return tuning.Copy
	case lean && d.DType == device.Float32:
		return tuning.Sum32
	case lean && (d.DType == device.Float16 || d.DType == device.BFloat16):
		return tuning.Sum16
	case d.DType.Size() == 8:
		return tuning.General64
	default:
		return tuning.General32
	}
}

func (d *Descriptor) buffers(m *Machine) tuning.Buffers {
	shot := plan.OneShot
	if d.Collective == plan.AllReduce { // Its direct one-shot cannot be in place.
		shot = plan.TwoShot
	}
	if d.canGoDirect(m, shot, Bulk) {
		return tuning.Symmetric
	}
	return tuning.Plain
}

// Public returns the choice as package tuning has it.
func (c Choice) Public() tuning.Choice {
	return tuning.Choice{Algorithm: c.Algorithm, Protocol: tuning.Protocol(c.Protocol), CTAs: c.Channels, TileBytes: int(c.Tile) * TileUnit}
}

// Force makes a call take a choice. A tile that the call names already stays.
func (c *Choice) Force(to tuning.Choice) {
	c.Algorithm, c.Protocol, c.Channels = to.Algorithm, Protocol(to.Protocol), to.CTAs
	if c.Tile == 0 {
		c.Tile = uint8(to.TileBytes / TileUnit)
	}
}

// Candidates lists the choices that can serve a call, each plan's defaults first. It leaves out those that
// launch as an earlier one does.
func (e *Estimator) Candidates(d Descriptor) (all []tuning.Candidate) {
	for _, r := range e.routes[d.Collective] {
		d.Algorithm, d.Protocol = r.algorithm, r.protocol
		if d.checkForced(&e.team.machine) != nil || hops(d.Algorithm) && !d.survivesHops() {
			continue
		}
		e.vary(d, func(c tuning.Candidate) { all = append(all, c) })
	}
	return all
}

// Choosable is Candidates without those that the call gets only by forcing them.
func (e *Estimator) Choosable(d Descriptor) []tuning.Candidate {
	return slices.DeleteFunc(e.Candidates(d), func(c tuning.Candidate) bool { return !d.mayChoose(&e.team.machine, c.Algorithm) })
}

// vary visits the distinct launches of a call's plan. It allocates nothing.
func (e *Estimator) vary(d Descriptor, visit func(tuning.Candidate)) {
	call, work := e.route(d)
	mail := e.team.layout.mailOf(&call)
	var seen [len(tiles) * (ctaSteps + 1)]geometry
	distinct := 0
	for step := 0; step <= ctaSteps && call.Channels > 0; step++ {
		call.Tile = d.Tile
		widest := e.team.geometry(&call, mail)
		for i, tile := range tiles {
			g := widest
			if i > 0 {
				if call.Tile = tile; d.Tile != 0 || widest.rounds == 1 && int64(tile)*TileUnit >= widest.pieceBytes {
					break
				}
				g = e.team.geometry(&call, mail)
			}
			if !slices.Contains(seen[:distinct], g) {
				seen[distinct], distinct = g, distinct+1
				visit(tuning.Candidate{Choice: call.Public(), Predicted: e.predict(&call, work, &g)})
			}
		}
		for call.Channels /= 2; int64(call.Channels) >= widest.channels; {
			call.Channels /= 2
		}
	}
}
