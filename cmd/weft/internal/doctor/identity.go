package doctor

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/cmd/weft/internal/words"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/sys/cuda"
	"github.com/weft-gpu/weft/topology"
)

// sharedRanks is how many ranks run on a single device. It is the fewest for which the algorithms all differ.
const sharedRanks = 4

// gpuFacts is what the driver says of a visible GPU.
type gpuFacts struct {
	Ordinal     int    `json:"ordinal"`
	ID          string `json:"id"`
	Name        string `json:"name"`
	Arch        int    `json:"arch"`
	MemoryBytes int64  `json:"memory_bytes"`
	// Attributes has the yes-or-no device attributes that transports depend on, and Cliques the known ones by type.
	Attributes map[cuda.Attribute]bool    `json:"attributes"`
	Cliques    map[cuda.CliqueType]uint32 `json:"cliques,omitempty"`
}

func (g gpuFacts) String() string { return fmt.Sprintf("cuda:%d", g.Ordinal) }

func idsOf(gpus []gpuFacts) (ids []string) {
	for _, g := range gpus {
		ids = append(ids, g.ID)
	}
	return ids
}

func (e *exam) identity(ctx context.Context) {
	e.state = rankState{Devices: []string{"cpu"}, Forced: e.forced}
	if !e.onlyCPU {
		e.add(e.pickGPUs())
		if e.onGPUs() {
			e.state.Devices = idsOf(e.gpus)
			e.startBuilding(ctx, device.Mode{Transport: e.likelyTransport()})
		}
		if e.driver == nil || len(e.driver.GPUs) > 0 {
			e.add(e.matchNVML(ctx))
		}
	}
	const name = "devices"
	if e.reportBlocked(name) {
		return
	}
	a := e.onDevices(ctx, request{Probe: probeDevices})
	c := Check{Name: name, Status: Pass, Summary: fmt.Sprintf("%d ranks, one on each GPU", a.Ranks)}
	switch {
	case !a.ended():
		c, e.blocker = a.incompleteCheck(name, "Check with nvidia-smi that the GPU is healthy and free."), "the devices did not open"
	case !e.onGPUs():
		c.Summary = fmt.Sprintf("%d ranks share the cpu device, which says nothing about any GPU", a.Ranks)
	case a.Ranks == 1:
		c.Status, c.Summary = Warn, fmt.Sprintf("%v has one hardware queue, so it runs one rank, which has no peer", e.gpus[0])
		c.Fix = "Unset or raise CUDA_DEVICE_MAX_CONNECTIONS."
	case len(e.gpus) == 1:
		c.Summary = fmt.Sprintf("%d ranks share %v, which says nothing about links between GPUs", a.Ranks, e.gpus[0])
	}
	e.ranks = a.Ranks
	e.add(c)
}

// pickGPUs selects the GPUs to examine.
func (e *exam) pickGPUs() Check {
	const fix = "Compare with `nvidia-smi -L`, check CUDA_VISIBLE_DEVICES, and look for Xid 79 in dmesg."
	if e.driver == nil {
		return Check{Name: "GPUs", Status: Unknown, Summary: "not counted: " + e.blocker, Unfinished: true}
	}
	visible := e.driver.GPUs
	c := Check{Name: "GPUs", Status: Pass, Summary: fmt.Sprintf("CUDA sees %d", len(visible))}
	for _, g := range visible {
		c.Details = append(c.Details, fmt.Sprintf("%v is %s: %s, sm_%d, %d GiB", g, strings.TrimPrefix(g.ID, "cuda:"), g.Name, g.Arch, g.MemoryBytes>>30))
	}
	if e.named == nil {
		e.gpus = visible[:min(len(visible), maxGPUs)]
	}
	for _, name := range e.named {
		i := slices.IndexFunc(visible, func(g gpuFacts) bool { return name == g.String() || strings.EqualFold(name, g.ID) })
		if i < 0 {
			c.Status, c.Summary, c.Fix = Fail, fmt.Sprintf("%s, and %s is not among them", c.Summary, name), fix
			e.gpus, e.blocker = nil, name+" is missing"
			return c
		}
		if !slices.Contains(idsOf(e.gpus), visible[i].ID) {
			e.gpus = append(e.gpus, visible[i])
		}
	}
	switch {
	case len(visible) < e.GPUs:
		c.Status, c.Summary, c.Fix = Fail, fmt.Sprintf("%s, and --gpus demands %d", c.Summary, e.GPUs), fix
	case len(visible) == 0:
		c.Status, c.Summary = Warn, "CUDA sees none, so the cpu device is examined"
		c.Fix = "Use a machine with a GPU of sm_80 (A100) or later. `--gpus 1` makes this a failure."
	case e.named == nil && len(visible) > maxGPUs:
		c.Status, c.Summary, c.Fix = Warn, fmt.Sprintf("%s, and only the first %d are examined", c.Summary, maxGPUs), "Name the others with --device."
	}
	return c
}

// matchNVML takes the first snapshot, in which each CUDA device is found by its UUID.
func (e *exam) matchNVML(ctx context.Context) Check {
	const name = "NVML"
	a := e.ask(ctx, &e.libraries, request{Probe: probeTopology, GPUs: idsOf(e.report.GPUs)})
	if e.before = a.snapshot(); e.before == nil {
		c := a.incompleteCheck(name, "See whether nvidia-smi works, and lists the same GPUs.")
		e.noNVML = a.NoNVML
		switch {
		case a.NoNVML:
			c.Status, c.Fix = Unknown, "Put libnvidia-ml.so.1 on the loader's path. A container needs the driver capability `utility`."
		case a.Error != "":
			// Collectives work without NVML, so this is only a failure if NVML has lost a GPU.
			hardware := e.ask(ctx, &e.libraries, request{Probe: probeTopology})
			if s := hardware.snapshot(); s == nil || len(s.Warnings) == 0 {
				c.Status = Warn
			}
		}
		return c
	}
	e.report.Topology = a.Topology
	if version := cmp.Or(escape(e.before.Driver), e.report.Versions["driver"]); version != "" {
		e.report.Versions["driver"] = version
	}
	c := Check{Name: name, Status: Pass, Summary: fmt.Sprintf("driver %s lists %s", cmp.Or(e.before.Driver, "?"), words.Count(len(e.before.GPUs), "GPU"))}
	for ordinal, d := range e.before.Visible {
		g, part := e.before.GPUs[d.GPU], ""
		if d.MIG {
			part = "a MIG instance of "
		}
		c.Details = append(c.Details, fmt.Sprintf("cuda:%d is %snvidia-smi's GPU%d, at PCI address %s", ordinal, part, g.Index, cmp.Or(g.PCI, "?")))
	}
	return c
}

// snapshot returns nil unless the probe gave one.
func (a *answer) snapshot() *topology.Snapshot {
	if !a.ended() {
		return nil
	}
	s, err := topology.Read(bytes.NewReader(a.Topology))
	a.Error = errorText(err)
	return s
}

func (w *worker) readTopology(_ context.Context, r request, o *outcome) error {
	w.begin(slow, "the reading of NVML and sysfs")
	s, err := w.discover(r.GPUs)
	if o.NoNVML = errors.Is(err, topology.ErrNoDriver); err != nil {
		return err
	}
	var file bytes.Buffer
	err = s.WriteJSON(&file)
	o.Topology = file.Bytes()
	return err
}

func (w *worker) readGPUs(driver *cuda.Driver) (gpus []gpuFacts, err error) {
	devices, err := driver.Devices()
	if err != nil {
		return nil, err
	}
	for _, d := range devices {
		g := gpuFacts{
			Ordinal: d.Ordinal, ID: "cuda:" + d.UUID, Name: d.Name, MemoryBytes: d.MemoryBytes,
			Attributes: map[cuda.Attribute]bool{}, Cliques: map[cuda.CliqueType]uint32{},
		}
		w.begin(quick, fmt.Sprintf("the reading of the attributes of %v", g))
		if err := g.read(d); err != nil {
			return nil, err
		}
		gpus = append(gpus, g)
	}
	return gpus, nil
}

func (g *gpuFacts) read(d *cuda.Device) (err error) {
	major, majorErr := d.Attribute(cuda.CapabilityMajor)
	minor, minorErr := d.Attribute(cuda.CapabilityMinor)
	if err := cmp.Or(majorErr, minorErr); err != nil {
		return err
	}
	g.Arch = 10*major + minor
	for _, attribute := range []cuda.Attribute{
		cuda.FabricHandles, cuda.MulticastObjects, cuda.MPSEnabled,
		cuda.UnicastEndpoints, cuda.MulticastEndpoints, cuda.CountedEndpoints, cuda.OwnEndpointAccess,
	} {
		if g.Attributes[attribute], err = d.Has(attribute); err != nil {
			return err
		}
	}
	for _, kind := range []cuda.CliqueType{cuda.MulticastPointerClique, cuda.UnicastEndpointClique, cuda.MulticastEndpointClique} {
		// The transport layer reports an error here, and then rules out only the modes that need the clique.
		if id, known, _ := d.Clique(kind); known {
			g.Cliques[kind] = id
		}
	}
	return nil
}

// openDevices opens a device for each rank, unless this worker has done so already.
func (w *worker) openDevices(_ context.Context, r request, o *outcome) error {
	if w.ranks == nil {
		for _, id := range r.State.Devices {
			w.begin(slow, "the opening of "+id)
			d, err := device.Open(id)
			if err != nil {
				return err
			}
			w.ranks = append(w.ranks, (*cftdev.Device)(d))
		}
		if lone := (*device.Device)(w.ranks[0]); len(w.ranks) == 1 {
			n := sharedRanks
			if lone.Info().GPU {
				n = min(n, lone.Queues())
			}
			w.ranks = slices.Repeat(w.ranks, n)
		}
	}
	o.Ranks = len(w.ranks)
	return nil
}

func (w *worker) devices() (devices []*device.Device) {
	for _, d := range w.ranks {
		devices = append(devices, (*device.Device)(d))
	}
	return devices
}
