package tuning

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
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
