package engine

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
		if slots := s.sets * s.slots; slots > 0 {
			g.channels = min(g.channels, max(1, p.capacity/(slots*blockBytes)))
			limit = min(p.longest, p.capacity/(slots*g.channels)/unitBytes*p.payload)
		}
		if limit < granule {
			granule = minPiece
		}
		g.rounds = ceilDiv(sliceBytes, g.channels*(limit/granule*granule))
		g.pieceBytes = roundUp(ceilDiv(sliceBytes, g.channels*g.rounds), granule)
	}
	g.channels = min(g.channels, max(1, ceilDiv(sliceBytes, g.pieceBytes)))
	g.slotBytes = g.pieceBytes / p.payload * unitBytes
	g.blocks = ceilDiv(g.slotBytes, blockBytes)
	return g
}
