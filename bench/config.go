package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weft-gpu/weft/bench/internal/probes"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/procgroup"
)

// Config describes a sweep. Only Collective is required. Errors name a field by
// the flag of "weft bench" that sets it.
type Config struct {
	// Collective is the lower-case name of a collective that moves data, such as "allreduce", or a list of them
	// with commas, which then share one set-up. Or it is "rmsnorm", alone: [collectives.Comm.AllReduceRMSNorm].
	Collective string `json:"collective"`
	// Sizes are the bytes of each row's larger buffer. The default is a short sweep.
	Sizes []int `json:"sizes"`
	// Cycles is how often the sizes are run for each dtype, op and root. The default is once.
	Cycles int `json:"cycles,omitempty"`
	// Hidden and Tokens take the place of Sizes in rmsnorm, which has a row for each pair. The defaults are
	// 4096 and 8192, and the powers of two from 1 to 256.
	Hidden []int `json:"hidden,omitempty"`
	Tokens []int `json:"tokens,omitempty"`
	// DTypes and Ops hold nccl-tests' names, or "all". The defaults are float (bfloat16 in rmsnorm) and sum.
	// As in nccl-tests, "all" does not include the ops and, or and xor.
	DTypes []string `json:"dtypes"`
	Ops    []string `json:"ops"`
	// Root is the root of a collective that has one. AllRoots gives every rank a turn instead.
	Root     int  `json:"root"`
	AllRoots bool `json:"all_roots,omitempty"`
	// Ranks defaults to one per device, and at least 2. Under a launcher it is the ranks of each process: 0 or 1.
	Ranks int `json:"ranks"`
	// Threads divides Ranks evenly among so many of nccl-tests' threads, which matters only to Average. The default is 1.
	Threads int `json:"threads,omitempty"`
	// Average makes one time of the threads' or the processes': "max" (the default), "mean", "min" or "first".
	// A thread's time is its slowest rank's.
	Average string `json:"average,omitempty"`
	// Devices are names for cftdev.Open, dealt to the ranks in turn. The
	// default, "auto", is every visible GPU, or cpu where there is none. Under a launcher
	// they are dealt by local rank.
	Devices []string `json:"devices"`
	// Transport is "auto", "fabric", "mapped" or "cpu".
	Transport string `json:"transport"`
	// Algorithm and Protocol force Weft's choices. They default to "auto".
	Algorithm string `json:"algorithm"`
	Protocol  string `json:"protocol"`
	// GroupSize is the ranks in each group of the hierarchical algorithm. The default follows the hardware.
	GroupSize int `json:"group_size,omitempty"`
	// Inner and Outer force its algorithms within and across the groups. They default to "auto".
	Inner string `json:"inner"`
	Outer string `json:"outer"`
	// Deterministic turns on [collectives.WithDeterministic].
	Deterministic bool `json:"deterministic,omitempty"`
	// NoTable turns on [collectives.WithoutTuningTable].
	NoTable bool `json:"no_table,omitempty"`
	// MaxCTAs is each rank's CTA budget. The default is the communicator's.
	MaxCTAs int `json:"max_ctas"`
	// Calls is the length of a timed loop. The default depends on the size.
	Calls int `json:"calls"`
	// Warmup is the number of untimed calls before a row is measured.
	Warmup int `json:"warmup"`
	// Checks is the number of checked calls per row and placement: by default 1, or 0 if Unchecked.
	Checks    int  `json:"checks"`
	Unchecked bool `json:"-"`
	// Replays, if positive, captures the loop as a graph and replays it that often.
	Replays int `json:"replays"`
	// Blocking, from 1 to 3, has the host wait for each call of a timed loop, on its own clock. With 1 the ranks then meet,
	// with 2 they do not, and with 3 their meeting is not timed. Replays must be 0.
	Blocking int `json:"blocking,omitempty"`
	// PlainBuffers gives Weft plain memory instead of symmetric memory.
	PlainBuffers bool `json:"plain_buffers"`
	// Unalign shifts every buffer by this many elements.
	Unalign int `json:"unalign"`
	// Timeout, if positive, bounds each check, each timed repeat and the start of NCCL. Under a launcher it bounds each wait for the other
	// processes too, but for the first and the last, which only the context and a limit of five minutes do.
	Timeout time.Duration `json:"timeout_ns"`
	// CheckModel runs the kernels on cpu under the checking model, with Seed. See [collectives.WithModel].
	CheckModel bool   `json:"check_model,omitempty"`
	Seed       uint64 `json:"seed,omitempty"`
	// Floor adds the floor and a device copy. NCCL implies it. In rmsnorm the floor is the norm kernel alone.
	Floor bool `json:"floor,omitempty"`
	// HostTime adds the host's time in one enqueueing call, and in a bare launch. Replays must be 0.
	HostTime bool `json:"host_time,omitempty"`
	// Percentiles adds the p50 and p99 of single calls.
	Percentiles bool `json:"percentiles,omitempty"`
	// BesideCompute times every repeat while a compute-bound kernel fills the SMs that the CTA budget leaves.
	BesideCompute bool `json:"beside_compute,omitempty"`
	// Timestamps ends each printed row with the local time.
	Timestamps bool `json:"-"`
	// NCCL, if set, adds the comparison with NCCL and the floor.
	NCCL *NCCLConfig `json:"nccl,omitempty"`
	// JSONPath, if set, is the file that receives the [Results] of a finished sweep. They also
	// go to a CSV file beside it.
	JSONPath string `json:"-"`

	hooks hooks
}

// NCCLConfig says how to run NCCL.
type NCCLConfig struct {
	// Library is the path of libnccl. The default is WEFT_NCCL_LIB, or a search.
	Library string `json:"library"`
	// Worker is the command line of a program that calls [ServeWorker].
	Worker []string `json:"-"`
}

// hooks let tests inject faults and compare without a GPU.
type hooks struct {
	wrapWeft     func(library) library
	wrapFused    func(fusedCall) fusedCall
	standInPeers bool // the workers do not run NCCL, so they need no GPU
}

const (
	maxRanks   = probes.MaxRanks
	maxBytes   = 1 << 40
	maxSizes   = 1 << 16
	maxRows    = 1 << 20
	maxCalls   = 100_000
	maxUnalign = 1 << 20
	maxCTAs    = 256
	maxTimeout = 24 * time.Hour
	// maxModelBytes bounds a size times the ranks, to fit the checking model's books.
	maxModelBytes = 8 << 20
)

type named interface{ names() []string }

// find returns the entry that has the given name, in any case.
func find[T named](what string, known []T, name string) (T, error) {
	var names []string
	for _, entry := range known {
		if slices.Contains(entry.names(), strings.ToLower(name)) {
			return entry, nil
		}
		names = append(names, entry.names()[0])
	}
	var none T
	return none, fmt.Errorf("%s: unknown value %.64q; use %s", what, name, strings.Join(names, ", "))
}

func isAll(name string) bool { return strings.EqualFold(name, "all") }

// choose returns the entries that have the given names, each once. "all" stands for those of all.
func choose[T named](flag string, known, all []T, given []string) ([]T, error) {
	var chosen []T
	for _, name := range given {
		picks := all
		if !isAll(name) {
			pick, err := find(flag, known, name)
			if err != nil {
				return nil, fmt.Errorf("%w or all", err)
			}
			picks = []T{pick}
		}
		for _, pick := range picks {
			if !slices.ContainsFunc(chosen, func(entry T) bool { return entry.names()[0] == pick.names()[0] }) {
				chosen = append(chosen, pick)
			}
		}
	}
	return chosen, nil
}

// settings is a valid Config with its names resolved.
type settings struct {
	Config
	pairings                []pairing // set by only
	algorithm, inner, outer collectives.Algorithm
	protocol                collectives.Protocol
}

func (c Config) resolve() (settings, error) { return c.resolveUpTo(maxRanks) }

// resolveFor is resolve for one of so many processes.
func (c Config) resolveFor(processes int) (settings, error) {
	if processes <= 1 {
		return c.resolve()
	}
	if err := c.checkJob(processes); err != nil {
		return settings{}, err
	}
	return c.resolveUpTo(maxJobRanks)
}

func (c Config) resolveIn(ctx context.Context, processes *procgroup.Group) (settings, error) {
	if processes == nil {
		return c.resolve()
	}
	s, err := c.resolveFor(processes.Size())
	if err != nil {
		return s, err
	}
	return s, s.compare(ctx, processes)
}

func (c Config) resolveUpTo(mostRanks int) (settings, error) {
	c.fillDefaults()
	s := settings{Config: c}
	var pairingErr, algorithmErr, innerErr, outerErr, protocolErr error
	for _, name := range c.collectives() {
		if _, err := s.only(name); err != nil {
			pairingErr = err
		}
	}
	s.algorithm, algorithmErr = collectives.ParseAlgorithm(c.Algorithm)
	s.inner, innerErr = collectives.ParseAlgorithm(c.Inner)
	s.outer, outerErr = collectives.ParseAlgorithm(c.Outer)
	if (s.inner != 0 || s.outer != 0) && s.algorithm != collectives.Hierarchical && algorithmErr == nil {
		algorithmErr = errors.New("want hierarchical, since --inner or --outer is given")
	}
	s.protocol, protocolErr = collectives.ParseProtocol(c.Protocol)
	return s, errors.Join(pairingErr, inFlag("--algo", algorithmErr), inFlag("--inner", innerErr), inFlag("--outer", outerErr),
		inFlag("--protocol", protocolErr), c.checkLimits(mostRanks))
}

// collectives returns each name of the list once.
func (c *Config) collectives() (names []string) {
	for name := range strings.SplitSeq(c.Collective, ",") {
		// More names than there are collectives already hold an unknown one.
		if len(names) <= len(benchmarks()) && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// only returns the settings of one collective of the list.
func (s settings) only(c string) (_ *settings, err error) {
	s.Collective = c
	s.pairings, err = s.Config.pairings()
	return &s, err
}

func inFlag(flag string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", flag, err)
}

func (c *Config) fillDefaults() {
	for _, name := range []*string{&c.Transport, &c.Algorithm, &c.Inner, &c.Outer, &c.Protocol} {
		if *name == "" {
			*name = "auto"
		}
		*name = strings.ToLower(*name)
	}
	c.Floor = c.Floor || c.NCCL != nil
	if c.Unchecked {
		c.Checks = 0
	} else if c.Checks == 0 {
		c.Checks = 1
	}
	if c.isNorm() {
		c.fillNormDefaults()
	}
	if len(c.DTypes) == 0 {
		c.DTypes = []string{"float"}
	}
	if len(c.Ops) == 0 {
		c.Ops = []string{"sum"}
	}
	if len(c.Devices) == 0 {
		c.Devices = []string{"auto"}
	}
	if c.CheckModel && slices.Equal(c.Devices, []string{"auto"}) {
		c.Devices = []string{"cpu"}
	}
	if c.CheckModel && len(c.Sizes) == 0 && !c.isNorm() {
		c.Sizes = []int{1 << 10, 8 << 10, 64 << 10}
	}
}

func (c *Config) checkLimits(mostRanks int) error {
	problems := []error{
		oneOf("--transport", c.Transport, "auto", "fabric", "mapped", "cpu"),
		oneOf("--average", cmp.Or(c.Average, slowest), slowest, "mean", "min", "first"),
		upTo(c.ranksFlag(), c.Ranks, mostRanks),
		upTo("--nthreads", c.Threads, mostRanks),
		upTo("--run_cycles", c.Cycles, maxCalls),
		upTo("--blocking", c.Blocking, meetUntimed),
		upTo("--device: the number of devices", len(c.Devices), mostRanks),
		upTo("--root", c.Root, mostRanks-1),
		upTo("--group-size", c.GroupSize, mostRanks),
		upTo("--max-ctas", c.MaxCTAs, maxCTAs),
		upTo("--iters", c.Calls, maxCalls),
		upTo("--warmup_iters", c.Warmup, maxCalls),
		upTo("--check", c.Checks, maxCalls),
		upTo("--cudagraph", c.Replays, maxCalls),
		upTo("--unalign", c.Unalign, maxUnalign),
		upTo("--timeout", c.Timeout, maxTimeout),
		upTo("the number of sizes", len(c.Sizes), maxSizes),
	}
	for _, name := range c.collectives() {
		problems = append(problems, oneOf("collective", name, benchmarks()...))
	}
	if c.HostTime && c.Replays > 0 {
		problems = append(problems, errors.New("--host-time: times calls that use no graph, so it needs --cudagraph 0"))
	}
	if c.Blocking > 0 && c.Replays > 0 {
		problems = append(problems, fmt.Errorf("--blocking: %d waits between calls, which a graph cannot; give --cudagraph 0 or --blocking 0", c.Blocking))
	}
	if c.Threads > 1 && (c.Ranks == 0 || c.Ranks%c.Threads != 0) {
		problems = append(problems, fmt.Errorf("--nthreads: %d does not divide %d ranks", c.Threads, c.Ranks))
	}
	if len(c.Sizes) > 0 {
		problems = append(problems, upTo("--maxbytes", slices.Max(c.Sizes), maxBytes))
		if smallest := slices.Min(c.Sizes); smallest < 0 {
			problems = append(problems, upTo("--minbytes", smallest, maxBytes))
		}
	}
	if c.NCCL != nil && len(c.NCCL.Worker) == 0 {
		problems = append(problems, errors.New("NCCL.Worker: no command is given"))
	}
	return errors.Join(append(problems, c.checkModel(), c.checkNorm())...)
}

// ranksFlag names what sets Ranks.
func (c *Config) ranksFlag() string {
	if c.Threads > 1 {
		return "--nthreads times --ngpus"
	}
	return "--ngpus"
}

func (c *Config) checkModel() error {
	switch ranks := max(c.Ranks, len(c.Devices), 2); {
	case !c.CheckModel && c.Seed != 0:
		return errors.New("--seed: has no effect without --check-model")
	case !c.CheckModel:
		return nil
	case c.NCCL != nil || slices.ContainsFunc(c.Devices, func(name string) bool { return name != "cpu" }):
		return errors.New("--check-model: runs only on cpu, so it takes no other --device and no --vs")
	case c.isNorm():
		const widestElement = 4
		return upTo(fmt.Sprintf("--tokens times --hidden, with --check-model on %d ranks", ranks),
			slices.Max(c.Tokens)*slices.Max(c.Hidden), maxModelBytes/ranks/widestElement)
	default:
		return upTo(fmt.Sprintf("--maxbytes, with --check-model on %d ranks", ranks), slices.Max(c.Sizes), maxModelBytes/ranks)
	}
}

func oneOf[T ~string](flag string, value T, known ...T) error {
	var names []string
	for _, name := range known {
		if name == value {
			return nil
		}
		names = append(names, string(name))
	}
	return fmt.Errorf("%s: unknown value %.64q; use one of %s", flag, value, strings.Join(names, ", "))
}

func upTo[T int | time.Duration](flag string, value, limit T) error {
	switch {
	case value < 0:
		return fmt.Errorf("%s: %v is negative", flag, value)
	case value > limit:
		return fmt.Errorf("%s: %v is above the limit of %v", flag, value, limit)
	}
	return nil
}
