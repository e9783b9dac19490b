package device

import (
	"errors"
	"sync"
	"sync/atomic"
	"unsafe"
)

// RankState has the bytes of the device header's RankState's words.
type RankState struct {
	_            ErrorWord
	stopped      uint64
	nextCall     uint64
	_            uint64 // tickets
	failuresSeen uint64
	_            uint64 // the first failed launch
	page         Ptr
}

const (
	// StopOffset is where a RankState has a byte that the host sets to stop the rank. It sets the next as well to retire it.
	StopOffset = int(unsafe.Offsetof(RankState{}.stopped))

	retiredShift = 32
)

// rankPage is a rank's pinned words, as the device header's RankState reads them.
type rankPage struct {
	failedLaunch, firstEntry atomic.Uint64
	// hold is the word that streams wait on: see holdFailed.
	hold atomic.Uint64
	// kernelsHold keeps a failed call's kernel from ending while it is set. A kernel that it keeps sets kernelHeld.
	kernelsHold, kernelHeld atomic.Uint64
}

// entry is an item of the list that a rankPage starts.
type entry struct{ next, watched, latest atomic.Uint64 }

// devicePage is the pinned words that a device's ranks share.
type devicePage struct {
	retiredLaunches atomic.Uint64
	// These words never change. A list entry that watches one never reports a failure, or always does.
	zero, one atomic.Uint64
}

// pinnedWords is a T in pinned memory.
type pinnedWords[T rankPage | entry | devicePage] struct {
	host hostRange
	at   *T
}

func pin[T rankPage | entry | devicePage](d *Device) (pinnedWords[T], error) {
	host, err := d.pinned.take(int64(unsafe.Sizeof(*new(T))))
	if err != nil {
		return pinnedWords[T]{}, err
	}
	clear(host.memory())
	return pinnedWords[T]{host, (*T)(unsafe.Pointer(&host.memory()[0]))}, nil
}

// addressOf returns where kernels find one of the words.
func (p pinnedWords[T]) addressOf(word *atomic.Uint64) uint64 {
	return uint64(p.host.ptr()) + uint64(uintptr(unsafe.Pointer(word))-uintptr(unsafe.Pointer(p.at)))
}

// failureCount is the device's words that the header's RankState calls failures. They last until it closes.
type failureCount struct {
	mu    sync.Mutex
	words Buffer
	page  pinnedWords[devicePage]
}

// read returns the count, and makes the words on first use.
func (f *failureCount) read(d *Device) (count uint64, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	var words [2]uint64
	if f.words.device != nil {
		err = d.Read(bytesOf(&words), f.words)
		return words[0], err
	}
	if f.page, err = pin[devicePage](d); err != nil {
		return 0, err
	}
	f.page.at.one.Store(1)
	words[1] = f.page.addressOf(&f.page.at.retiredLaunches)
	made, err := d.Alloc(Uint64, len(words))
	if err != nil {
		return 0, err
	}
	if err := d.Write(made, bytesOf(&words)); err != nil {
		return 0, errors.Join(err, made.Free())
	}
	f.words = made
	return 0, nil
}
