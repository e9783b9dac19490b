package worker

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// Serve passes the parent's requests to handle, one at a time. Any goroutine may call send, any number of times.
// Serve returns when the parent stops the worker or dies, even if handle hangs. The process must then exit.
func Serve[Request, Reply any](handle func(request Request, send func(Reply))) error {
	for _, descriptor := range []int{requestDescriptor, replyDescriptor} {
		var stat unix.Stat_t
		if err := unix.Fstat(descriptor, &stat); err != nil || stat.Mode&unix.S_IFMT != unix.S_IFIFO {
			return errors.New("a worker is started by Weft, not by hand")
		}
		// A process that a library starts must not keep the pipe open after this one has died.
		unix.CloseOnExec(descriptor)
	}
	decoder := json.NewDecoder(os.NewFile(requestDescriptor, "requests"))
	encoder := json.NewEncoder(os.NewFile(replyDescriptor, "replies"))
	requests, ended := make(chan Request), make(chan error)
	var sending sync.Mutex
	send := func(reply Reply) {
		sending.Lock()
		defer sending.Unlock()
		if err := encoder.Encode(reply); err != nil {
			ended <- fmt.Errorf("sending a reply: %w", err)
		}
	}
	go func() {
		for request := range requests {
			handle(request, send)
		}
	}()
	go func() {
		for {
			var request Request
			if err := decoder.Decode(&request); err != nil {
				ended <- fmt.Errorf("reading a request: %w", err)
				return
			}
			requests <- request
		}
	}()
	if err := <-ended; !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}
