package launch

import (
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A rank is one process that Run started.
type rank struct {
	number int
	cmd    *exec.Cmd
	pipes  [2]*os.File // the reading ends of stdout and stderr

	status int    // 128 plus the signal, if one ended it
	how    string // how it ended
	// reported is closed once a failure has been noted on standard error.
	reported chan struct{}
}

func startRank(number int, cmd *exec.Cmd, bindCPUs func() (func(), error)) (_ *rank, err error) {
	r := &rank{number: number, cmd: cmd, reported: make(chan struct{})}
	var ends [2]*os.File
	defer func() {
		for i := range ends {
			_ = ends[i].Close()
			if err != nil {
				_ = r.pipes[i].Close()
			}
		}
	}()
	for i := range ends {
		if r.pipes[i], ends[i], err = os.Pipe(); err != nil {
			return nil, err
		}
	}
	cmd.Stdout, cmd.Stderr = ends[0], ends[1]
	// In its own session a rank gets Ctrl-C only from the launcher. Unlike a background process group, it can
	// still read the terminal.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL}
	if bindCPUs != nil {
		// The rank inherits this thread's CPUs, so it is bound before it makes a thread or counts them.
		restore, err := bindCPUs()
		if err != nil {
			return nil, err
		}
		defer restore()
	}
	if err = cmd.Start(); err != nil {
		return nil, err
	}
	return r, nil
}

func (r *rank) wait() {
	err := r.cmd.Wait()
	if r.cmd.ProcessState == nil {
		r.status, r.how = 1, fmt.Sprintf("was lost: %v", err)
		return
	}
	r.status = r.cmd.ProcessState.ExitCode()
	r.how = fmt.Sprintf("exited with status %d", r.status)
	if state, ok := r.cmd.ProcessState.Sys().(syscall.WaitStatus); ok && state.Signaled() {
		r.status = 128 + int(state.Signal())
		r.how = fmt.Sprintf("was killed by signal %d", state.Signal())
		if name := unix.SignalName(state.Signal()); name != "" {
			r.how += " (" + name + ")"
		}
	}
}

// signal reaches the rank and its children, since a rank is often a script. It reports whether any exist.
func (r *rank) signal(s syscall.Signal) bool { return syscall.Kill(-r.cmd.Process.Pid, s) == nil }

// stopReadingAt gives up on pipes that the rank's children still hold.
func (r *rank) stopReadingAt(deadline time.Time) {
	for _, pipe := range r.pipes {
		_ = pipe.SetReadDeadline(deadline) // Most are closed by now.
	}
}
