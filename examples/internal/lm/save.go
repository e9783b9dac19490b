package lm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// errFenced means that another writer has removed this one's draft.
var errFenced = errors.New("another process is saving too")

// Save replaces the file by a rename, so that a crash leaves the old one or the new one. If the file holds a later
// step of the model, it stays, and Save returns nil.
//
// A rank that was dropped may resume at any point in here, and a lock that it held would block the survivors. So each
// writer makes its draft, removes all other drafts, checks the file's step, and only then renames. Any writer that replaces
// the file after that check has removed this one's draft first, so the rename fails and this one starts again.
func (c *Checkpoint) Save(path string) error {
	data, err := c.encode()
	if err == nil {
		for err = errFenced; errors.Is(err, errFenced); {
			err = c.replace(path, data, func() {})
		}
	}
	if err != nil {
		return fmt.Errorf("saving %q: %w", path, err)
	}
	return nil
}

// replace calls between after each step but the last, so that tests can stop it there.
func (c *Checkpoint) replace(path string, data []byte, between func()) (err error) {
	prefix := fmt.Sprintf(".checkpoint-%08x-", crc32.ChecksumIEEE([]byte(filepath.Base(path))))
	draft, err := os.CreateTemp(filepath.Dir(path), prefix)
	if err != nil {
		return err
	}
	defer func() {
		if gone := os.Remove(draft.Name()); err != nil && errors.Is(gone, fs.ErrNotExist) {
			err = errFenced
		}
	}()
	between()
	_, err = draft.Write(data)
	if err = errors.Join(err, draft.Chmod(0o644), draft.Sync(), draft.Close()); err != nil {
		return err
	}
	if err := removeOtherDrafts(draft.Name(), prefix); err != nil {
		return err
	}
	between()
	if stale, err := c.olderThan(path); stale || err != nil {
		return err
	}
	between()
	return os.Rename(draft.Name(), path)
}

func removeOtherDrafts(own, prefix string) error {
	folder := filepath.Dir(own)
	entries, err := os.ReadDir(folder)
	for _, entry := range entries {
		if name := entry.Name(); strings.HasPrefix(name, prefix) && name != filepath.Base(own) {
			if err := os.Remove(filepath.Join(folder, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	return err
}

// olderThan reports whether a file holds a later step of a model of this shape.
func (c *Checkpoint) olderThan(path string) (bool, error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	defer func() { _ = file.Close() }() // It was only read.
	var saved header
	err = binary.Read(file, binary.LittleEndian, &saved)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return false, nil
	}
	return saved == c.header(saved.Step) && int(saved.Step) > c.Step, err
}
