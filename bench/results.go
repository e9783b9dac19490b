package bench

import (
	"math"
	"slices"
	"strings"
	"time"
)

const resultsFormat, resultsVersion = "weft-bench", 1

// The values of [Series.Subject].
const (
	subjectWeft        = "weft"
	subjectNCCL        = "nccl-" // starts each NCCL set-up
	subjectNCCLPlain   = subjectNCCL + "plain"
	subjectNCCLWindows = subjectNCCL + "windows"
	subjectNCCLWide    = subjectNCCL + "wide"
	subjectFloor       = "floor-"    // starts each width of the floor
	subjectUnfused     = "allreduce" // Weft's, in rmsnorm
	subjectNorm        = "norm"      // the kernel that follows NCCL, alone
	subjectCopy        = "copy"
	subjectLaunch      = "launch" // of an empty kernel
)

// Results is everything that a sweep measured. docs/bench.md describes its JSON form.
type Results struct {
	// Format is "weft-bench", and Version that of this layout.
	Format  string    `json:"format"`
	Version int       `json:"version"`
	Started time.Time `json:"started"`
	// Config has its defaults filled in.
	Config Config `json:"config"`
	// Job is nil if all ranks were in one process.
	Job *Job `json:"job,omitempty"`
	// Devices lists each device once.
	Devices   []Device  `json:"devices"`
	Transport Transport `json:"transport"`
	Tuning    Tuning    `json:"tuning"`
	// Versions has the keys "weft" and "go", and on a GPU "driver", "nvrtc" and "nccl".
	Versions map[string]string `json:"versions"`
	// NCCLVariables holds the NCCL environment variables of each set-up.
	NCCLVariables map[string][]string `json:"nccl_variables,omitempty"`
	// Failures holds the error of each NCCL set-up that did not finish the sweep.
	Failures map[string]string `json:"failures,omitempty"`
	// LeftOut holds each dtype and op of "all" that the forced algorithm refused, with the reason.
	LeftOut []string `json:"left_out,omitempty"`
	Rows    []Row    `json:"rows"`

	path string // of the file that Load read
}

// Transport is how Weft's ranks reached each other: see collectives.TransportInfo.
type Transport struct {
	Name      string   `json:"name"`
	Multicast bool     `json:"multicast"`
	Counted   bool     `json:"counted"`
	Skipped   []string `json:"skipped,omitempty"`
	Warnings  []string `json:"warnings,omitempty"`
}

// Tuning is what made Weft's automatic choices: see collectives.TuningInfo.
type Tuning struct {
	Table   string   `json:"table,omitempty"`
	Profile string   `json:"profile"`
	Skipped []string `json:"skipped,omitempty"`
}

// Device is hardware that ranks ran on.
type Device struct {
	ID              string `json:"id"`
	Name            string `json:"name"`
	Ranks           int    `json:"ranks"`
	Arch            int    `json:"arch,omitempty"`
	Multiprocessors int    `json:"multiprocessors,omitempty"`
	MemoryBytes     int64  `json:"memory_bytes,omitempty"`
	CacheBytes      int64  `json:"cache_bytes,omitempty"`
	// ComputeSMs is how many multiprocessors the compute kernel filled.
	ComputeSMs int `json:"compute_sms,omitempty"`
}

// Row is one collective, size, dtype, op and root. Bytes and Count are nccl-tests' size and count.
type Row struct {
	Collective string `json:"collective"`
	Bytes      int    `json:"bytes"`
	Count      int    `json:"count"`
	DType      string `json:"dtype"`
	Op         string `json:"op"`
	// Root is -1 for a collective that has none.
	Root int `json:"root"`
	// Hidden times Tokens is Count. Only rmsnorm has them.
	Hidden int `json:"hidden,omitempty"`
	Tokens int `json:"tokens,omitempty"`
	// NCCLLacks says why a comparison has no series of NCCL's, if NCCL cannot run the row.
	NCCLLacks string `json:"nccl_lacks,omitempty"`
	// Calls is the length of the timed loop.
	Calls  int      `json:"calls"`
	Series []Series `json:"series"`
}

// Series is the repeats of one measurement.
type Series struct {
	// Subject is "weft", "nccl-plain", "nccl-windows", "nccl-wide", "floor-1x", "floor-2x", "copy" or "launch".
	// rmsnorm also has "allreduce", Weft's plain one, and "norm", the kernel that follows NCCL's.
	Subject string `json:"subject"`
	// Mode is "out-of-place", "in-place", "rotating", "single" or "host".
	Mode string `json:"mode"`
	// Repeats holds each repeat's microseconds per call, and Median their median.
	Repeats []float64 `json:"repeats_us"`
	Median  float64   `json:"median_us"`
	// P50 and P99 are over the Samples calls of all repeats. Only the mode "single" has them.
	P50     float64 `json:"p50_us,omitempty"`
	P99     float64 `json:"p99_us,omitempty"`
	Samples int     `json:"samples,omitempty"`
	// Wrong counts the wrong elements of all ranks. It is nil without a check.
	Wrong *int `json:"wrong,omitempty"`
}

func median(times []float64) float64 { return slices.Sorted(slices.Values(times))[len(times)/2] }

// percentile returns the smallest time that so many in a hundred do not exceed.
func percentile(times []float64, percent int) float64 {
	return slices.Sorted(slices.Values(times))[divideUp(len(times)*percent, 100)-1]
}

// only returns the part of the results that is about one collective.
func (r *Results) only(c string) *Results {
	part := *r
	part.Config.Collective = c
	part.Rows = slices.DeleteFunc(slices.Clone(r.Rows), func(row Row) bool { return row.Collective != c })
	return &part
}

// best returns the fastest series whose subject starts with prefix, or nil.
func (r *Row) best(prefix string, m mode) *Series {
	var best *Series
	for i, s := range r.Series {
		if strings.HasPrefix(s.Subject, prefix) && mode(s.Mode) == m && (best == nil || s.Median < best.Median) {
			best = &r.Series[i]
		}
	}
	return best
}

// cold is [Row.best] for buffers that are not in L2. A row too large for L2 has
// no rotating series, because its out-of-place one already is that.
func (r *Row) cold(prefix string) *Series {
	if r.best(subjectWeft, rotating) == nil {
		return r.best(prefix, outOfPlace)
	}
	return r.best(prefix, rotating)
}

func (r *Row) wrong(prefix string) int {
	total := 0
	for _, s := range r.Series {
		if strings.HasPrefix(s.Subject, prefix) && s.Wrong != nil {
			total += *s.Wrong
		}
	}
	return total
}

func (r *Results) wrong(prefix string) int {
	total := 0
	for _, row := range r.Rows {
		total += row.wrong(prefix)
	}
	return total
}

// tied says whether two times are too close to tell apart.
func tied(a, b float64) bool {
	gap := math.Abs(a - b)
	return gap < 0.2 || gap < 0.05*max(a, b)
}
