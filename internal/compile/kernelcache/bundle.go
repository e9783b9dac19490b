package kernelcache

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/gob"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/weft-gpu/weft/internal/sys/nvrtc"
)

// A bundle is a line with its format's version, the body's length and SHA-256, and the body: a gob of its entries.
const (
	bundleMagic    = "weft kernel bundle "
	bundleVersion  = 1
	maxBundleBytes = 1 << 30
	bundleSumBytes = 8 + sha256.Size
)

// Bundle is cubins that were compiled ahead of time.
type Bundle struct{ entries []bundled }

type bundled struct {
	Name, Target, Compiler string
	Key                    key
	Cubin                  []byte
}

// bundleKey hashes the inputs of a cubin, except for the compiler and the source's name, which only errors use.
func bundleKey(program nvrtc.Program) key {
	program.Source.Name = ""
	return keyOf("bundle", program)
}

// Add compiles sources with NVRTC, through the cache, and returns their cubins.
func (b *Bundle) Add(ctx context.Context, target string, sources []Source) ([][]byte, error) {
	library, err := nvrtc.Load()
	if err != nil {
		return nil, err
	}
	return b.add(ctx, library, library.Version().String(), target, sources)
}

func (b *Bundle) add(ctx context.Context, c compiler, version, target string, sources []Source) ([][]byte, error) {
	cubins, err := build(ctx, c, defaultStore(), target, sources)
	if err != nil {
		return nil, err
	}
	for i, source := range sources {
		program, err := source.program(target)
		if err != nil {
			return nil, err
		}
		b.entries = append(b.entries, bundled{source.Name, target, version, bundleKey(program), cubins[i]})
	}
	return cubins, nil
}

// Encode returns the bundle as a file.
func (b *Bundle) Encode() ([]byte, error) {
	var body bytes.Buffer
	if err := gob.NewEncoder(&body).Encode(b.entries); err != nil {
		return nil, err
	}
	sum := sha256.Sum256(body.Bytes())
	head := binary.LittleEndian.AppendUint64(fmt.Appendf(nil, "%s%d\n", bundleMagic, bundleVersion), uint64(body.Len()))
	file := slices.Concat(head, sum[:], body.Bytes())
	return file, checkBundleSize(int64(len(file)))
}

func checkBundleSize(size int64) error {
	if size > maxBundleBytes {
		return fmt.Errorf("it has %d bytes, and a kernel bundle has at most %d", size, maxBundleBytes)
	}
	return nil
}

func decodeBundle(file []byte) (entries []bundled, err error) {
	const remedy = "copy it again as a binary file, or rebuild it with weft precompile"
	if err := checkBundleSize(int64(len(file))); err != nil {
		return nil, err
	}
	rest, isBundle := bytes.CutPrefix(file, []byte(bundleMagic))
	number, rest, _ := bytes.Cut(rest, []byte("\n"))
	switch version, err := strconv.ParseUint(string(number[:min(len(number), 20)]), 10, 32); {
	case len(file) == 0:
		return nil, errors.New("it is empty; " + remedy)
	case !isBundle:
		return nil, fmt.Errorf("it starts with %q, so it is not a kernel bundle; %s", file[:min(len(file), len(bundleMagic))], remedy)
	case err != nil || version < bundleVersion:
		return nil, errors.New("its first line is damaged; " + remedy)
	case version > bundleVersion:
		return nil, fmt.Errorf("it has format %d, which is newer than this program's %d; rebuild it with this version of weft precompile", version, bundleVersion)
	case len(rest) < bundleSumBytes || binary.LittleEndian.Uint64(rest) > uint64(len(rest)-bundleSumBytes):
		return nil, fmt.Errorf("it is cut short, at %d bytes; %s", len(file), remedy)
	}
	body := rest[bundleSumBytes:]
	if sum := sha256.Sum256(body); binary.LittleEndian.Uint64(rest) != uint64(len(body)) || !bytes.Equal(sum[:], rest[8:bundleSumBytes]) {
		return nil, errors.New("it is damaged: its checksum does not match; " + remedy)
	}
	if err := gob.NewDecoder(bytes.NewReader(body)).Decode(&entries); err != nil {
		return nil, fmt.Errorf("it is damaged: %w; %s", err, remedy)
	}
	return entries, nil
}
