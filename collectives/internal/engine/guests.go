package engine

import "github.com/weft-gpu/weft/internal/device"

// This file serves the kernels that run beside the engine's own: a user's, and those between domains.

// Communicator returns the engine's part of what a user's kernels share with the rank's collectives.
func (r *Rank) Communicator() *device.Communicator {
	return &device.Communicator{
		Heap: r.team.Heap, Rank: r.index, Check: r.check, Order: r.order,
		CTAs: r.team.config.Channels, ResidentCTAs: r.kernels.ResidentCTAs, SharedBytes: r.kernels.sharedBytes,
	}
}

// SharedBytes is the shared memory that a kernel asks for if it may run beside these.
func (k *Kernels) SharedBytes() int { return k.sharedBytes }

// PortBytes is the device header's kPortBytes on the rank's transport.
func (r *Rank) PortBytes() int { return r.kernels.portBytes }

// KernelCodes returns a dtype and a reduction as the kernels' reducers take them.
func KernelCodes(t device.DType, op Op) (typeCode, opCode uint32) {
	return uint32(kernelType(t)), uint32(op - 1)
}

// LaunchInTurn queues another package's kernel in order with the rank's own. It must begin with Watch::admitsLaunch.
func (r *Rank) LaunchInTurn(s *device.Stream, l *device.Launch) error {
	captured, err := s.Capturing()
	if err != nil {
		return err
	}
	if captured {
		r.captures.Add(1)
	}
	return r.order.Launch(s, l, captured)
}
