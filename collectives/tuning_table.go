package collectives

import (
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/tuning"
	"github.com/weft-gpu/weft/tuning/costmodel"
)

// WithTuningTable takes a copy of a table, in place of the one that would be looked for in [tuning.Dir].
// A table for other hardware is not used, and [Comm.TuningInfo] says so.
func WithTuningTable(table *tuning.Table) Option {
	err := table.Check()
	if err == nil {
		table = table.Clone()
	}
	return optionFunc(func(s *settings) error {
		if err != nil {
			return fmt.Errorf("WithTuningTable: %w", err)
		}
		s.Table, s.TableGiven = table, true
		return nil
	})
}

// WithoutTuningTable leaves every automatic choice to the cost model, whatever tables there are.
func WithoutTuningTable() Option {
	return optionFunc(func(s *settings) error {
		s.Table, s.TableGiven = nil, true
		return nil
	})
}

// WithProfile names the cost model's machine, in place of the one that is nearest to the devices: "a100", "h100",
// "b200", "nvl72", "pcie", "shared" for ranks that share a GPU, or "cpu".
func WithProfile(name string) Option {
	return optionFunc(func(s *settings) (err error) {
		if s.Profile, err = costmodel.ProfileNamed(name); err != nil {
			return fmt.Errorf("WithProfile: %w", err)
		}
		return nil
	})
}

// TuningInfo tells what makes a communicator's automatic choices. It is the same on every rank.
type TuningInfo struct {
	Fingerprint tuning.Fingerprint
	// Table is a hash of the table in use, or empty. Path is its file, unless it came from [WithTuningTable].
	Table, Path string
	// Profile names the cost model's machine. The model chooses wherever the table does not.
	Profile string
	// Skipped has a line for each table that was seen and not used, with the reason.
	Skipped []string
}

// String is one line that names the table, or else the cost model. It leaves out Skipped.
func (i TuningInfo) String() string {
	switch {
	case i.Path != "":
		return fmt.Sprintf("table %s in %q", i.Table, i.Path)
	case i.Table != "":
		return "table " + i.Table
	default:
		return fmt.Sprintf("no table; the cost model, with the profile %q", i.Profile)
	}
}

// TuningInfo returns what steers all of the communicator's ranks. It never blocks.
func (c *Comm) TuningInfo() TuningInfo {
	if !c.valid() {
		return TuningInfo{}
	}
	team := c.shared.team
	info := TuningInfo{Fingerprint: team.Fingerprint, Path: team.Found.Path, Profile: team.Machine().Profile.Name, Skipped: slices.Clone(team.Found.Skipped)}
	if team.Found.Table != nil {
		info.Table = team.Found.Table.String()
	}
	return info
}
