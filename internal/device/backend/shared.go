package backend

import (
	"context"
	"errors"
	"os"
	"slices"
)

// Team is a group with one rank per process, as one of the ranks sees it.
type Team struct {
	Rank  int
	IDs   []string // of each rank's device
	Hosts []int    // the lowest rank on each rank's host
}

// OneHost reports whether files can pass between all the ranks.
func (t Team) OneHost() bool { return slices.Max(t.Hosts) == 0 }

// Limits is what one rank's hardware, or all of a team's, allows of a view.
type Limits struct {
	Granularity int64
	Shift       uint32 // the largest
	OwnAccess   bool
	PCIe        bool
	// Cliques holds, by kind, the cliques that the driver names and that all ranks must be in.
	Cliques map[string]uint32
}

// FabricHandle names memory or an endpoint throughout an NVLink domain.
type FabricHandle [64]byte

// Handles is what a rank hands to the others. Files reach only those on its host.
type Handles struct {
	Fabric []FabricHandle
	Files  []*os.File
}

// Stage is a rank's own part of a step that all ranks take together, and never waits for a peer. It runs
// once the stage before it has succeeded on every rank, and is given what that returned on each. The caller
// closes all files, also those that come with an error.
type Stage func(from []Handles) (Handles, error)

// SharedView is one rank's View of a Team.
type SharedView interface {
	View
	// Connect returns the stages that come before any other use but Close.
	Connect(ctx context.Context) []Stage
	// NewMemory returns memory that Share takes. It needs the device to be open.
	NewMemory(bytes int64) (Memory, error)
	// Share returns the stages that fill a range with every rank's memory, and add to undo as they go. Only
	// the first needs the device to be open, and own to be unreleased. multicast is as for NewRange.
	Share(offset, bytes int64, multicast bool, own Bindable, undo *Undo) []Stage
}

// ErrRefused matches the error of a Beacon whose fabric handle the driver would not make or import.
var ErrRefused = errors.New("a fabric handle was refused")

// Beacon is a little memory that shows which GPUs of other hosts can share memory with this one. It stays
// usable after its device closes.
type Beacon interface {
	Handle() FabricHandle
	// Reach maps another beacon's memory here, and unmaps it.
	Reach(other FabricHandle) error
	Close() error
}
