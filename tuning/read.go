package tuning

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/fileio/jsonfile"
)

const maxFileBytes = 16 << 20

// Load reads a table file of at most 16 MiB. Its errors name the file and the place. It blocks on the disk.
func Load(path string) (*Table, error) {
	text, err := readFile(path)
	if err != nil {
		return nil, fileError(path, err)
	}
	table, err := decode(text)
	return table, fileError(path, err)
}

func fileError(path string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("tuning table %q: %w", path, err)
}

func readFile(path string) ([]byte, error) {
	// Opening a pipe could block for good.
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, errors.New("it is not a regular file")
	}
	return jsonfile.ReadFile(path, maxFileBytes)
}

// Decode is the inverse of [Table.Encode]. The text is UTF-8, or UTF-16 with a byte order mark, and names may be
// in any case. A name that is unknown or repeated is an error.
func Decode(text []byte) (*Table, error) {
	text, err := jsonfile.ReadText(bytes.NewReader(text), maxFileBytes)
	if err != nil {
		return nil, err
	}
	return decode(text)
}

// tableFile is a table as JSON. Most of its values are left untyped, so that the reader can tell 0 from a missing
// number, take 1e3 for an integer, and give the place of a name that it does not know.
type tableFile struct {
	Version     float64 `json:"version"`
	Fingerprint struct {
		Fingerprint
		MaxCTAs any `json:"max_ctas"`
	} `json:"fingerprint"`
	GroupSize any `json:"group_size"`
	Entries   []struct {
		Collective any `json:"collective"`
		Elements   any `json:"elements"`
		Buffers    any `json:"buffers"`
		Ranges     []struct {
			FromBytes any `json:"from_bytes"`
			choiceFile
			Fallback *choiceFile `json:"fallback"`
		} `json:"ranges"`
	} `json:"entries"`
}

type choiceFile struct {
	Algorithm any `json:"algorithm"`
	Protocol  any `json:"protocol"`
	CTAs      any `json:"ctas"`
	TileBytes any `json:"tile_bytes"`
}

func decode(text []byte) (*Table, error) {
	var file tableFile
	if err := jsonfile.Decode(text, "", formatVersion, &file); err != nil {
		return nil, err
	}
	r := &reader{text: text}
	t := &Table{Fingerprint: file.Fingerprint.Fingerprint, GroupSize: r.integer("group_size", cmp.Or(file.GroupSize, any(0.0)))}
	t.Fingerprint.MaxCTAs = r.integer("fingerprint.max_ctas", file.Fingerprint.MaxCTAs)
	if file.Entries == nil {
		r.fail("entries", errors.New("want a list"))
	}
	for i, e := range file.Entries {
		path := fmt.Sprintf("entries[%d]", i)
		entry := Entry{Case: Case{
			word(r, path+".collective", e.Collective, ParseCollective),
			word(r, path+".elements", e.Elements, ParseElements),
			word(r, path+".buffers", e.Buffers, ParseBuffers),
		}}
		for j, from := range e.Ranges {
			path := fmt.Sprintf("%s.ranges[%d]", path, j)
			entry.Ranges = append(entry.Ranges, Range{
				int64(r.integer(path+".from_bytes", from.FromBytes)), r.choice(path, &from.choiceFile), r.choice(path+".fallback", from.Fallback),
			})
		}
		t.Entries = append(t.Entries, entry)
	}
	if r.fail(t.fault()); r.err != nil {
		return nil, r.err
	}
	return t, nil
}

// reader converts a file's values, and keeps the first error with its place.
type reader struct {
	text []byte
	err  error
}

func (r *reader) fail(path string, err error) {
	if err != nil && r.err == nil {
		r.err = jsonfile.Locate(r.text, path, err)
	}
}

func (r *reader) integer(path string, value any) int {
	number, ok := value.(float64)
	if !ok || number != math.Trunc(number) || math.Abs(number) >= 1<<53 {
		r.fail(path, errors.New("want a whole number below 2^53, without quotes"))
	}
	return int(number)
}

func word[T any](r *reader, path string, value any, parse func(string) (T, error)) T {
	text, ok := value.(string)
	if !ok {
		r.fail(path, errors.New("want text in quotes"))
	}
	parsed, err := parse(text)
	r.fail(path, err)
	return parsed
}

func (r *reader) choice(path string, c *choiceFile) Choice {
	if c == nil {
		return Choice{}
	}
	return Choice{
		word(r, path+".algorithm", c.Algorithm, parseAlgorithm), word(r, path+".protocol", c.Protocol, parseProtocol),
		r.integer(path+".ctas", c.CTAs), r.integer(path+".tile_bytes", cmp.Or(c.TileBytes, any(0.0))),
	}
}

func parseAlgorithm(name string) (plan.Algorithm, error) {
	return parse("algorithm", name, plan.Hierarchical)
}

func parseProtocol(name string) (Protocol, error) { return parse("protocol", name, Bulk) }
