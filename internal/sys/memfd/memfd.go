// Package memfd makes anonymous files whose memory the processes of one host can share.
package memfd

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// New returns the descriptor of a file of zeros whose size cannot change.
func New(bytes int64) (descriptor int, err error) {
	if descriptor, err = unix.MemfdCreate("weft", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING); err != nil {
		return 0, os.NewSyscallError("memfd_create", err)
	}
	if err := unix.Ftruncate(descriptor, bytes); err != nil {
		return 0, errors.Join(os.NewSyscallError("ftruncate", err), unix.Close(descriptor))
	}
	if _, err := unix.FcntlInt(uintptr(descriptor), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL); err != nil {
		return 0, errors.Join(os.NewSyscallError("fcntl", err), unix.Close(descriptor))
	}
	return descriptor, nil
}

// Offer returns a copy of a descriptor, as the files to send to other processes.
func Offer(descriptor int) ([]*os.File, error) {
	copied, err := unix.FcntlInt(uintptr(descriptor), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("fcntl", err)
	}
	return []*os.File{os.NewFile(uintptr(copied), "weft")}, nil
}

// Accept returns the descriptor of what another process offered. Touching a page past the end of a file would kill
// this process, so the file must have its size for good.
func Accept(files []*os.File, bytes int64) (descriptor int, err error) {
	if len(files) != 1 {
		return 0, fmt.Errorf("%d files came, not 1", len(files))
	}
	if seals, err := unix.FcntlInt(files[0].Fd(), unix.F_GET_SEALS, 0); err != nil || seals&unix.F_SEAL_SHRINK == 0 {
		return 0, errors.New("its file is not sealed against shrinking")
	}
	info, err := files[0].Stat()
	if err != nil {
		return 0, err
	}
	if info.Size() != bytes {
		return 0, fmt.Errorf("its file has %d bytes, not %d", info.Size(), bytes)
	}
	return int(files[0].Fd()), nil
}
