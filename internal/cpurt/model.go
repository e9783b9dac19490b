package cpurt

/*
#include <stdlib.h>
#include "cpurt.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"runtime"
	"unsafe"
)

// maxCheckedThreads is the most threads that a model follows at once: World::kMaxIds.
const maxCheckedThreads = 1 << 14

// ModelOptions configure a Model.
type ModelOptions struct {
	Seed uint64
	// FaultRate is the chance that a transfer fails.
	FaultRate float64
	// Skip is a step that every kernel leaves out, to show that it is needed.
	Skip Step
	// Traces keeps a list of the transfers.
	Traces bool
	// Tears lands the halves of a put's units apart, as PCIe may. SplitsPackets builds packets to survive that.
	Tears, SplitsPackets bool
}

// Step is a sync, fence, submit, flush or retire in a kernel's source.
type Step struct {
	Action string
	File   string // without its directory
	Line   int
}

// Actor is a thread at a line of source.
type Actor struct {
	Rank, CTA, Thread int
	File              string // without its directory
	Line              int
}

// Violation is a broken rule.
type Violation struct {
	Rule, Detail string
	At           Actor
	// Other is the second party to a conflict. Its Line is 0 if there is none.
	Other Actor
}

// Model is the checking model of one group of ranks. It is safe for concurrent use.
type Model struct{ handle *C.struct_weft_cpu_model }

// NewModel returns a model for ranks whose endpoints have consecutive ids from firstEndpoint.
func NewModel(ranks int, firstEndpoint uint32, options ModelOptions) *Model {
	skipped := C.struct_weft_cpu_step{
		action: C.CString(options.Skip.Action), file: C.CString(options.Skip.File), line: C.int(options.Skip.Line),
	}
	defer C.free(unsafe.Pointer(skipped.action))
	defer C.free(unsafe.Pointer(skipped.file))
	m := &Model{C.weft_cpu_model_new(C.struct_weft_cpu_model_options{
		seed: C.uint64_t(options.Seed), faultRate: C.double(options.FaultRate),
		ranks: C.uint32_t(ranks), firstEndpoint: C.uint32_t(firstEndpoint), traces: C.bool(options.Traces),
		tears: C.bool(options.Tears), splitsPackets: C.bool(options.SplitsPackets),
	}, skipped)}
	// A graph may hold checked launches for longer than their communicator lasts.
	runtime.AddCleanup(m, func(handle *C.struct_weft_cpu_model) { C.weft_cpu_model_free(handle) }, m.handle)
	return m
}

// Violation returns the first rule that a kernel broke, or nil. It never blocks.
func (m *Model) Violation() *Violation {
	defer runtime.KeepAlive(m)
	found := C.weft_cpu_model_violation(m.handle)
	if found.rule == nil {
		return nil
	}
	actor := func(a C.struct_weft_cpu_actor) Actor {
		return Actor{int(a.rank), int(a.cta), int(a.thread), C.GoString(a.file), int(a.line)}
	}
	return &Violation{C.GoString(found.rule), C.GoString(found.detail), actor(found.at), actor(found.other)}
}

// Steps lists the steps that kernels have come to.
func (m *Model) Steps() (steps []Step) {
	defer runtime.KeepAlive(m)
	for {
		step := C.weft_cpu_model_step(m.handle, C.size_t(len(steps)))
		if step.action == nil {
			return steps
		}
		steps = append(steps, Step{C.GoString(step.action), C.GoString(step.file), int(step.line)})
	}
}

// Transfer is one put, get, red or pullRed.
type Transfer struct {
	Rank, CTA int
	// Peer is the rank whose endpoint it reaches, unless it is a multicast.
	Peer                                int
	Offset, Bytes                       int64
	Writes, Reduces, Multicast, Counted bool
}

// Transfers lists those issued so far, in order, from the first-th on. It needs ModelOptions.Traces.
func (m *Model) Transfers(first int) (transfers []Transfer) {
	defer runtime.KeepAlive(m)
	for {
		t := C.weft_cpu_model_transfer(m.handle, C.size_t(first+len(transfers)))
		if t.bytes == 0 {
			return transfers
		}
		transfers = append(transfers, Transfer{
			int(t.rank), int(t.cta), int(t.endpoint), int64(t.offset), int64(t.bytes),
			bool(t.writes), bool(t.reduces), bool(t.multicast), bool(t.counted),
		})
	}
}

// FailedTransfers counts the errors that the model has injected.
func (m *Model) FailedTransfers() int {
	defer runtime.KeepAlive(m)
	return int(C.weft_cpu_model_failed_transfers(m.handle))
}

// Check names the model, and the rank in it, under which a kernel runs.
type Check struct {
	Model *Model
	Rank  int
}

// Run is the package's Run under the model, or with the zero Check just that. A broken rule is no error
// here: it stops every rank's grids, makes later ones return at once, and is kept in Model.Violation.
func (c Check) Run(entry Entry, ctas, threads, sharedBytes int, args []byte) error {
	if c.Model == nil {
		return Run(entry, ctas, threads, sharedBytes, args)
	}
	launch, err := newLaunch(entry, ctas, threads, sharedBytes)
	if err != nil {
		return err
	}
	if ctas*threads > maxCheckedThreads {
		return fmt.Errorf("the checking model follows up to %d threads, not %d", maxCheckedThreads, ctas*threads)
	}
	defer runtime.KeepAlive(c.Model)
	if !C.weft_cpu_model_run(c.Model.handle, C.uint32_t(c.Rank), launch, (*C.uint8_t)(unsafe.SliceData(args)), C.size_t(len(args))) {
		return errors.New("the checking model is out of memory or threads")
	}
	return nil
}
