package p2p

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/weft-gpu/weft/bench/internal/params"
	"github.com/weft-gpu/weft/bench/internal/probes"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/selftest/linkspeed"
)

const (
	minBytes   = 4 << 10
	maxBytes   = 4 << 30
	maxRepeats = 1000

	defaultRepeats = 5
	defaultTimeout = 5 * time.Second
	// A GPU's payload takes over 100 us on the fastest link, which hides the start and the end of a transfer.
	defaultGPUPayload, defaultCPUPayload = 128 << 20, 1 << 20
)

// Config describes a run of [Run]. No field is required. Errors name a field by the flag of
// "weft bench p2p" that sets it.
type Config struct {
	// Ranks is from 2 to 16. The default is one per device, and at least 2.
	Ranks int `json:"ranks"`
	// Devices are names for cftdev.Open, dealt to the ranks in turn. The default, "auto", is every visible
	// GPU, or cpu where there is none.
	Devices []string `json:"devices"`
	// Transport is "auto", "fabric", "mapped" or "cpu".
	Transport string `json:"transport"`
	// Bytes is the size of a payload: a multiple of 16, from 4 KiB to 4 GiB. The default is 128 MiB, or 1 MiB on cpu.
	Bytes int `json:"bytes"`
	// A figure is the median of Repeats payloads, 5 by default, which follow Warmup untimed ones, if any. Each is up to 1000.
	Repeats int `json:"repeats"`
	Warmup  int `json:"warmup"`
	// Timeout bounds a kernel's wait for its peer, up to 24 hours. The default is 5 seconds.
	Timeout time.Duration `json:"timeout_ns"`
	// Class, if set, names the kind of path between two different GPUs, given as "cuda:GPU-<uuid>". A pair is
	// compared only with those of its class. Pairs for which it returns "" are one class, as all are without it.
	Class func(from, to string) string `json:"-"`
	// Progress, if set, is called before each step, with a description of it.
	Progress func(step string) `json:"-"`
	// JSONPath, if set, is the file that receives the [Results] of a finished run. They also go to a CSV
	// file beside it.
	JSONPath string `json:"-"`

	hooks hooks
}

// hooks let tests stand in for machines and faults. Any may be zero.
type hooks struct {
	closeLimit time.Duration
	// refuse says why the driver does not connect two ranks.
	refuse func(pair) error
	// class also applies to ranks on one device.
	class func(pair) string
	// launch may change a launch or its arguments, and drops it by returning false.
	launch func(*endpoint, *linkspeed.Args, *device.Launch) bool
	// figure changes a measured figure.
	figure func(measure, pair, float64) float64
}

// resolve fills in the defaults that do not depend on the devices.
func (c Config) resolve() (Config, error) {
	c.Transport = strings.ToLower(cmp.Or(c.Transport, "auto"))
	c.Repeats, c.Timeout = cmp.Or(c.Repeats, defaultRepeats), cmp.Or(c.Timeout, defaultTimeout)
	if len(c.Devices) == 0 {
		c.Devices = []string{"auto"}
	}
	problems := []error{
		params.OneOf("--transport", c.Transport, "auto", "fabric", "mapped", "cpu"),
		params.UpTo("--ngpus", c.Ranks, params.MaxRanks),
		params.UpTo("--device: the number of devices", len(c.Devices), params.MaxRanks),
		params.UpTo("--iters", c.Repeats, maxRepeats),
		params.UpTo("--warmup_iters", c.Warmup, maxRepeats),
		params.UpTo("--timeout", c.Timeout, params.MaxTimeout),
	}
	if c.Ranks == 1 {
		problems = append(problems, errors.New("--ngpus: a pair takes at least 2 ranks"))
	}
	if c.Bytes != 0 && (c.Bytes < minBytes || c.Bytes > maxBytes || c.Bytes%probes.UnitBytes != 0) {
		problems = append(problems, fmt.Errorf("--bytes: %d is not a multiple of %d from %dK to %dG",
			c.Bytes, probes.UnitBytes, minBytes>>10, maxBytes>>30))
	}
	return c, errors.Join(problems...)
}
