package collectives

import "github.com/weft-gpu/weft/internal/cpurt"

// WithMailBytes shrinks the scratch space, so that short messages take several rounds.
func WithMailBytes(bytes int64) Option {
	return optionFunc(func(s *settings) error {
		s.MailBytes = bytes
		return nil
	})
}

// WithSkipped makes the kernels leave out a step. It must follow WithModel.
func WithSkipped(step cpurt.Step) Option {
	return optionFunc(func(s *settings) error {
		s.Model.Skip = step
		return nil
	})
}

// CheckingModel returns the model that WithModel asked for.
func (c *Comm) CheckingModel() *cpurt.Model { return c.shared.team.Model }

// ModelCheck returns what a launch must carry to run under the communicator's model, or nil if it has none.
func (c *Comm) ModelCheck() *cpurt.Check { return c.engine.Check() }
