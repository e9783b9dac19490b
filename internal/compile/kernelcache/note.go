package kernelcache

import (
	"os"
	"strconv"

	"github.com/weft-gpu/weft/internal/sys/nvrtc"
)

// Note is a cache entry which records that some fact held for a kernel, as the default NVRTC builds it. Without NVRTC there
// are no notes.
type Note struct {
	cache store
	key   key
}

// NewNote returns the note of some facts. Other facts, source, target or compiler make another note.
func NewNote(facts, target string, source Source) (Note, error) {
	library, err := nvrtc.Load()
	if err != nil {
		return Note{}, err
	}
	program, err := source.program(target)
	return Note{defaultStore(), keyOf("note "+strconv.Quote(facts)+library.Identity(), program)}, err
}

// Read returns the note's text, if some process has saved it.
func (n Note) Read() (text []byte, saved bool) { return n.cache.get(n.key) }

// Save stores the note, if the cache can be written.
func (n Note) Save(text []byte) { _ = n.cache.put(n.key, text) }

// Remove withdraws the note, if the cache can be written.
func (n Note) Remove() {
	if n.cache.dir != "" {
		_ = os.Remove(n.cache.path(n.key))
	}
}
