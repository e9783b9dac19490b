package doctor

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf16"

	"github.com/weft-gpu/weft/bench"
)

const formatName, formatVersion = "weft-doctor", 1

// Status is the outcome of a check.
type Status string

// The statuses.
const (
	Pass    Status = "pass"
	Warn    Status = "warn"
	Fail    Status = "fail"
	Unknown Status = "unknown"
)

// Layer is a group of checks.
type Layer string

// The layers, in the order in which they run.
const (
	Software     Layer = "software"
	Identity     Layer = "identity"
	Capabilities Layer = "capabilities"
	Links        Layer = "links"
	Transport    Layer = "transport"
	P2P          Layer = "p2p"
	Operations   Layer = "operations"
	Algorithms   Layer = "algorithms"
	Counters     Layer = "counters"
)

// Check is one thing that was looked at.
type Check struct {
	Layer   Layer    `json:"layer"`
	Name    string   `json:"name"`
	Status  Status   `json:"status"`
	Summary string   `json:"summary"`
	Details []string `json:"details,omitempty"`
	Fix     string   `json:"fix,omitempty"`
	// During is the operation that was in progress when the probe stopped.
	During string `json:"during,omitempty"`
	// An unknown check is Unfinished if it should have run, and Skipped if it was left out on request.
	Unfinished bool    `json:"unfinished,omitempty"`
	Skipped    bool    `json:"skipped,omitempty"`
	Seconds    float64 `json:"seconds"`
}

// Report is all that a run found. docs/doctor.md describes its JSON form.
type Report struct {
	Format  string `json:"format"`
	Version int    `json:"version"`
	// Status is Fail if a check failed, or else Unknown if one is unfinished, or else Warn or Pass.
	Status  Status    `json:"status"`
	Started time.Time `json:"started"`
	Seconds float64   `json:"seconds"`
	Config  Config    `json:"config"`
	Host    string    `json:"host,omitempty"`
	// Versions has "weft", "go" and "kernel", and those of "driver", "cuda", "nvrtc" and "nccl" that were read.
	Versions    map[string]string `json:"versions"`
	Environment map[string]string `json:"environment"`
	GPUs        []gpuFacts        `json:"gpus,omitempty"`
	// Transport is the mode that was chosen, such as "mapped with multicast".
	Transport string  `json:"transport,omitempty"`
	Checks    []Check `json:"checks"`
	// Topology is a snapshot from before the probes, and TopologyAfter one from after them.
	Topology      json.RawMessage   `json:"topology,omitempty"`
	TopologyAfter json.RawMessage   `json:"topology_after,omitempty"`
	P2P           *bench.P2PResults `json:"p2p,omitempty"`
	Workers       []WorkerRecord    `json:"workers"`
}

// WorkerRecord describes one child process that has ended.
type WorkerRecord struct {
	Role    string   `json:"role"`
	Probes  []string `json:"probes"`
	Exit    string   `json:"exit"`
	Seconds float64  `json:"seconds"`
	// Output is the start and the end of what it printed, by lines.
	Output []string `json:"output,omitempty"`
}

func newReport(config Config, began time.Time) Report {
	r := Report{Format: formatName, Version: formatVersion, Started: began.UTC().Truncate(time.Second), Config: config}
	r.Host, r.Versions = describeHost()
	r.Environment = relevantEnvironment()
	return r
}

func seconds(d time.Duration) float64 { return float64(d.Milliseconds()) / 1000 }

func (r *Report) conclude(took time.Duration) {
	has := func(holds func(Check) bool) bool { return slices.ContainsFunc(r.Checks, holds) }
	r.Seconds = seconds(took)
	switch {
	case r.Count(Fail) > 0, r.Config.Strict && has(func(c Check) bool { return c.Status != Pass && !c.Skipped }):
		r.Status = Fail
	case has(func(c Check) bool { return c.Unfinished }):
		r.Status = Unknown
	case r.Count(Warn) > 0:
		r.Status = Warn
	default:
		r.Status = Pass
	}
}

// Count returns how many checks have a status.
func (r *Report) Count(status Status) (n int) {
	for _, c := range r.Checks {
		if c.Status == status {
			n++
		}
	}
	return n
}

// WriteJSON writes the report with no character that a terminal would act on.
func (r *Report) WriteJSON(w io.Writer) error {
	var encoded, safe strings.Builder
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", " ")
	if err := encoder.Encode(r); err != nil {
		return err
	}
	for _, c := range encoded.String() {
		if c == '\n' || unicode.IsPrint(c) {
			safe.WriteRune(c)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, c) {
			fmt.Fprintf(&safe, `\u%04x`, unit)
		}
	}
	_, err := io.WriteString(w, safe.String())
	return err
}
