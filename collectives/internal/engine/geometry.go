package engine

import "github.com/weft-gpu/weft/collectives/plan"

const (
	// A launch takes another CTA, while its cap allows, for each this many blocks in its widest step.
	packetBlocksPerChannel = 4
	tileBlocksPerChannel   = 16
	// Slices that are not one rank's share start on cache lines.
	sliceAlignment = 128
)

// pipelinedPiece bounds what a ring or a tree moves in one step: enough to outweigh the step's signals, and
// little enough that the next rank finds it in the cache.
const pipelinedPiece = 96 << 10

const (
	warpThreads = 32
	// blockBytes is a unit for each lane of a warp.
	blockBytes = warpThreads * unitBytes
	// A kernel multiplies a piece's length by up to its number of warps, in 32 bits.
	maxPieceBytes = 1 << 26
)

// geometry is how a call's slices are dealt out: in each round, each channel takes one piece of every slice.
type geometry struct {
	messageBytes, sliceBytes int64
	pieceBytes, slotBytes    int64
	channels, rounds         int64
	// blocks is the number of warps that one piece can keep busy.
	blocks int64
}

// packing is how a protocol fills slots.
type packing struct {
	payload          int64 // bytes of data in a unit
	capacity         int64 // bytes for all slots
	blocksPerChannel int64
	longest          int64 // piece
}

// minPiece is the least that holds whole elements, whole units and whole packets.
const minPiece = 48

func newGeometry(messageBytes, sliceBytes int64, s shape, p packing, maxChannels int64) geometry {
	g := geometry{messageBytes: messageBytes, sliceBytes: sliceBytes, rounds: 1}
	granule := warpThreads * p.payload
	blocks := max(1, ceilDiv(sliceBytes, granule))
	g.channels = min(maxChannels, blocks, ceilDiv(blocks*s.moves, p.blocksPerChannel))
	g.pieceBytes = ceilDiv(blocks, g.channels) * granule

	limit := p.longest
	if s.slots > 0 {
		limit = min(limit, p.capacity/(s.slots*g.channels)/unitBytes*p.payload)
	}
	if g.pieceBytes > limit {
		g.channels, limit, granule = p.overRounds(s, g.channels)
		g.rounds = ceilDiv(sliceBytes, g.channels*(limit/granule*granule))
		g.pieceBytes = roundUp(ceilDiv(sliceBytes, g.channels*g.rounds), granule)
	}
	g.channels = min(g.channels, max(1, ceilDiv(sliceBytes, g.pieceBytes)))
	g.setSlots(p)
	return g
}

// overRounds returns how many of some channels have room for every set of slots, the longest piece that they
// can then take, and what a piece must be a multiple of.
func (p packing) overRounds(s shape, wanted int64) (channels, limit, granule int64) {
	channels, limit, granule = wanted, p.longest, warpThreads*p.payload
	if slots := s.sets * s.slots; slots > 0 {
		channels = min(channels, max(1, p.capacity/(slots*blockBytes)))
		limit = min(limit, p.capacity/(slots*channels)/unitBytes*p.payload)
	}
	if limit < granule {
		granule = minPiece
	}
	return channels, limit, granule
}

func (g *geometry) setSlots(p packing) {
	g.slotBytes = g.pieceBytes / p.payload * unitBytes
	g.blocks = ceilDiv(g.slotBytes, blockBytes)
}

func (t *Team) geometry(call *Call, mail area) geometry {
	messageBytes, sliceBytes := call.cut(call.Count)
	return newGeometry(messageBytes, sliceBytes, call.program.shape, t.packing(call, mail), t.channels(call))
}

// cut returns the length of the whole message, and of its slices, for a shorter buffer of count elements.
func (c *Call) cut(count int64) (messageBytes, sliceBytes int64) {
	bytes := count * int64(c.DType.Size())
	if !c.Collective.PerRank() {
		return bytes, roundUp(ceilDiv(bytes, c.program.slices), sliceAlignment)
	}
	return bytes * c.program.slices, bytes
}

func (t *Team) packing(call *Call, mail area) packing {
	pack := packing{payload: unitBytes, capacity: mail.bytes, blocksPerChannel: tileBlocksPerChannel, longest: maxPieceBytes}
	if call.Protocol == Packet {
		pack.payload, pack.blocksPerChannel = 12, packetBlocksPerChannel
		if call.Op != 0 && call.DType.Size() == 8 {
			pack.payload = 8
		}
	}
	if call.Algorithm == plan.Ring || call.Algorithm == plan.Tree {
		pack.longest = pipelinedPiece
	}
	if call.Tile != 0 {
		pack.longest = int64(call.Tile) * TileUnit
	}
	return pack
}

// channels returns the most CTAs that a call may use.
func (t *Team) channels(call *Call) int64 {
	if call.Protocol == Counted && t.machine.Counts {
		return min(int64(call.Channels), max(1, LiveCounters/call.program.senders))
	}
	return int64(call.Channels)
}
