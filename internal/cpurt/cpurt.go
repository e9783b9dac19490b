// Package cpurt is the cpu transport's runtime. It runs a kernel's host build with a fiber per CUDA
// thread, and carries out CFT's instructions over this process's memory.
package cpurt

/*
#cgo CXXFLAGS: -std=c++17 -O2 -Wall -I${SRCDIR}/../../cftdev/include
#cgo noescape weft_cpu_run
#cgo nocallback weft_cpu_run
#include "cpurt.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"unsafe"

	_ "github.com/weft-gpu/weft/cftdev/include" // Rebuilds this package when the header changes.
)

const (
	warpThreads = 32
	maxThreads  = 1024
	maxCTAs     = 1024
	maxShared   = 1 << 20
	faultBytes  = 512
)

// Entry is a kernel's host build: a weft::cpu::Entry.
type Entry struct{ function unsafe.Pointer }

// NewEntry wraps the address of a function that WEFT_KERNEL defined.
func NewEntry(function unsafe.Pointer) Entry { return Entry{function} }

func newLaunch(entry Entry, ctas, threads, sharedBytes int) (launch C.struct_weft_cpu_launch, err error) {
	switch {
	case entry.function == nil:
		err = errors.New("the kernel has no host build")
	case ctas < 1 || ctas > maxCTAs:
		err = fmt.Errorf("a grid has 1 to %d CTAs, not %d", maxCTAs, ctas)
	case threads < 1 || threads > maxThreads || threads > warpThreads && threads%warpThreads != 0:
		err = fmt.Errorf("a CTA has 1 to %d threads, or whole warps up to %d threads, not %d",
			warpThreads, maxThreads, threads)
	case sharedBytes < 0 || sharedBytes > maxShared:
		err = fmt.Errorf("a CTA has up to %d bytes of shared memory, not %d", maxShared, sharedBytes)
	}
	return C.struct_weft_cpu_launch{
		entry: entry.function, ctas: C.uint32_t(ctas), threads: C.uint32_t(threads), sharedBytes: C.uint32_t(sharedBytes),
	}, err
}

// Run runs a grid on the calling thread and returns when it has ended. args is the kernel's one struct.
// A kernel that breaks one of CFT's rules is stopped with an error.
func Run(entry Entry, ctas, threads, sharedBytes int, args []byte) error {
	launch, err := newLaunch(entry, ctas, threads, sharedBytes)
	if err != nil {
		return err
	}
	var fault [faultBytes]byte
	length := C.weft_cpu_run(launch, (*C.uint8_t)(unsafe.SliceData(args)), C.size_t(len(args)), (*C.uint8_t)(&fault[0]), faultBytes)
	if length > 0 {
		return errors.New("kernel fault: " + string(fault[:length]))
	}
	return nil
}

// Endpoints is a range of logical endpoints with consecutive ids.
type Endpoints struct {
	first, count, groups C.uint32_t
}

// ReserveEndpoints creates count endpoints with nothing bound.
func ReserveEndpoints(count int) (*Endpoints, error) { return ReserveGroups(count, 1) }

// ReserveGroups is ReserveEndpoints for equal groups of consecutive endpoints, each with a multicast one.
func ReserveGroups(count, groups int) (*Endpoints, error) {
	e := &Endpoints{count: C.uint32_t(count), groups: C.uint32_t(groups)}
	if count < 1 || count != int(e.count) || groups < 1 || count%groups != 0 || !C.weft_cpu_reserve(e.count, e.groups, &e.first) {
		return nil, fmt.Errorf("cannot reserve %d endpoints", count)
	}
	return e, nil
}

// First is the id of the first endpoint.
func (e *Endpoints) First() uint32 { return uint32(e.first) }

// Multicast is the id of an endpoint that reaches the same offset of all in the first group. The other groups' follow.
func (e *Endpoints) Multicast() uint32 { return uint32(e.first + e.count) }

// Exclude makes a multicast to a range a fault, until undo is called.
func (e *Endpoints) Exclude(offset, bytes int64) (undo func()) {
	for group := range e.groups {
		C.weft_cpu_bind(e.first+e.count+group, C.uint64_t(offset), nil, C.uint64_t(bytes), 0)
	}
	return func() {
		for group := range e.groups {
			e.Unbind(int(e.count+group), offset)
		}
	}
}

// Bind places memory, which is not Go's, at an offset of one endpoint. Later launches see it.
func (e *Endpoints) Bind(index int, offset int64, memory []byte) {
	e.BindAlias(index, offset, memory, uint64(uintptr(unsafe.Pointer(unsafe.SliceData(memory)))))
}

// BindAlias is Bind for a second mapping of the memory that its rank's kernels reach at the address home.
func (e *Endpoints) BindAlias(index int, offset int64, memory []byte, home uint64) {
	C.weft_cpu_bind(e.first+C.uint32_t(index), C.uint64_t(offset),
		(*C.uint8_t)(unsafe.SliceData(memory)), C.uint64_t(len(memory)), C.uint64_t(home))
}

// Unbind undoes the Bind at an offset.
func (e *Endpoints) Unbind(index int, offset int64) {
	C.weft_cpu_unbind(e.first+C.uint32_t(index), C.uint64_t(offset))
}

// Release destroys the endpoints and frees their ids.
func (e *Endpoints) Release() {
	if e.count != 0 {
		C.weft_cpu_release(e.first, e.count+e.groups)
	}
	e.count = 0
}
