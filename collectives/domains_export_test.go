package collectives

import "github.com/weft-gpu/weft/collectives/internal/multinode"

// WithNet replaces NCCL.
func WithNet(dial multinode.Dial) Option {
	return optionFunc(func(s *settings) error {
		s.dial = dial
		return nil
	})
}

// WithHosts makes it as if only ranks with the same label could share memory. Children keep their parent's labels.
func WithHosts(labels ...int) Option {
	return optionFunc(func(s *settings) error {
		s.hostsOf = func(parentRanks []int) []int {
			if parentRanks == nil {
				return labels
			}
			return pick(labels, parentRanks)
		}
		return nil
	})
}
