package collectives

import "github.com/weft-gpu/weft/collectives/plan"

// AgeTransfers makes it as if every pair of ranks had made so many transfers, and moved so many tiles.
func (c *Comm) AgeTransfers(count uint64) error { return c.shared.team.AgeTransfers(count) }

// GivenMachine returns what the communicator was told of its machine.
func (c *Comm) GivenMachine() plan.Machine { return c.shared.settings.Machine }
