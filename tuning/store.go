package tuning

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Dir returns the folder where tables are found: $WEFT_TUNING_DIR, or else weft/tuning in the user's
// configuration folder. It is empty if the variable is "off", or the user has no such folder.
func Dir() string {
	switch dir := os.Getenv("WEFT_TUNING_DIR"); {
	case strings.EqualFold(dir, "off"):
		return ""
	case dir != "":
		return dir
	}
	dir, err := os.UserConfigDir()
	if err != nil {
		return ""
	}
	return filepath.Join(dir, "weft", "tuning")
}

// FileName returns the name under which a table with this fingerprint is looked for first.
func (f Fingerprint) FileName() string {
	words := strings.FieldsFunc(strings.ToLower(f.Device), func(r rune) bool { return (r < 'a' || r > 'z') && (r < '0' || r > '9') })
	hash := sha256.Sum256([]byte(strings.ToLower(fmt.Sprintf("%q %q %q %d %q", f.Device, f.Transport, f.Layout, f.MaxCTAs, f.Kernels))))
	return fmt.Sprintf("%.48s-%dranks-%x.json", strings.Join(words, "-"), strings.Count(f.Layout, ",")+1, hash[:6])
}

// maxFilesSearched bounds the time that a folder of other tables adds to making a communicator.
const maxFilesSearched = 64

// Found is the outcome of a search for a table.
type Found struct {
	// Table is nil if none matches.
	Table *Table
	Path  string
	// Skipped has a line for each file that was looked at and not used, with the reason.
	Skipped []string
}

// Search looks in a folder for a table with a fingerprint: under its file name, in any case, and then in the
// first 64 other JSON files. A damaged file is an error if its name or its fingerprint matches, and is otherwise
// skipped, as is a folder that cannot be read. Search blocks on the disk.
func Search(dir string, f Fingerprint) (found Found, _ error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		found.Skipped = append(found.Skipped, fmt.Sprintf("folder %q: %v", dir, errors.Unwrap(err)))
	}
	own := f.FileName()
	var names, others []string
	for _, entry := range entries {
		switch name := entry.Name(); {
		case name == own:
			names = slices.Insert(names, 0, name)
		case strings.EqualFold(name, own):
			names = append(names, name)
		case strings.EqualFold(filepath.Ext(name), ".json"):
			others = append(others, name)
		}
	}
	for _, name := range append(names, others[:min(len(others), maxFilesSearched)]...) {
		path, named := filepath.Join(dir, name), strings.EqualFold(name, own)
		text, err := readFile(path)
		claimed := claimedFingerprint(text)
		ours := named || claimed.Mismatch(f) == ""
		var table *Table
		if err == nil && (ours || claimed == Fingerprint{}) {
			if table, err = decode(text); err == nil {
				claimed = table.Fingerprint
			}
		}
		switch {
		case err != nil && ours:
			return found, fileError(path, err)
		case err != nil:
			found.Skipped = append(found.Skipped, fileError(path, err).Error())
		case claimed.Mismatch(f) != "":
			found.Skipped = append(found.Skipped, fileError(path, errors.New(claimed.Mismatch(f))).Error())
		default:
			found.Table, found.Path = table, path
			return found, nil
		}
	}
	if len(others) > maxFilesSearched {
		found.Skipped = append(found.Skipped, fmt.Sprintf("folder %q: %d more files were not looked at", dir, len(others)-maxFilesSearched))
	}
	return found, nil
}

// claimedFingerprint returns as much as can be made out of the fingerprint of a file that may be damaged. That of a
// newer format may mean something else, and is left out.
func claimedFingerprint(text []byte) Fingerprint {
	var head struct {
		Version     float64
		Fingerprint Fingerprint
	}
	if _ = json.Unmarshal(text, &head); head.Version > formatVersion {
		return Fingerprint{}
	}
	return head.Fingerprint
}
