package transport

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/weft-gpu/weft/internal/compile/kernelcache"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/job/worker"
	"github.com/weft-gpu/weft/internal/transport/links"
)

const (
	// childVariable makes this program a probe process. It holds the parent's process ID.
	childVariable = "WEFT_FABRIC_PROBE"
	// childTimeouts is how many set-up timeouts a child may take: it also makes contexts and compiles.
	childTimeouts = 6
	// maxReasonRunes keeps the start of an error. A dead context fails every later call, and the first says why.
	maxReasonRunes = 2000
)

type request struct {
	GPUs []string
	Mode device.Mode
}

type reply struct {
	Passed bool
	Reason string
	Found  Findings
	// Version is the child's checkVersion.
	Version string
}

func init() {
	parent := os.Getenv(childVariable)
	if parent == "" {
		return
	}
	if parent != strconv.Itoa(os.Getppid()) || worker.Serve(answer) != nil {
		fmt.Fprintf(os.Stderr, "%s is for Weft's own use: unset it\n", childVariable)
		os.Exit(2)
	}
	os.Exit(0)
}

func answer(r request, send func(reply)) {
	result := reply{Version: checkVersion()}
	var err error
	if result.Found, err = r.check(); err != nil {
		result.Reason = fmt.Sprintf("%.*s", maxReasonRunes, err)
	}
	result.Passed = err == nil
	send(result)
}

// check leaves the devices open after a failure, because closing one waits for a kernel that may never end.
func (r request) check() (found Findings, err error) {
	var devices []*device.Device
	for _, name := range r.GPUs {
		d, err := device.Open(name)
		if err != nil {
			return Findings{}, err
		}
		devices = append(devices, d)
	}
	ctx := context.Background()
	if found.Sums, err = links.Trace(ctx, devices, r.Mode, func(string) {}); err != nil {
		return Findings{}, err
	}
	found.Times, err = Time(ctx, devices, r.Mode, true)
	for _, d := range devices {
		if err == nil && (found.Fabric == 0 || found.Mapped != 0) { // A failure of mapped may have left a kernel too.
			err = d.Close()
		}
	}
	return found, err
}

// askChild returns nil only if a child process passed the request's check and then ended well.
func askChild(ctx context.Context, command *exec.Cmd, r request) (Findings, error) {
	timeout, err := device.SetupTimeout()
	if err != nil {
		return Findings{}, err
	}
	child, err := startChild(command)
	if err != nil {
		return Findings{}, fmt.Errorf("cannot start the probe process: %w", err)
	}
	limit := childTimeouts * timeout
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("the probe process had not ended after %v", limit))
	defer cancel()
	child.Send(r)
	result, err := child.Receive(ctx)
	exit := child.Stop(ctx, limit)
	switch {
	case !exit.Success && ctx.Err() != nil:
		err = context.Cause(ctx)
	case err == nil && result.Version != checkVersion():
		err = fmt.Errorf("the helper %s is of another version of Weft; %s", command.Path, helperAdvice)
	case err == nil && !result.Passed:
		err = errors.New(result.Reason)
	case !exit.Success:
		err = fmt.Errorf("the probe process crashed (%s) and said %.200q", exit.Status, exit.FirstLine())
	case err != nil:
		err = fmt.Errorf("the probe process, %s, ended without a verdict", command.Path)
	}
	return result.Found, err
}

func startChild(command *exec.Cmd) (*worker.Process[request, reply], error) {
	command.Env = append(os.Environ(), fmt.Sprintf("%s=%d", childVariable, os.Getpid()))
	command.Stdout = io.Discard // What other packages' inits print does not explain a crash.
	// The child never runs main, where a program passes its bundle, so it gets the link check's kernel in a file.
	bundle, err := kernelcache.Excerpt(links.Source().Name)
	if err != nil {
		return nil, err
	}
	if bundle != nil {
		descriptor, err := unix.MemfdCreate("weft-probe", unix.MFD_CLOEXEC)
		if err != nil {
			return nil, os.NewSyscallError("memfd_create", err)
		}
		file := os.NewFile(uintptr(descriptor), "weft-probe")
		defer func() { _ = file.Close() }()
		if _, err := file.Write(bundle); err != nil {
			return nil, err
		}
		command.ExtraFiles = []*os.File{file}
		command.Env = append(command.Env, fmt.Sprintf("%s=/proc/self/fd/%d", kernelcache.BundleVariable, worker.FirstExtraFile))
	}
	return worker.Start[request, reply](command)
}
