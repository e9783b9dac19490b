package collectives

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

// WithInterpreters makes some ranks read their program even where a kernel is written out for the plan.
func WithInterpreters(ranks ...int) Option {
	return optionFunc(func(s *settings) error {
		s.Interpreters = ranks
		return nil
	})
}
