package worker

import (
	"fmt"
	"sync"
)

// excerptBytes is how much an excerpt keeps of each end.
const excerptBytes = 2 << 10

// excerpt keeps both ends of what is written to it. The start explains a crash, and the end shows where a hang began.
type excerpt struct {
	mu         sync.Mutex
	head, tail []byte
	dropped    int
}

func (e *excerpt) Write(text []byte) (int, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	room := min(excerptBytes-len(e.head), len(text))
	e.head, e.tail = append(e.head, text[:room]...), append(e.tail, text[room:]...)
	if excess := len(e.tail) - excerptBytes; excess > 0 {
		e.tail, e.dropped = e.tail[excess:], e.dropped+excess
	}
	return len(text), nil
}

func (e *excerpt) String() string {
	e.mu.Lock()
	defer e.mu.Unlock()
	gap := ""
	if e.dropped > 0 {
		gap = fmt.Sprintf("\n(%d bytes left out)\n", e.dropped)
	}
	return string(e.head) + gap + string(e.tail)
}
