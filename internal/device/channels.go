package device

const (
	lineBytes = 128
	// slotGrain keeps both halves of a slot on whole cache lines.
	slotGrain = 2 * lineBytes / unitBytes
)

// Channels has the bytes of the device header's Channels.
type Channels struct {
	count, start, bytes, slotPackets uint32
}

// NewChannels lays out count channels, each with about scratchBytes of slots, after a reservation's first `after` bytes.
func NewChannels(ranks, count, scratchBytes, after int) Channels {
	lines := func(bytes int) int { return (bytes + lineBytes - 1) / lineBytes * lineBytes }
	perPacket := 2 * ranks * unitBytes
	slotPackets := max(1, scratchBytes/perPacket/slotGrain) * slotGrain
	return Channels{
		count: uint32(count), start: uint32(lines(after)), slotPackets: uint32(slotPackets),
		bytes: uint32(lineBytes + lines(perPacket) + slotPackets*perPacket),
	}
}

// End returns the size of the reservation that holds the channels.
func (c Channels) End() int { return int(c.start) + int(c.count)*int(c.bytes) }

// WithChannels returns the context with channels in its reservation. portBytes is the device header's kPortBytes.
func (c Context) WithChannels(channels Channels, portBytes int) Context {
	c.channels, c.portBytes = channels, uint32(portBytes)
	return c
}

// Channels returns how many the context has.
func (c Context) Channels() int { return int(c.channels.count) }

// CollectiveBytes is the device header's collectiveBytes.
func (c Context) CollectiveBytes(threads int) int {
	return (max(threads, 0) + warpThreads - 1) / warpThreads * int(c.portBytes)
}
