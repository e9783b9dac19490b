package kernelcache

import "sync"

// unstored holds in memory, by path, the entries that could not be written. With a read-only home, a process then compiles
// a kernel once, and not once for every GPU.
var unstored = memory{cubins: map[string][]byte{}}

type memory struct {
	mu     sync.Mutex
	cubins map[string][]byte
}

func (m *memory) get(path string) ([]byte, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	cubin, ok := m.cubins[path]
	return cubin, ok
}

func (m *memory) put(path string, cubin []byte) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.cubins[path] = cubin
}
