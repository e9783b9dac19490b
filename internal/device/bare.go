package device

import "github.com/weft-gpu/weft/internal/device/backend"

// BareLaunch returns a function that queues one thread of a kernel straight through the backend, with no
// lock, check or record. It is the baseline of a benchmark. While it runs, nothing else may use or close the
// stream or its device.
func (s *Stream) BareLaunch(k *Kernel, args []byte) (func() error, error) {
	if err := s.Check(s.Device()); err != nil {
		return nil, err
	}
	if err := (&Launch{Kernel: k, CTAs: 1, Threads: 1, Args: args}).check(s.Device()); err != nil {
		return nil, err
	}
	stream, launch := s.queue.stream, &backend.Launch{Kernel: k.kernel, CTAs: 1, Threads: 1, Args: args}
	return func() error { return stream.Launch(launch) }, nil
}
