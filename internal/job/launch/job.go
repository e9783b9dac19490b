// Package launch tells a process its place in a job, from the variables that its launcher set, and is itself the
// small local launcher behind "weft run".
package launch

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/weft-gpu/weft/internal/job/rendezvous"
)

const (
	maxSize       = 1 << 16
	maxNameBytes  = 80
	maxHostBytes  = 253
	maxTokenBytes = 4096
)

// Job is one process's view of a job.
type Job struct {
	Launcher              string // "weft run", "torchrun", "mpirun", "srun", or "WEFT_RANK" when set by hand
	Rank, Size, LocalRank int
	Address               string   // where rank 0 listens: "@name" (abstract Unix socket, at most 80 bytes) for a job on one host, else "host:port"
	Token                 string   // may be empty for a job on one host: the rendezvous then admits only the same user
	Fallbacks             []string // where rank 0 listens instead, if a derived port is in use
	Identity              string   // what the launcher says to tell this job from others; the same on all its ranks
	Origin                string   // the variables that give the rank and the size, for people
	EndedAt               string   // as in rendezvous.Config
}

// Rendezvous returns the configuration with which this process joins the job.
func (j Job) Rendezvous() rendezvous.Config {
	return rendezvous.Config{
		Rank: j.Rank, Size: j.Size, Address: j.Address, Fallbacks: j.Fallbacks, Token: j.Token, Identity: j.Identity, Origin: j.Origin,
		EndedAt: j.EndedAt,
	}
}

// ErrNoLauncher means that no launcher started this process.
var ErrNoLauncher = errors.New(`no launcher started this process: start it with "weft run -n N -- program", ` +
	`"torchrun --no-python", mpirun or srun, or set WEFT_RANK, WEFT_SIZE and WEFT_ADDR`)

// FromEnv returns the job of the innermost launcher. WEFT_ADDR, and WEFT_TOKEN_FILE or else WEFT_TOKEN, override
// what the launcher implies. An empty variable counts as unset.
func FromEnv(getenv func(string) string) (Job, error) {
	env := environment(getenv)
	l, job, err := env.place()
	if err != nil {
		return Job{}, err
	}
	job.Address = env("WEFT_ADDR")
	if l != &weftRun && job.Address == env(runAddressVariable) {
		job.Address = "" // It belongs to an enclosing weft run, each of whose ranks may start a job.
	}
	addresses := []string{job.Address}
	switch {
	case job.Address != "":
		err = checkAddress(job.Address)
	case job.Size == 1:
		addresses = localAddress("alone", processIdentity(os.Getpid()))
	default:
		addresses, err = l.addresses(env, job)
	}
	if err == nil {
		job.Token, err = env.token()
	}
	if err != nil {
		return Job{}, err
	}
	job.Address, job.Fallbacks, job.Identity, job.Origin = addresses[0], addresses[1:], l.identity(env), env.origin(l)
	if job.Address == env(runAddressVariable) {
		job.EndedAt = endedAddress(job.Address)
	}
	return job, nil
}

func endedAddress(runAddress string) string { return runAddress + "-ended" }

// Place is FromEnv for only the launcher, the ranks and the size. It works where the rest cannot be found.
func Place(getenv func(string) string) (Job, error) {
	_, job, err := environment(getenv).place()
	return job, err
}

// Machine returns the text of MachineVariable, unless it is about an enclosing job.
func Machine(getenv func(string) string) string {
	if env := environment(getenv); env.innermost() == &weftRun && env("WEFT_ADDR") == env(runAddressVariable) {
		return env(MachineVariable)
	}
	return ""
}

type environment func(string) string

func (env environment) place() (*launcher, Job, error) {
	l := env.innermost()
	if l == nil {
		return nil, Job{}, ErrNoLauncher
	}
	job := Job{Launcher: l.name}
	var err error
	if job.Size, err = env.number(l.size, 1, maxSize); err != nil {
		return nil, Job{}, err
	}
	if job.Rank, err = env.number(l.rank, 0, job.Size-1); err != nil {
		return nil, Job{}, err
	}
	if l.guessLocalRank != nil && env(l.localRank) == "" {
		job.LocalRank = l.guessLocalRank(env, job)
	} else if job.LocalRank, err = env.number(l.localRank, 0, job.Size-1); err != nil {
		return nil, Job{}, err
	}
	return l, job, nil
}

func (env environment) number(name string, least, most int) (int, error) {
	value := env(name)
	if value == "" {
		return 0, fmt.Errorf("%s is not set: want a whole number from %d to %d", name, least, most)
	}
	n, err := strconv.Atoi(value)
	if err != nil || n < least || n > most {
		return 0, fmt.Errorf("%s is %.80q: want a whole number from %d to %d", name, value, least, most)
	}
	return n, nil
}

func (env environment) token() (string, error) {
	path := env("WEFT_TOKEN_FILE")
	if path == "" {
		token := env("WEFT_TOKEN")
		if len(token) > maxTokenBytes {
			return "", fmt.Errorf("WEFT_TOKEN has %d bytes: the limit is %d", len(token), maxTokenBytes)
		}
		return token, nil
	}
	token, err := readToken(path)
	if pathErr, ok := errors.AsType[*os.PathError](err); ok {
		err = pathErr.Err // The path is quoted below.
	}
	if err != nil {
		return "", fmt.Errorf("WEFT_TOKEN_FILE is %.200q: %w", path, err)
	}
	return token, nil
}

func readToken(path string) (string, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // Opening a pipe must not block.
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return "", errors.New("it is not a regular file")
	}
	const maxTextBytes = 3 * maxTokenBytes // Line ends and blank lines do not count against the token.
	text := transform.NewReader(file, unicode.BOMOverride(unicode.UTF8.NewDecoder()))
	content, err := io.ReadAll(io.LimitReader(text, maxTextBytes+1))
	token := strings.TrimSpace(strings.ReplaceAll(string(content), "\r\n", "\n"))
	switch {
	case err != nil:
		return "", err
	case len(token) > maxTokenBytes || len(content) > maxTextBytes:
		return "", fmt.Errorf("it is longer than the limit of %d bytes", maxTokenBytes)
	case token == "":
		return "", errors.New("it is empty")
	}
	return token, nil
}

func checkAddress(address string) error {
	if strings.HasPrefix(address, "@") {
		if len(address) > 1 && len(address) <= maxNameBytes {
			return nil
		}
	} else if host, port, err := net.SplitHostPort(address); err == nil && isHost(host) {
		if n, err := strconv.ParseUint(port, 10, 16); err == nil && n > 0 {
			return nil
		}
	}
	return fmt.Errorf(`WEFT_ADDR is %.100q: want rank 0's "host:port", or on one host "@name" of at most %d bytes`,
		address, maxNameBytes)
}
