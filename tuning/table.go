package tuning

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/weft-gpu/weft/collectives/plan"
)

// Fingerprint is what a table's timings depend on. A table steers only a communicator with the same one.
type Fingerprint struct {
	// Device is the GPU's model, or several with commas.
	Device string `json:"device"`
	// Transport includes the operations that its hardware has.
	Transport string `json:"transport"`
	// Layout numbers each rank's device: "0,0" is two ranks that share one, and "0,1" two that do not.
	Layout string `json:"layout"`
	// MaxCTAs is the communicator's cap.
	MaxCTAs int `json:"max_ctas"`
	// Kernels names the revision of the kernels. It changes when their timings do.
	Kernels string `json:"kernels"`
}

// Mismatch says why a table with this fingerprint is not for the other. It is empty if they match, in any case.
func (f Fingerprint) Mismatch(other Fingerprint) string {
	var differences []string
	for _, field := range [...][3]string{
		{"device", f.Device, other.Device},
		{"transport", f.Transport, other.Transport},
		{"layout", f.Layout, other.Layout},
		{"max_ctas", fmt.Sprint(f.MaxCTAs), fmt.Sprint(other.MaxCTAs)},
		{"kernels", f.Kernels, other.Kernels},
	} {
		if !slices.EqualFunc(strings.Fields(field[1]), strings.Fields(field[2]), strings.EqualFold) {
			differences = append(differences, fmt.Sprintf("%s %.256q, not %.256q", field[0], field[1], field[2]))
		}
	}
	if differences == nil {
		return ""
	}
	return "it is for " + strings.Join(differences, "; ")
}

// Table holds the choice for each case and size.
type Table struct {
	Fingerprint Fingerprint
	// GroupSize is the one that hierarchical choices were measured with, or 0.
	GroupSize int
	Entries   []Entry
}

// Entry divides a case's sizes into ranges.
type Entry struct {
	Case
	// Ranges rise from 0 bytes.
	Ranges []Range
}

// Range is the sizes from FromBytes up to the next range. A size is that of the call's longer buffer.
type Range struct {
	FromBytes int64
	Choice    Choice
	// Fallback, if not zero, is for calls that may not have Choice, such as deterministic ones.
	Fallback Choice
}

// MaxRanges bounds an entry's ranges, and so the time that a lookup takes.
const MaxRanges = 1024

// Lookup returns the range that holds a call, if the table has its case. A nil table has none.
func (t *Table) Lookup(c Case, bytes int64) (Range, bool) {
	if t == nil {
		return Range{}, false
	}
	for _, e := range t.Entries {
		if e.Case == c && len(e.Ranges) > 0 {
			return *RangeOf(e.Ranges, bytes), true
		}
	}
	return Range{}, false
}

// RangeOf returns the range that holds a size. There must be at least one. It allocates nothing.
func RangeOf(ranges []Range, bytes int64) *Range {
	low, high := 0, len(ranges)
	for high-low > 1 {
		if middle := (low + high) / 2; ranges[middle].FromBytes <= bytes {
			low = middle
		} else {
			high = middle
		}
	}
	return &ranges[low]
}

// Clone returns a copy that shares no memory with t.
func (t *Table) Clone() *Table {
	clone := *t
	clone.Entries = slices.Clone(t.Entries)
	for i, e := range clone.Entries {
		clone.Entries[i].Ranges = slices.Clone(e.Ranges)
	}
	return &clone
}

// String names the table by a hash of all that it holds.
func (t *Table) String() string {
	if t == nil {
		return "none"
	}
	hash := sha256.Sum256(bytes.ToLower(fmt.Appendf(nil, "%#v", *t)))
	return fmt.Sprintf("%x", hash[:6])
}

// Check says what is wrong with the table, and where.
func (t *Table) Check() error {
	path, err := t.fault()
	if path != "" {
		return fmt.Errorf("%s: %w", path, err)
	}
	return err
}

func (t *Table) fault() (path string, _ error) {
	if t == nil {
		return "", errors.New("the table is nil")
	}
	switch f := t.Fingerprint; {
	case f.Device == "" || f.Transport == "" || f.Layout == "" || f.Kernels == "":
		return "fingerprint", errors.New("want a device, a transport, a layout and kernels")
	case f.MaxCTAs < 1 || f.MaxCTAs > MaxCTAs:
		return "fingerprint", fmt.Errorf("max_ctas is %d: want 1 to %d", f.MaxCTAs, MaxCTAs)
	case t.GroupSize < 0 || t.GroupSize > plan.MaxRanks:
		return "", fmt.Errorf("group_size is %d: want 0 to %d", t.GroupSize, plan.MaxRanks)
	}
	for i, e := range t.Entries {
		if err := t.checkEntry(i); err != nil {
			return fmt.Sprintf("entries[%d]", i), err
		}
		for j := range e.Ranges {
			if err := e.checkRange(j, t.Fingerprint.MaxCTAs); err != nil {
				return fmt.Sprintf("entries[%d].ranges[%d]", i, j), err
			}
		}
	}
	return "", nil
}

func (t *Table) checkEntry(i int) error {
	e := &t.Entries[i]
	if err := e.Check(); err != nil {
		return err
	}
	if slices.ContainsFunc(t.Entries[:i], func(earlier Entry) bool { return earlier.Case == e.Case }) {
		return fmt.Errorf("%v has an entry already", e.Case)
	}
	if len(e.Ranges) < 1 || len(e.Ranges) > MaxRanges {
		return fmt.Errorf("%d ranges: want 1 to %d", len(e.Ranges), MaxRanges)
	}
	return nil
}

func (e *Entry) checkRange(i, maxCTAs int) error {
	r := e.Ranges[i]
	switch {
	case i == 0 && r.FromBytes != 0:
		return fmt.Errorf("from_bytes is %d: want 0 in the first range", r.FromBytes)
	case i > 0 && r.FromBytes <= e.Ranges[i-1].FromBytes:
		return fmt.Errorf("from_bytes is %d: want more than the %d before it", r.FromBytes, e.Ranges[i-1].FromBytes)
	}
	if r.Fallback != (Choice{}) {
		if err := r.Fallback.check(e.Collective, maxCTAs); err != nil {
			return fmt.Errorf("fallback: %w", err)
		}
	}
	return r.Choice.check(e.Collective, maxCTAs)
}

func (c Choice) check(collective plan.Collective, maxCTAs int) error {
	switch {
	case !c.Algorithm.Valid():
		return errors.New("want an algorithm: one-shot, two-shot, ring, tree, multimem or hierarchical")
	case c.Protocol < Packet || c.Protocol > Bulk:
		return errors.New("want a protocol: packet, counted or bulk")
	case !plan.Serves(c.Algorithm, collective):
		return fmt.Errorf("there is no %v %v", c.Algorithm, collective)
	case c.Algorithm == plan.Multimem && c.Protocol == Packet:
		return errors.New("multimem cannot use packets: want counted or bulk")
	case c.CTAs < 1 || c.CTAs > maxCTAs:
		return fmt.Errorf("ctas is %d: want 1 to max_ctas, %d", c.CTAs, maxCTAs)
	case c.TileBytes < 0 || c.TileBytes > MaxTileBytes || c.TileBytes%TileUnit != 0:
		return fmt.Errorf("tile_bytes is %d: want a multiple of %d up to %d", c.TileBytes, TileUnit, MaxTileBytes)
	}
	return nil
}
