package kernelcache

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"

	"github.com/weft-gpu/weft/internal/sys/nvrtc"
)

// An entry is the format line, a SHA-256 of the key and the cubin, and the cubin.
const (
	formatLine    = "weft cubin 1\n"
	headerBytes   = len(formatLine) + sha256.Size
	maxEntryBytes = 64 << 20
)

type key [sha256.Size]byte

func keyOf(compilerIdentity string, program nvrtc.Program) key {
	hash := sha256.New()
	add := func(kind, value string) { _, _ = fmt.Fprintf(hash, "%s %d %s", kind, len(value), value) }
	add("format", formatLine)
	add("compiler", compilerIdentity)
	for _, option := range program.Options {
		add("option", option)
	}
	for _, file := range append([]nvrtc.File{program.Source}, program.Headers...) {
		add("name", file.Name)
		add("text", file.Text)
	}
	return key(hash.Sum(nil))
}

// store is a folder of entries. With no folder it holds nothing.
type store struct{ dir string }

func defaultStore() store {
	if dir := os.Getenv("WEFT_CACHE_DIR"); dir != "" {
		return store{dir: dir}
	}
	dir, err := os.UserCacheDir()
	if err != nil {
		return store{}
	}
	return store{dir: filepath.Join(dir, "weft")}
}

// CheckFolder returns the cache's folder, and why it cannot keep an entry.
func CheckFolder() (dir string, err error) {
	s := defaultStore()
	if s.dir == "" {
		return "", errors.New("the user has no cache folder")
	}
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return s.dir, err
	}
	file, err := renameio.TempFile(s.dir, "probe")
	if err != nil {
		return s.dir, err
	}
	return s.dir, file.Cleanup()
}

func (s store) path(k key) string { return filepath.Join(s.dir, hex.EncodeToString(k[:])+".kernel") }

// header covers the key too, so an entry under the wrong name is not believed.
func header(k key, cubin []byte) []byte {
	hash := sha256.New()
	hash.Write(k[:])
	hash.Write(cubin)
	return hash.Sum([]byte(formatLine))
}

func (s store) get(k key) (cubin []byte, ok bool) {
	if s.dir == "" {
		return nil, false
	}
	info, err := os.Stat(s.path(k))
	if err != nil || !info.Mode().IsRegular() || info.Size() <= int64(headerBytes) || info.Size() > maxEntryBytes {
		return nil, false
	}
	file, err := os.Open(s.path(k))
	if err != nil {
		return nil, false
	}
	defer func() { _ = file.Close() }()
	entry := make([]byte, info.Size())
	if _, err := io.ReadFull(file, entry); err != nil {
		return nil, false
	}
	// The driver reads a cubin as an ELF file, so it gets an aligned allocation of its own.
	cubin = bytes.Clone(entry[headerBytes:])
	return cubin, bytes.Equal(entry[:headerBytes], header(k, cubin))
}

// put renames a finished file into place, so readers and racing writers never see part of one.
func (s store) put(k key, cubin []byte) error {
	if s.dir == "" || headerBytes+len(cubin) > maxEntryBytes {
		return nil
	}
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return err
	}
	return renameio.WriteFile(s.path(k), append(header(k, cubin), cubin...), 0o600, renameio.WithTempDir(s.dir))
}
