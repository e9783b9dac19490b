package topology

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"regexp"

	"github.com/weft-gpu/weft/internal/fileio/jsonfile"
	"github.com/weft-gpu/weft/internal/fileio/outfile"
)

const (
	formatName    = "weft-topology"
	formatVersion = 1
	maxFileBytes  = 8 << 20
)

// jsonStart matches the start of a JSON object, but not a wiki's {code} tag, which may come before a matrix.
var jsonStart = regexp.MustCompile(`^\s*\{\s*(?:["}]|$)`)

type file struct {
	Format  string `json:"format"`
	Version int    `json:"version"`
	Snapshot
}

// Save writes the snapshot as JSON. The file is replaced whole or not at all.
func (s *Snapshot) Save(path string) error {
	target, err := outfile.Target(path)
	if err == nil {
		err = outfile.Replace(target, s.WriteJSON)
	}
	if err != nil {
		return fmt.Errorf("topology: saving %q: %w", path, err)
	}
	return nil
}

// WriteJSON writes what Save does.
func (s *Snapshot) WriteJSON(w io.Writer) error {
	if err := s.check(); err != nil {
		return err
	}
	data, err := json.MarshalIndent(file{formatName, formatVersion, *s}, "", " ")
	if err != nil {
		return err
	}
	if data = append(data, '\n'); len(data) > maxFileBytes {
		return fmt.Errorf("the snapshot would be larger than %d MiB", maxFileBytes>>20)
	}
	_, err = w.Write(data)
	return err
}

// Load reads a file of at most 8 MiB that Save wrote, or that holds the output of `nvidia-smi topo -m`.
func Load(path string) (*Snapshot, error) {
	s, err := decode(jsonfile.ReadFile(path, maxFileBytes))
	if err != nil {
		return nil, fmt.Errorf("topology: loading %q: %w", path, err)
	}
	return s, nil
}

// Read is Load for a stream, such as standard input. It blocks until the stream ends.
func Read(r io.Reader) (*Snapshot, error) {
	s, err := decode(jsonfile.ReadText(r, maxFileBytes))
	if err != nil {
		return nil, fmt.Errorf("topology: %w", err)
	}
	return s, nil
}

// decode parses the result of a read, in either format.
func decode(data []byte, err error) (*Snapshot, error) {
	if err != nil {
		return nil, err
	}
	parse := parseMatrix
	if jsonStart.Match(data) || bytes.Contains(data, []byte(`"`+formatName+`"`)) {
		parse = parseJSON
	}
	s, err := parse(data)
	if err != nil {
		return nil, err
	}
	if err := s.check(); err != nil {
		return nil, fmt.Errorf("the topology is damaged: %w", err)
	}
	return s, nil
}

func parseJSON(data []byte) (*Snapshot, error) {
	var f file
	if err := jsonfile.Decode(data, formatName, formatVersion, &f); err != nil {
		return nil, fmt.Errorf("the snapshot cannot be read: %w", err)
	}
	return &f.Snapshot, nil
}
