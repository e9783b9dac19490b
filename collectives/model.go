package collectives

import (
	"errors"
	"fmt"

	"github.com/weft-gpu/weft/collectives/internal/health"
	"github.com/weft-gpu/weft/internal/cpurt"
	"github.com/weft-gpu/weft/internal/device"
)

// modelThreads is the width of a collective's CTAs under the model: two warps, so that both kinds of sync matter.
const modelThreads = 64

// ErrViolation means that the checking model stopped a kernel. errors.As finds the [*ViolationError].
var ErrViolation = errors.New("rule broken")

// Model configures the checking model, which runs kernels on cpu as unhelpfully as CFT's rules allow and
// stops at the first rule that one breaks. docs/model.md lists the rules, and what the model cannot see.
type Model struct {
	// Seed decides the order of threads and transfers, and which transfers fail.
	Seed uint64
	// FaultRate is the chance, from 0 to 1, that a transfer fails with a fabric error.
	FaultRate float64
}

// WithModel runs all of the communicator's kernels under the checking model, which is far slower.
// The devices must be cpu. A broken rule fails the communicator with [ErrViolation].
func WithModel(m Model) Option {
	return optionFunc(func(s *settings) error {
		if !(m.FaultRate >= 0 && m.FaultRate <= 1) {
			return fmt.Errorf("WithModel: FaultRate is %v: want 0 to 1", m.FaultRate)
		}
		s.Model, s.HostThreads = &cpurt.ModelOptions{Seed: m.Seed, FaultRate: m.FaultRate}, modelThreads
		return nil
	})
}

func (s *settings) checkModel(devices []*device.Device) error {
	if info := devices[0].Info(); s.Model != nil && info.GPU {
		return fmt.Errorf("WithModel: the checking model runs only on cpu, and devices[0] is %s", info.ID)
	}
	return nil
}

// Site is a kernel's thread at a line of source.
type Site struct {
	Rank, CTA, Thread int
	// File has no directory.
	File string
	Line int
}

// String returns text such as "ring.cuh:12 (rank 1, CTA 0, thread 32)".
func (s Site) String() string {
	return fmt.Sprintf("%s:%d (rank %d, CTA %d, thread %d)", s.File, s.Line, s.Rank, s.CTA, s.Thread)
}

// ViolationError is a rule that a kernel broke under the checking model.
type ViolationError struct {
	// Rule is a name from docs/model.md, such as "missing-flush".
	Rule string
	// At is where the rule was broken.
	At Site
	// Other is the access or wait that At conflicts with, or zero if there is none.
	Other Site

	detail string
}

func (v *ViolationError) Error() string {
	text := fmt.Sprintf("%s at %v: %s", v.Rule, v.At, v.detail)
	if v.Other != (Site{}) {
		text += fmt.Sprintf("; see %v", v.Other)
	}
	return text
}

// violation returns what the checking model has found, or nil.
func (g *commShared) violation() *health.Failure {
	if g.team.Model == nil {
		return nil
	}
	found := g.team.Model.Violation()
	if found == nil {
		return nil
	}
	v := &ViolationError{Rule: found.Rule, At: Site(found.At), Other: Site(found.Other), detail: found.Detail}
	return &health.Failure{Ranks: []int{v.At.Rank}, Kind: ErrViolation, Cause: v, Detail: v.Error()}
}
