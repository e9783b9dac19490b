package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/procgroup"
)

// maxJobRanks is Join's limit.
const maxJobRanks = 72

// Job says where the ranks ran, when a launcher gave each a process.
type Job struct {
	Launcher  string `json:"launcher"`
	Processes int    `json:"processes"`
	Hosts     int    `json:"hosts"`
	// Ranks is in rank order.
	Ranks []Place `json:"ranks"`
}

// Place is where one rank of a [Job] ran.
type Place struct {
	Host string `json:"host"`
	// Device is the ID of one of [Results.Devices].
	Device string `json:"device"`
	// SharesGPU says that another rank has the same GPU, and MPS that the process is a client of NVIDIA's MPS.
	SharesGPU bool `json:"shares_gpu"`
	MPS       bool `json:"mps"`
}

func (j *Job) timeSliced() bool {
	return j != nil && slices.ContainsFunc(j.Ranks, func(p Place) bool { return p.SharesGPU && !p.MPS })
}

// checkJob refuses what cannot be done with a process per rank.
func (c *Config) checkJob(processes int) error {
	var problems []error
	refuse := func(given bool, reason string) {
		if given {
			problems = append(problems, errors.New(reason))
		}
	}
	hasRoot := slices.ContainsFunc(c.collectives(), func(name string) bool { return collectiveOf(name).Rooted() })
	refuse(hasRoot && c.Root >= processes, fmt.Sprintf("--root: %d is not one of the %d ranks, which count from 0", c.Root, processes))
	refuse(len(c.Devices) > 1 && slices.Contains(c.Devices, "auto"), errAutoInList.Error())
	const instead = "; run it with -g and no launcher"
	refuse(c.Ranks > 1, fmt.Sprintf("%s: %d is refused under a launcher, where each of the %d processes is one rank; give 1 or leave it out",
		c.ranksFlag(), c.Ranks, processes))
	refuse(c.NCCL != nil, "--vs nccl: each NCCL set-up holds all ranks in one process"+instead)
	refuse(c.Floor && c.NCCL == nil, "--floor: its ranks start on each other's events, which needs them in one process"+instead)
	refuse(c.CheckModel, "--check-model: the model follows all ranks in one process"+instead)
	refuse(c.BesideCompute, "--beside-compute: the compute kernel is sized and stopped for all ranks in one process"+instead)
	return errors.Join(append(problems, upTo("the number of processes", processes, maxJobRanks))...)
}

// compare fails unless all processes measure the same. Each may name its own device.
func (c Config) compare(ctx context.Context, processes *procgroup.Group) error {
	c.Devices, c.Ranks, c.Threads = nil, 0, 0
	text, err := json.Marshal(c)
	if err != nil {
		return err
	}
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(text, &fields); err != nil {
		return err
	}
	settings := map[string]string{}
	for name, value := range fields {
		settings[name] = string(value)
	}
	ctx, cancel := procgroup.WithTimeout(ctx, c.Timeout)
	defer cancel()
	return processes.Compare(ctx, settings)
}

// openInJob opens this process's device, and learns the others'.
func (m *machine) openInJob(ctx context.Context, processes *procgroup.Group, config *Config) error {
	name := m.nameInJob(processes, config.Devices, config.Transport)
	if name == "auto" {
		dev, err := m.device(name)
		if err != nil {
			return err
		}
		name, m.reason = dev.Info().ID, dev.Info().Reason
	}
	if err := m.addRank(name, config.Transport); err != nil {
		return err
	}
	type card struct {
		Host string
		Info cftdev.Info
		MPS  bool
	}
	host, _ := os.Hostname() // It is only a label.
	ctx, cancel := procgroup.WithTimeout(ctx, config.Timeout)
	defer cancel()
	cards, err := procgroup.Gather(ctx, processes, "opening devices", card{host, m.ranks[0].Info(), (*device.Device)(m.ranks[0]).MPS()})
	if err != nil {
		return err
	}
	m.job = &Job{Launcher: processes.Launcher(), Processes: len(cards)}
	for rank, c := range cards {
		sharing := 0
		for peer, other := range cards {
			if other.Info.ID == c.Info.ID && (c.Info.GPU || processes.Host(peer) == processes.Host(rank)) {
				sharing++
			}
		}
		if rank == processes.Rank() {
			m.neighbours = sharing - 1
		}
		if processes.Host(rank) == rank {
			m.job.Hosts++
		}
		m.everyRank = append(m.everyRank, c.Info)
		m.job.Ranks = append(m.job.Ranks, Place{Host: c.Host, Device: c.Info.ID, SharesGPU: c.Info.GPU && sharing > 1, MPS: c.MPS})
	}
	return nil
}

func (m *machine) nameInJob(processes *procgroup.Group, names []string, transport string) string {
	if names[0] == "auto" && transport == "cpu" {
		m.reason = "chosen with --transport"
		return "cpu"
	}
	m.reason = "dealt from --device by local rank"
	return processes.Deal(names)
}

func (j *Job) describe() string {
	hosts := fmt.Sprint(j.Hosts, " hosts")
	if j.Hosts == 1 {
		hosts = "1 host"
	}
	return fmt.Sprintf("%d processes on %s, one rank each, started by %s", j.Processes, hosts, j.Launcher)
}

func (p Place) describe() string {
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
