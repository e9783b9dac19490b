package collectives

import "github.com/weft-gpu/weft/internal/device"

// WithHostThreads sets the width of a CTA on cpu.
func WithHostThreads(threads int) Option {
	return optionFunc(func(s *settings) error {
		s.HostThreads = threads
		return nil
	})
}

// WithStart sets the first call's number and the byte counters' first value.
func WithStart(call, count uint64) Option {
	return optionFunc(func(s *settings) error {
		s.FirstCall, s.FirstCount = call, count
		return nil
	})
}

// WithInterpreters makes some ranks read their program even where a kernel is specialised for the plan.
func WithInterpreters(ranks ...int) Option {
	return optionFunc(func(s *settings) error {
		s.Interpreters = ranks
		return nil
	})
}

// WithHardware makes cpu stand for hardware that has, or lacks, multicast and counted transfers.
func WithHardware(multicast, counted bool) Option {
	return optionFunc(func(s *settings) error {
		s.mode = &device.Mode{Transport: device.CPU, Multicast: multicast, Counted: counted}
		return nil
	})
}

// WithGeneralKernels leaves out every specialised kernel.
func WithGeneralKernels() Option {
	return optionFunc(func(s *settings) error {
		s.General = true
		return nil
	})
}

// Untrack hides the rank's launches from the device, as NCCL's are hidden, and the replays of other CUDA code's graphs.
func (c *Comm) Untrack() { c.engine.Order().Serve(nil) }
