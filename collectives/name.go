package collectives

import "fmt"

const maxNameBytes = 128

// WithName names a communicator in its errors and log records, in up to 128 bytes. Ranks may differ in it.
// [Comm.Shrink] keeps the name, and [Comm.Split] does not pass it on.
func WithName(name string) Option {
	return optionFunc(func(s *settings) error {
		if s.name = name; len(name) > maxNameBytes {
			return fmt.Errorf("WithName(%.32q...) has %d bytes: want at most %d", name, len(name), maxNameBytes)
		}
		return nil
	})
}

// Name returns what [WithName] gave, or "". It never blocks.
func (c *Comm) Name() string {
	if name := c.orZero().name.Load(); name != nil {
		return *name
	}
	return ""
}

// JobRank returns this rank's number in the communicator from [NewLocal] or [Join] that this one descends from.
// It never blocks.
func (c *Comm) JobRank() int { return c.orZero().shared.settings.jobRank(c.Rank()) }

func (s *settings) jobRank(rank int) int {
	if s.jobRanks == nil {
		return rank
	}
	return s.jobRanks[rank]
}
