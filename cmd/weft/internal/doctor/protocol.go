package doctor

import (
	"encoding/json"
	"time"

	"github.com/weft-gpu/weft/bench"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/sys/cuda"
	"github.com/weft-gpu/weft/internal/transport"
)

// probe names a method of worker.
type probe string

const (
	probeDriver       probe = "driver"
	probeCompiler     probe = "nvrtc"
	probeNCCL         probe = "nccl"
	probeTopology     probe = "topology"
	probeDevices      probe = "devices"
	probeIMEX         probe = "imex"
	probeMode         probe = "mode"
	probeHelper       probe = "helper"
	probeChoice       probe = "choice"
	probeP2P          probe = "p2p"
	probeBuild        probe = "build"
	probeCommunicator probe = "communicator"
	probeOperations   probe = "operations"
	probeAlgorithm    probe = "algorithm"
	probeGroups       probe = "groups"
	probeLargeTeam    probe = "large team"
)

// request is a probe with its arguments. It repeats all earlier findings, because the worker may be a new one.
type request struct {
	Probe probe
	Stall time.Duration
	State rankState

	GPUs      []string // by ID
	Archs     []int
	Mode      device.Mode
	Exercises bool // whether to build their kernels too
	Suite     int  // an index into exercise.Suites
	Algorithm collectives.Algorithm
	Classes   map[string]map[string]string // of the paths between GPUs, by ID
}

// rankState lists the ranks' devices, and what earlier probes have found about them.
type rankState struct {
	Devices     []string // by ID, each once
	Forced      device.Transport
	LinkResults []linkResult
	Mode        device.Mode // once it is chosen
	// Built says that the cache or a bundle holds the kernels, so that loading them compiles nothing.
	Built bool
}

// linkResult is the result of a link check. Problem is empty for a pass.
type linkResult struct {
	Mode    device.Mode
	Problem string
	Found   transport.Findings
}

// pace is how many times Config.Stall an operation may take.
type pace int

const (
	// unlimited is for compiling, which a slow host takes minutes over. Only Config.Timeout bounds it.
	unlimited pace = iota
	quick
	// slow is for starting the driver or a context, and for an operation of many parts.
	slow
)

// message is what a worker sends. One of Doing, Wrong and Done is set.
type message struct {
	// Doing names the operation that begins. It is a Case if it moves data that is then checked.
	Doing string `json:",omitempty"`
	Pace  pace   `json:",omitempty"`
	Case  bool   `json:",omitempty"`
	// Wrong is a wrong result, after which the probe goes on.
	Wrong string   `json:",omitempty"`
	Done  *outcome `json:",omitempty"`
}

// outcome is the last message of a probe. It may have both facts and an error.
type outcome struct {
	Error      string      `json:",omitempty"`
	Status     cuda.Status `json:",omitempty"` // of the driver call behind Error
	NoCompiler bool        `json:",omitempty"` // Error is a kernel that no bundle has and nothing can compile

	Driver   driverFacts        `json:",omitzero"`
	Compiler compilerFacts      `json:",omitzero"`
	NCCL     ncclFacts          `json:",omitzero"`
	Topology json.RawMessage    `json:",omitempty"`
	NoNVML   bool               `json:",omitempty"`
	Ranks    int                `json:",omitempty"`
	IMEX     imexFacts          `json:",omitzero"`
	Refusal  string             `json:",omitempty"` // why a mode is not claimed, or a team cannot be made
	Found    transport.Findings `json:",omitzero"`
	Helper   string             `json:",omitempty"` // its path
	Choice   choiceFacts        `json:",omitzero"`
	P2P      *bench.P2PResults  `json:",omitempty"`
}
