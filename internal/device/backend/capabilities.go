package backend

// The bits of the device header's Capability.
const (
	hardwareMulticast = 1 << iota
	hardwareCounting
	ownAccess
	pcie
)

// Capabilities returns what the hardware does itself, as the device header's Endpoints holds it.
func (e Endpoints) Capabilities() (bits uint32) {
	for bit, has := range [...]bool{hardwareMulticast: e.Mode.Multicast, hardwareCounting: e.Mode.Counted, ownAccess: e.OwnAccess, pcie: e.Mode.PCIe} {
		if has {
			bits |= uint32(bit)
		}
	}
	return bits
}
