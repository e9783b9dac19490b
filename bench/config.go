package bench

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/nccl"
)

// Config describes a sweep. Only Collective is required. Errors name a field by
// the flag of "weft bench" that sets it.
type Config struct {
	// Collective is "allreduce", "allgather" or "reducescatter".
	Collective string `json:"collective"`
	// Sizes are the bytes of each row's larger buffer. The default is a short sweep.
	Sizes []int `json:"sizes"`
	// DTypes and Ops hold nccl-tests' names, or "all". The defaults are float and sum.
	DTypes []string `json:"dtypes"`
	Ops    []string `json:"ops"`
	// Ranks defaults to one per device, and at least 2.
	Ranks int `json:"ranks"`
	// Devices are names for [cftdev.Open], dealt to the ranks in turn. The
	// default, "auto", is every visible GPU, or cpu where there is none.
	Devices []string `json:"devices"`
	// Transport is "auto", "fabric", "mapped" or "cpu".
	Transport string `json:"transport"`
	// Algorithm and Protocol force Weft's choices. They default to "auto".
	Algorithm string `json:"algorithm"`
	Protocol  string `json:"protocol"`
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
	// PlainBuffers gives Weft plain memory instead of symmetric memory.
	PlainBuffers bool `json:"plain_buffers"`
	// Unalign shifts every buffer by this many elements.
	Unalign int `json:"unalign"`
	// Timeout, if positive, bounds each check and each timed repeat.
	Timeout time.Duration `json:"timeout_ns"`
	// CheckModel runs the kernels on cpu under the checking model, with Seed. See [collectives.WithModel].
	CheckModel bool   `json:"check_model,omitempty"`
	Seed       uint64 `json:"seed,omitempty"`
	// NCCL, if set, adds the comparison with NCCL and the floor.
	NCCL *NCCLConfig `json:"nccl,omitempty"`
	// JSONPath, if set, is the file that receives the [Results] of a finished sweep.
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
	standInPeers bool // the workers do not run NCCL, so they need no GPU
}

const (
	maxRanks   = 16
	maxBytes   = 1 << 40
	maxSizes   = 1 << 16
	maxCalls   = 100_000
	maxUnalign = 1 << 20
	maxCTAs    = 256
	maxTimeout = 24 * time.Hour
	// maxModelBytes bounds a size times the ranks, to fit the checking model's books.
	maxModelBytes = 8 << 20
)

type collective string

const (
	allReduce     collective = "allreduce"
	allGather     collective = "allgather"
	reduceScatter collective = "reducescatter"
)

// elementType is a dtype with its name in nccl-tests.
type elementType struct {
	name      string
	dtype     cftdev.DType
	nccl      nccl.DataType
	precision int // every whole number below 2^precision is exact
	float     bool
}

func elementTypes() []elementType {
	return []elementType{
		{"uint8", cftdev.Uint8, nccl.Uint8, 8, false},
		{"int32", cftdev.Int32, nccl.Int32, 31, false},
		{"int64", cftdev.Int64, nccl.Int64, 62, false},
		{"half", cftdev.Float16, nccl.Float16, 11, true},
		{"float", cftdev.Float32, nccl.Float32, 24, true},
		{"double", cftdev.Float64, nccl.Float64, 53, true},
		{"bfloat16", cftdev.BFloat16, nccl.BFloat16, 8, true},
	}
}

func (t elementType) names() []string { return []string{t.name, t.dtype.String()} }

// reduction is an op with its name in nccl-tests.
type reduction struct {
	name string
	op   collectives.Op
	nccl nccl.Op
}

func reductions() []reduction {
	return []reduction{
		{"sum", collectives.Sum, nccl.Sum},
		{"max", collectives.Max, nccl.Max},
		{"min", collectives.Min, nccl.Min},
		{"avg", collectives.Avg, nccl.Avg},
	}
}

func (r reduction) names() []string { return []string{r.name} }

// choose returns the entries that have the given names, each once.
func choose[T interface{ names() []string }](flag string, known []T, given []string) ([]T, error) {
	var picks []int
	for _, name := range given {
		found := false
		for i, entry := range known {
			if name == "all" || slices.Contains(entry.names(), name) {
				found = true
				if !slices.Contains(picks, i) {
					picks = append(picks, i)
				}
			}
		}
		if !found {
			var names []string
			for _, entry := range known {
				names = append(names, entry.names()[0])
			}
			return nil, fmt.Errorf("%s: unknown value %q; use %s or all", flag, name, strings.Join(names, ", "))
		}
	}
	chosen := make([]T, len(picks))
	for i, pick := range picks {
		chosen[i] = known[pick]
	}
	return chosen, nil
}

// settings is a valid Config with its names resolved.
type settings struct {
	Config
	types     []elementType
	ops       []reduction
	algorithm collectives.Algorithm
	protocol  collectives.Protocol
}

func (c Config) resolve() (settings, error) {
	c.fillDefaults()
	s := settings{Config: c}
	var typeErr, opErr, algorithmErr, protocolErr error
	s.types, typeErr = choose("--datatype", elementTypes(), c.DTypes)
	s.ops, opErr = choose("--op", reductions(), c.Ops)
	if s.algorithm, algorithmErr = collectives.ParseAlgorithm(c.Algorithm); algorithmErr != nil {
		algorithmErr = fmt.Errorf("--algo: %w", algorithmErr)
	}
	if s.protocol, protocolErr = collectives.ParseProtocol(c.Protocol); protocolErr != nil {
		protocolErr = fmt.Errorf("--protocol: %w", protocolErr)
	}
	if opErr == nil && collective(c.Collective) == allGather {
		s.ops = s.ops[:1] // nothing is reduced, so more ops would repeat the rows
	}
	return s, errors.Join(typeErr, opErr, algorithmErr, protocolErr, c.checkLimits())
}

func (c *Config) fillDefaults() {
	for _, name := range []*string{&c.Transport, &c.Algorithm, &c.Protocol} {
		if *name == "" {
			*name = "auto"
		}
		*name = strings.ToLower(*name)
	}
	if c.Unchecked {
		c.Checks = 0
	} else if c.Checks == 0 {
		c.Checks = 1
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
	if c.CheckModel && len(c.Sizes) == 0 {
		c.Sizes = []int{1 << 10, 8 << 10, 64 << 10}
	}
}

func (c *Config) checkLimits() error {
	problems := []error{
		oneOf("collective", c.Collective, string(allReduce), string(allGather), string(reduceScatter)),
		oneOf("--transport", c.Transport, "auto", "fabric", "mapped", "cpu"),
		upTo("--ngpus", c.Ranks, maxRanks),
		upTo("--device: the number of devices", len(c.Devices), maxRanks),
		upTo("--max-ctas", c.MaxCTAs, maxCTAs),
		upTo("--iters", c.Calls, maxCalls),
		upTo("--warmup_iters", c.Warmup, maxCalls),
		upTo("--check", c.Checks, maxCalls),
		upTo("--cudagraph", c.Replays, maxCalls),
		upTo("--unalign", c.Unalign, maxUnalign),
		upTo("--timeout", c.Timeout, maxTimeout),
		upTo("the number of sizes", len(c.Sizes), maxSizes),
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
	return errors.Join(append(problems, c.checkModel())...)
}

func (c *Config) checkModel() error {
	switch ranks := max(c.Ranks, len(c.Devices), 2); {
	case !c.CheckModel && c.Seed != 0:
		return errors.New("--seed: has no effect without --check-model")
	case !c.CheckModel:
		return nil
	case c.NCCL != nil || slices.ContainsFunc(c.Devices, func(name string) bool { return name != "cpu" }):
		return errors.New("--check-model: runs only on cpu, so it takes no other --device and no --vs")
	default:
		return upTo(fmt.Sprintf("--maxbytes, with --check-model on %d ranks", ranks), slices.Max(c.Sizes), maxModelBytes/ranks)
	}
}

func oneOf(flag, value string, known ...string) error {
	if slices.Contains(known, value) {
		return nil
	}
	return fmt.Errorf("%s: unknown value %q; use one of %s", flag, value, strings.Join(known, ", "))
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
