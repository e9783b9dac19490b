package cpu

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-gpu/weft/internal/compile/kernelcache"
	"github.com/weft-gpu/weft/internal/compile/program"
	"github.com/weft-gpu/weft/internal/cpurt"
	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/sys/dl"
)

// maxProgramShared is Hopper's limit, so that what passes here may run there.
const maxProgramShared = 227 << 10

func (d *device) LoadProgram(ctx context.Context, spec backend.ProgramSpec) ([]backend.ProgramKernel, error) {
	object, err := kernelcache.BuildHost(ctx, spec.Unit)
	if err != nil {
		return nil, backend.BuildError(err)
	}
	signatures, err := program.Signatures(object)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", spec.Unit.Name, err)
	}
	library, err := openObject(object)
	if err != nil {
		return nil, fmt.Errorf("loading %s: %w", spec.Unit.Name, err)
	}
	kernels := make([]backend.ProgramKernel, len(signatures))
	for i, signature := range signatures {
		entry, err := library.Lookup(program.EntryPrefix + signature.Name)
		if err != nil {
			return nil, err
		}
		loaded := &kernel{name: signature.Name, entry: cpurt.NewEntry(*(*unsafe.Pointer)(entry))}
		kernels[i] = backend.ProgramKernel{Kernel: loaded, Signature: signature, MaxSharedBytes: maxProgramShared}
	}
	return kernels, nil
}

// BuildEntry compiles source that exports a pointer to a kernel's entry, under the given name.
func BuildEntry(ctx context.Context, source kernelcache.Source, pointer string) (cpurt.Entry, error) {
	object, err := kernelcache.BuildHost(ctx, source)
	if err != nil {
		return cpurt.Entry{}, err
	}
	library, err := openObject(object)
	if err != nil {
		return cpurt.Entry{}, fmt.Errorf("loading %s: %w", source.Name, err)
	}
	entry, err := library.Lookup(pointer)
	if err != nil {
		return cpurt.Entry{}, err
	}
	return cpurt.NewEntry(*(*unsafe.Pointer)(entry)), nil
}

// loadedObject lasts as long as the process: a model's reports point into it. Its file stays open, or the
// loader would take a later file with the same number for this one.
type loadedObject struct {
	library *dl.Library
	file    *os.File
}

var (
	objectsMu sync.Mutex
	objects   = map[[sha256.Size]byte]loadedObject{}
)

// openObject loads from memory, so that it needs no folder, and what runs is what was checksummed.
func openObject(object []byte) (*dl.Library, error) {
	objectsMu.Lock()
	defer objectsMu.Unlock()
	digest := sha256.Sum256(object)
	if loaded, ok := objects[digest]; ok {
		return loaded.library, nil
	}
	descriptor, err := unix.MemfdCreate("weft-program", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("memfd_create: %w", err)
	}
	loaded := loadedObject{file: os.NewFile(uintptr(descriptor), "weft-program")}
	if _, err = loaded.file.Write(object); err == nil {
		loaded.library, err = dl.Open(fmt.Sprintf("/proc/self/fd/%d", descriptor))
	}
	if err != nil {
		return nil, errors.Join(err, loaded.file.Close())
	}
	objects[digest] = loaded
	return loaded.library, nil
}
