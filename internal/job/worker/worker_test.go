package worker

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/weft-gpu/weft/internal/testutil/testdev/reexec"
)

func TestMain(m *testing.M) {
	if os.Args[len(os.Args)-1] != "serve" {
		goleak.VerifyTestMain(m)
	} else if err := Serve(misbehave); err != nil {
		panic(err)
	}
}

// misbehave echoes a request, and then hangs or crashes.
func misbehave(request string, send func(string)) {
	fmt.Println("cause")
	send(request)
	if request == "crash" {
		fmt.Fprintln(os.Stderr, strings.Repeat("noise\n", 100_000)+"end")
		os.Exit(3)
	}
	select {}
}

func start(t *testing.T, request string) *Process[string, string] {
	t.Helper()
	pipes := func() (n int) {
		paths, _ := filepath.Glob("/proc/self/fd/*")
		for _, path := range paths {
			if target, _ := os.Readlink(path); strings.HasPrefix(target, "pipe:") {
				n++
			}
		}
		return n
	}
	before := pipes()
	t.Cleanup(func() { assert.Equal(t, before, pipes(), "a pipe leaked") })
	p, err := Start[string, string](reexec.Command(t, "serve"))
	require.NoError(t, err)
	p.Send(request)
	reply, err := p.Receive(t.Context())
	require.NoError(t, err)
	require.Equal(t, request, reply)
	return p
}

func TestACrashKeepsBothEndsOfTheOutput(t *testing.T) {
	_, err := start(t, "crash").Receive(t.Context())
	require.EqualError(t, err, "the worker process crashed (exit status 3) and said: cause")
	var crash *CrashError
	require.ErrorAs(t, err, &crash)
	assert.Regexp(t, `(?s)^cause\n.*\(\d+ bytes left out\).*\nend\n$`, crash.Output)
	assert.Less(t, len(crash.Output), 3*excerptBytes)
}

func TestAHungWorkerIsKilledWhenTheContextEnds(t *testing.T) {
	p := start(t, "hang")
	ctx, cancel := context.WithTimeoutCause(t.Context(), 10*time.Millisecond, assert.AnError)
	defer cancel()
	_, err := p.Receive(ctx)
	require.ErrorIs(t, err, assert.AnError)
	assert.Equal(t, "signal: killed", p.Stop(t.Context(), time.Minute).Status)
}

// Stop closes the request pipe, as the parent's death does.
func TestAHungWorkerExitsWithItsParent(t *testing.T) {
	assert.Equal(t, Exit{Status: "exit status 0", Success: true, Output: "cause\n"}, start(t, "hang").Stop(t.Context(), time.Minute))
}
