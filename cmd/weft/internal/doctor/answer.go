package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/weft-gpu/weft/cmd/weft/internal/words"
	"github.com/weft-gpu/weft/internal/sys/cuda"
)

const (
	maxWrongShown = 8

	fixBug     = "Look for Xid lines in dmesg. If there are none, file the report of `weft doctor -J report.json` as a bug."
	fixTimeout = "Run it again, since compiled kernels are cached, or raise --timeout."
	fixBundle  = "Install NVRTC, or rebuild the bundle with this version of `weft precompile`."
)

// statusFixes gives the fix for each driver error that usually has the same cause.
var statusFixes = map[cuda.Status]string{
	cuda.OutOfMemory:       "Free the GPUs' memory: nvidia-smi lists the processes that hold it.",
	cuda.DeviceUnavailable: "See with nvidia-smi whether another process has the GPU in exclusive mode.",
	cuda.SystemNotReady:    "Start nvidia-fabricmanager, of the driver's version, and read its log.",
	803:                    "The driver's library and its kernel module differ in version. Restart the host after an upgrade.",
	804:                    "This GPU cannot use CUDA's forward compatibility library. Take cuda-compat off the loader's path.",
}

// answer is all that the parent learns from one probe.
type answer struct {
	outcome
	during string // the latest operation
	inCase bool   // whether that operation is a case
	cases  int    // how many cases have begun
	wrong  []string
	// If the probe did not end, crash says how the worker crashed or hung, or stopped says why the parent gave up.
	crash   string
	stopped error
}

func (a *answer) note(m message) {
	if m.Wrong != "" {
		a.wrong = append(a.wrong, a.during+": "+m.Wrong)
		return
	}
	if a.during, a.inCase = m.Doing, m.Case; m.Case {
		a.cases++
	}
}

// ended reports whether the probe ran to its end, though perhaps with wrong results.
func (a *answer) ended() bool { return a.stopped == nil && a.crash == "" && a.Error == "" }

// incompleteCheck returns the check of a probe that did not run to its end. It suggests fix unless it knows a better one.
func (a *answer) incompleteCheck(name, fix string) Check {
	c := Check{Name: name, Status: Fail, During: a.during, Fix: cmp.Or(statusFixes[a.Status], fix)}
	problem := strings.ReplaceAll(a.Error, "\n", "; ")
	switch {
	case a.crash != "":
		problem, c.Fix = a.crash, fixBug
	case a.NoCompiler:
		c.Fix = fixBundle
	case errors.Is(a.stopped, errTimeout):
		c.Status, problem, c.Fix = Unknown, a.stopped.Error(), fixTimeout
	case errors.Is(a.stopped, context.Canceled):
		c.Status, problem, c.Fix = Unknown, "interrupted", ""
	case a.stopped != nil:
		c.Status, problem, c.Fix = Unknown, a.stopped.Error(), ""
	}
	switch {
	case a.during != "" && !strings.Contains(problem, a.during):
		c.Summary = fmt.Sprintf("during %s: %s", a.during, problem)
	case a.during == "" && c.Status == Unknown:
		c.Summary, c.Fix = "not run: "+problem, ""
	default:
		c.Summary = problem
	}
	c.Unfinished = c.Status == Unknown
	return c
}

// judgeCases returns the check of a probe that is a series of cases. The summary calls a case by noun.
func (a *answer) judgeCases(name, noun string) Check {
	c := Check{Name: name, Status: Pass, Summary: words.Count(a.cases, noun) + " checked"}
	if !a.ended() {
		c = a.incompleteCheck(name, fixBug)
		right := a.cases - len(a.wrong)
		if a.inCase {
			right--
		}
		if right > 0 {
			c.Details = []string{words.Count(right, noun) + " passed before that"}
		}
	} else if len(a.wrong) > 0 {
		c.Summary = fmt.Sprintf("%d of %s gave wrong results", len(a.wrong), words.Count(a.cases, noun))
	}
	if len(a.wrong) > 0 {
		c.Status, c.Fix, c.Unfinished = Fail, fixBug, false
		c.Details = append(c.Details, firstOf(a.wrong)...)
	}
	return c
}

func firstOf(lines []string) []string {
	if len(lines) <= maxWrongShown {
		return lines
	}
	return append(lines[:maxWrongShown:maxWrongShown], fmt.Sprintf("and %d more", len(lines)-maxWrongShown))
}
