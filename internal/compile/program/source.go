// Package program checks a user's kernel source, and reads the kernels' signatures from what it compiles to.
package program

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"
	"unicode"

	utf "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/weft-gpu/weft/cftdev/include"
	"github.com/weft-gpu/weft/internal/compile/kernelcache"
	"github.com/weft-gpu/weft/internal/sys/nvrtc"
)

// MaxBytes is the most text that a source and its headers may hold together.
const MaxBytes = 4 << 20

const (
	maxNameBytes   = 255
	maxEntries     = 4096 // files and folders in Headers
	maxDefines     = 256
	maxDefineBytes = 1024
)

var (
	identifier       = regexp.MustCompile(`^[A-Za-z_]\w*$`)
	headerExtensions = []string{".h", ".cuh", ".hpp"}
	errTooLong       = fmt.Errorf("the text and its headers have more than %d bytes", MaxBytes)
)

// Source is cftdev.Source.
type Source struct {
	Name    string
	Text    string
	Headers fs.FS
	Defines map[string]string
}

// Unit checks the source and reads its headers. The result lacks only the defines that choose a transport.
func (s Source) Unit() (kernelcache.Source, error) {
	unit := kernelcache.Source{Name: path.Base(cmp.Or(s.Name, "kernel.cu")), Headers: []fs.FS{include.FS}}
	// NVRTC takes a name that starts with "-" for an option.
	if len(unit.Name) > maxNameBytes || unit.Name == "." || unit.Name[0] == '-' || !isPlainPath(unit.Name) {
		return unit, fmt.Errorf("the name is %.80q: want a file name of up to %d bytes, with no leading -, quote, backslash or control character",
			s.Name, maxNameBytes)
	}
	var err error
	if unit.Text, err = decodeText(s.Text, MaxBytes); err == nil {
		unit.Defines, err = s.defines()
	}
	if err == nil && s.Headers != nil {
		unit.Files, err = readHeaders(s.Headers, MaxBytes-len(s.Text))
	}
	if err != nil {
		return unit, fmt.Errorf("%s: %w", unit.Name, err)
	}
	return unit, nil
}

func isPlainPath(name string) bool {
	return fs.ValidPath(name) && !strings.ContainsFunc(name, func(r rune) bool { return r == '"' || r == '\\' || unicode.IsControl(r) })
}

func decodeText(raw string, room int) (string, error) {
	if len(raw) > room {
		return "", errTooLong
	}
	text, _, err := transform.String(utf.BOMOverride(transform.Nop), raw)
	if before, _, found := strings.Cut(text, "\x00"); found {
		return "", fmt.Errorf("line %d has a NUL byte: want UTF-8 text", 1+strings.Count(before, "\n"))
	}
	return text, err
}

func (s Source) defines() ([]string, error) {
	if len(s.Defines) > maxDefines {
		return nil, fmt.Errorf("there are %d defines: want at most %d", len(s.Defines), maxDefines)
	}
	defines := []string{"WEFT_PROGRAM=1"}
	for _, name := range slices.Sorted(maps.Keys(s.Defines)) {
		switch value := s.Defines[name]; {
		case len(name)+len(value) > maxDefineBytes:
			return nil, fmt.Errorf("define %.80q has %d bytes: want at most %d", name, len(name)+len(value), maxDefineBytes)
		case !identifier.MatchString(name):
			return nil, fmt.Errorf("define %.80q is not an identifier", name)
		case strings.HasPrefix(name, "WEFT_"):
			return nil, fmt.Errorf("define %.80q starts with WEFT_, and Weft sets those itself", name)
		case headerNames()[name]:
			return nil, fmt.Errorf("define %s would replace a name in Weft's header: choose another, such as MY_%s", name, strings.ToUpper(name))
		case strings.ContainsFunc(value, unicode.IsControl) || strings.HasSuffix(value, `\`):
			return nil, fmt.Errorf("define %s is %.80q: want one line", name, value)
		default:
			defines = append(defines, name+"="+value)
		}
	}
	return defines, nil
}

// headerNames holds the identifiers in the device header's code, such as T.
var headerNames = sync.OnceValue(func() map[string]bool {
	names, token := map[string]bool{}, regexp.MustCompile(`//.*|"[^"\n]*"|\w+`)
	_ = fs.WalkDir(include.FS, ".", func(name string, _ fs.DirEntry, _ error) error {
		text, _ := include.FS.ReadFile(name) // Only a folder fails.
		for _, word := range token.FindAllString(string(text), -1) {
			names[word] = true
		}
		return nil
	})
	return names
})

func readHeaders(headers fs.FS, room int) (files []nvrtc.File, err error) {
	entries := 0
	err = fs.WalkDir(headers, ".", func(name string, entry fs.DirEntry, err error) error {
		switch entries++; {
		case err != nil:
			return err
		case entries > maxEntries:
			return fmt.Errorf("there are more than %d files and folders", maxEntries)
		case name == "weft" && entry.IsDir():
			return fs.SkipDir // A copy from weft header, which may be out of date.
		case entry.IsDir() || !slices.Contains(headerExtensions, path.Ext(name)):
			return nil
		}
		text, err := readHeader(headers, name, room)
		if err != nil {
			return fmt.Errorf("%.200q: %w", name, err)
		}
		room -= len(text)
		files = append(files, nvrtc.File{Name: name, Text: text})
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("headers: %w", err)
	}
	return files, nil
}

func readHeader(headers fs.FS, name string, room int) (string, error) {
	if !isPlainPath(name) {
		return "", errors.New("the name cannot be included")
	}
	text, err := ReadFile(headers, name, room)
	if err != nil {
		return "", err
	}
	return decodeText(text, room)
}

// ReadFile reads a regular file, or one byte more than limit of it.
func ReadFile(folder fs.FS, name string, limit int) (string, error) {
	if info, err := fs.Stat(folder, name); err != nil || !info.Mode().IsRegular() {
		return "", cmp.Or(err, errors.New("not a regular file"))
	}
	file, err := folder.Open(name)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	text, err := io.ReadAll(io.LimitReader(file, int64(limit)+1))
	return string(text), err
}

// Digest tells apart the results of [Source.Unit].
func Digest(unit kernelcache.Source) [sha256.Size]byte {
	return sha256.Sum256(fmt.Appendf(nil, "%q %q %q %q", unit.Name, unit.Text, unit.Files, unit.Defines))
}
