// Package outfile writes reports and tables so that a file never holds part of one.
package outfile

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
)

// Target returns the file to replace, which a link may name, or why path cannot be written.
func Target(path string) (string, error) {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		return "", err
	case !info.Mode().IsRegular():
		return "", fmt.Errorf("%s is not a regular file", path)
	default:
		if err := unix.Access(path, unix.W_OK); err != nil {
			return "", fmt.Errorf("%s: %w", path, err)
		}
		if path, err = filepath.EvalSymlinks(path); err != nil {
			return "", err
		}
	}
	probe, err := createBeside(path)
	if err != nil {
		return "", err
	}
	return path, probe.Cleanup()
}

func createBeside(path string) (*renameio.PendingFile, error) {
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(0o644))
	if err != nil {
		return nil, fmt.Errorf("cannot write in %s: %w", filepath.Dir(path), errors.Unwrap(err))
	}
	return file, nil
}

// Replace puts what write makes at a path, by rename. A link there is replaced: see [Target].
func Replace(path string, write func(io.Writer) error) error {
	file, err := createBeside(path)
	if err != nil {
		return err
	}
	if err = write(file); err == nil {
		err = file.CloseAtomicallyReplace()
	}
	return errors.Join(err, file.Cleanup())
}
