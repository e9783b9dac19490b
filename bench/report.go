package bench

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weft-gpu/weft/collectives"
)

// report prints nccl-tests' table. Every line that is not one of its rows starts
// with "#", so that scripts written for nccl-tests read it.
type report struct {
	out        io.Writer
	err        error // the first failed write
	timestamps bool

	busTotal float64
	busCount int
}

func (r *report) line(text string) {
	if r.err == nil {
		_, r.err = io.WriteString(r.out, strings.TrimRight(text, " ")+"\n")
	}
}

// comment marks every line of text, since a path or an error may hold line breaks.
func (r *report) comment(text string) {
	for line := range strings.SplitSeq(strings.ReplaceAll(text, "\r", "\n"), "\n") {
		r.line("# " + line)
	}
}

func (r *report) field(name, value string) { r.comment(fmt.Sprintf("%-11s %s", name, value)) }

func (r *report) header(results *Results, reason string) {
	c := &results.Config
	r.comment("weft bench " + c.Collective)
	r.comment("")
	r.devices(results.Devices, results.Transport)
	r.field("Why", reason)
	how := map[bool]string{true: "native", false: "emulated"}
	if results.Transport.Name == "cpu" {
		how[true] = "modelled"
	}
	r.field("Transport", fmt.Sprintf("%s; %s multicast, %s counted transfers",
		results.Transport.Name, how[results.Transport.Multicast], how[results.Transport.Counted]))
	for _, skipped := range results.Transport.Skipped {
		r.field("Not using", skipped)
	}
	r.field("Ranks", describeRanks(results))
	if job := results.Job; job != nil {
		r.field("Processes", describeJob(job))
		for rank, place := range job.Ranks {
			r.field(fmt.Sprint("  rank ", rank), describePlace(place))
		}
	}
	for _, warning := range results.Transport.Warnings {
		r.field("WARNING", warning)
	}
	r.field("Launch", describeLaunch(results))
	timer := "device events"
	if c.Blocking > 0 {
		timer = "the host's clock; " + describeBlocking(c)
	} else if results.Transport.Name == "cpu" {
		timer = "stream events on the host's clock"
	}
	r.field("Timer", fmt.Sprintf("%s; %s; median of %d repeats", timer, describeAverage(results), repeats))
	r.field("CTA budget", fmt.Sprintf("%d per rank", c.MaxCTAs))
	for _, dev := range results.Devices {
		if dev.ComputeSMs > 0 {
			r.field("Beside", fmt.Sprintf("a compute-bound kernel fills %d of the %d SMs of %s during every timed repeat, of every subject",
				dev.ComputeSMs, dev.Multiprocessors, dev.ID))
		}
	}
	r.field("Choice", describeChoice(c))
	r.field("Tuning", collectives.TuningInfo{Table: results.Tuning.Table, Profile: results.Tuning.Profile}.String())
	for _, skipped := range results.Tuning.Skipped {
		r.field("Not using", skipped)
	}
	if c.Inner == "multimem" || c.Algorithm == "multimem" && !results.Transport.Multicast {
		r.field("Multimem", "multicast is emulated, with a transfer per peer: these times say nothing about a switch")
	}
	for _, reason := range results.LeftOut {
		r.field("Left out", reason)
	}
	buffers := "symmetric (-R 2)"
	if c.PlainBuffers {
		buffers = "plain (-R 0)"
	}
	if c.Unalign > 0 {
		buffers += fmt.Sprintf(", starting at element %d", c.Unalign)
	}
	r.field("Buffers", buffers)
	r.field("Checks", fmt.Sprintf("%d per row and placement", c.Checks))
	if c.CheckModel {
		r.field("Model", fmt.Sprintf("the checking model runs every call, with seed %d", c.Seed))
	}
	r.versions(results.Versions)
	r.ncclHeader(results)
	r.comment("")
	r.line(fmt.Sprintf("#%51s  %-36s%s", "", "          out-of-place", "            in-place"))
	r.columns("#", []string{"size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong", "time", "algbw", "busbw", "#wrong"}, "timestamp")
	r.columns("#", []string{"(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "", "(us)", "(GB/s)", "(GB/s)", ""}, "")
}

func (r *report) devices(devices []Device, transport Transport) {
	for _, dev := range devices {
		text := dev.ID + ": " + dev.Name
		if transport.Name != "cpu" {
			text += fmt.Sprintf(", sm_%d, %d SMs, %d MiB of L2", dev.Arch, dev.Multiprocessors, dev.CacheBytes>>20)
		}
		r.field("Device", text)
	}
}

func (r *report) versions(known map[string]string) {
	var versions []string
	for _, name := range []string{"weft", "go", "driver", "nvrtc", "nccl"} {
		if version, ok := known[name]; ok {
			versions = append(versions, name+" "+strings.TrimPrefix(version, name))
		}
	}
	r.field("Versions", strings.Join(versions, ", "))
}

func (r *report) ncclHeader(results *Results) {
	if results.Config.NCCL == nil {
		return
	}
	r.field("NCCL", results.Config.NCCL.Library+", with the same launch mode and timer, a process per set-up:")
	for _, name := range []string{subjectNCCLPlain, subjectNCCLWindows, subjectNCCLWide} {
		buffers := "symmetric windows"
		if name == subjectNCCLPlain {
			buffers = "plain buffers"
		}
		r.field("  "+strings.TrimPrefix(name, subjectNCCL), buffers+"; "+strings.Join(results.NCCLVariables[name], " "))
	}
	for _, name := range slices.Sorted(maps.Keys(results.Failures)) {
		r.failure(name, results.Failures[name])
	}
}

func (r *report) failure(name, cause string) {
	r.comment(fmt.Sprintf("ERROR: %s failed and is left out from here on: %s", name, cause))
}

func describeChoice(c *Config) string {
	text := fmt.Sprintf("algorithm %s, protocol %s", c.Algorithm, c.Protocol)
	if c.GroupSize > 0 {
		text += fmt.Sprintf(", groups of %d", c.GroupSize)
	}
	if c.Inner != "auto" || c.Outer != "auto" {
		text += fmt.Sprintf(", inner %s, outer %s", c.Inner, c.Outer)
	}
	if c.Deterministic {
		text += ", deterministic"
	}
	return text
}

func describeBlocking(c *Config) string {
	barrier := map[int]string{meetTimed: " and a barrier", meetUntimed: " and an untimed barrier"}
	return fmt.Sprintf("a wait%s after each call (-z %d)", barrier[c.Blocking], c.Blocking)
}

func describeAverage(results *Results) string {
	switch c := &results.Config; {
	case c.Average == "":
		return "slowest rank"
	case results.Job == nil && c.Threads < c.Ranks:
		return fmt.Sprintf("%s of %d threads' times, each its slowest rank's", c.Average, c.Threads)
	default:
		return c.Average + " of the ranks' times"
	}
}

func describeRanks(results *Results) string {
	ranks, devices := results.Config.Ranks, len(results.Devices)
	text := fmt.Sprint(ranks, " ranks")
	if ranks == 1 {
		text = "1 rank"
	}
	switch {
	case results.Transport.Name == "cpu":
		return text + " on the CPU, which emulates the kernels: these times say nothing about a GPU"
	case ranks == devices:
		return text + ", each on its own GPU"
	case devices == 1:
		return text + " sharing one GPU: these times say nothing about NVLink"
	default:
		return fmt.Sprintf("%s sharing %d GPUs", text, devices)
	}
}

func describeLaunch(results *Results) string {
	c, gpu := &results.Config, results.Transport.Name != "cpu"
	small, large := calls(c, gpu, 0), calls(c, gpu, largeBytes)
	loop := fmt.Sprint(small, " calls")
	if large != small {
		loop += fmt.Sprintf(" (%d from %d MiB)", large, largeBytes>>20)
	}
	threads := "; a thread and a stream per rank"
	if results.Job != nil {
		threads = "; a process and a stream per rank"
	}
	if c.Replays == 0 {
		return "eager, so times include the launches (-G 1 replays a graph): " + loop + threads
	}
	return fmt.Sprintf("graph replay (-G %d) of %s%s", c.Replays, loop, threads)
}

func (r *report) columns(lead string, cells []string, timestamp string) {
	widths := []int{11, 13, 9, 7, 7, 9, 8, 8, 7, 9, 8, 8, 7, 20}
	if r.timestamps {
		cells = append(cells, timestamp)
	}
	r.line(lead + alignRight(cells, widths)[1:])
}

// alignRight keeps a space before each cell, however wide it is.
func alignRight(cells []string, widths []int) string {
	var text strings.Builder
	for i, cell := range cells {
		fmt.Fprintf(&text, " %*s", widths[i], cell)
	}
	return text.String()
}

func (r *report) row(row *Row, busFactor float64) {
	cells := []string{strconv.Itoa(row.Bytes), strconv.Itoa(row.Count), row.DType, row.Op, strconv.Itoa(row.Root)}
	for _, m := range []mode{outOfPlace, inPlace} {
		series, bandwidth, wrong := row.best(subjectWeft, m), 0.0, "N/A"
		if series.Median > 0 {
			bandwidth = float64(row.Bytes) / series.Median / 1e3
		}
		if series.Wrong != nil {
			wrong = strconv.Itoa(*series.Wrong)
		}
		cells = append(cells, formatTime(series), fmt.Sprintf("%.2f", bandwidth), fmt.Sprintf("%.2f", bandwidth*busFactor), wrong)
		r.busTotal += bandwidth * busFactor
		r.busCount++
	}
	r.columns(" ", cells, time.Now().Format(time.DateTime))
}

func formatTime(series *Series) string {
	if series == nil {
		return "-"
	}
	return formatMicroseconds(series.Median)
}

func formatMicroseconds(time float64) string {
	switch {
	case time >= 10000:
		return fmt.Sprintf("%.0f", time)
	case time >= 100:
		return fmt.Sprintf("%.1f", time)
	default:
		return fmt.Sprintf("%.2f", time)
	}
}

func (r *report) closing(results *Results) {
	wrong, verdict := results.wrong(""), "OK"
	switch {
	case wrong > 0:
		verdict = "FAILED"
	case results.Config.Checks == 0:
		verdict = "OK (not checked)"
	}
	r.comment(fmt.Sprintf("Out of bounds values : %d %s", wrong, verdict))
	r.comment(fmt.Sprintf("Avg bus bandwidth    : %.6g", r.busTotal/float64(r.busCount)))
	r.busTotal, r.busCount = 0, 0
	r.comment("")
}

func describeJob(j *Job) string {
	hosts := fmt.Sprint(j.Hosts, " hosts")
	if j.Hosts == 1 {
		hosts = "1 host"
	}
	return fmt.Sprintf("%d processes on %s, one rank each, started by %s", j.Processes, hosts, j.Launcher)
}

func describePlace(p Place) string {
	text := fmt.Sprintf("%s on %q", p.Device, p.Host)
	switch {
	case !p.SharesGPU:
		return text
	case p.MPS:
		return text + ", sharing the GPU under MPS"
	default:
		return text + ", sharing the GPU without MPS"
	}
}
