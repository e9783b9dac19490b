package backend

// The bits of the device header's Capability.
const (
	HardwareMulticast = 1 << iota
	HardwareCounting
	OwnAccess
	pcie
	MulticastAsked
)

// Capabilities returns what the hardware does itself, and which ranks a multicast reaches, as the device header's
// Endpoints holds them.
func (e Endpoints) Capabilities() (bits uint32) {
	for bit, has := range [...]bool{HardwareMulticast: e.Mode.Multicast, HardwareCounting: e.Mode.Counted, OwnAccess: e.OwnAccess, pcie: e.Mode.PCIe} {
		if has {
			bits |= uint32(bit)
		}
	}
	return bits | uint32(e.GroupStart)<<16 | uint32(e.GroupStart+e.Mode.GroupSize)<<24
}
