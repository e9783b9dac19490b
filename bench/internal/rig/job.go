package rig

import (
	"context"
	"os"

	"github.com/weft-gpu/weft/bench/internal/params"
	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/procgroup"
)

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
	// Device is the ID of one of the results' devices.
	Device string `json:"device"`
	// SharesGPU says that another rank has the same GPU, and MPS that the process is a client of NVIDIA's MPS.
	SharesGPU bool `json:"shares_gpu"`
	MPS       bool `json:"mps"`
}

// OpenInJob opens this process's device, and learns the others'.
func (m *Machine) OpenInJob(ctx context.Context, processes *procgroup.Group, config *params.Config) error {
	name := m.nameInJob(processes, config.Devices, config.Transport)
	if name == "auto" {
		dev, err := m.device(name)
		if err != nil {
			return err
		}
		name, m.Reason = dev.Info().ID, dev.Info().Reason
	}
	if err := m.addRank(name, config.Transport); err != nil {
		return err
	}
	type peerInfo struct {
		Host string
		Info cftdev.Info
		MPS  bool
	}
	host, _ := os.Hostname() // It is only a label.
	ctx, cancel := procgroup.WithTimeout(ctx, config.Timeout)
	defer cancel()
	peers, err := procgroup.Gather(ctx, processes, "opening devices", peerInfo{host, m.Ranks[0].Info(), (*device.Device)(m.Ranks[0]).MPS()})
	if err != nil {
		return err
	}
	m.Job = &Job{Launcher: processes.Launcher(), Processes: len(peers)}
	for rank, c := range peers {
		sharing := 0
		for peer, other := range peers {
			if other.Info.ID == c.Info.ID && (c.Info.GPU || processes.Host(peer) == processes.Host(rank)) {
				sharing++
			}
		}
		if rank == processes.Rank() {
			m.neighbours = sharing - 1
		}
		if processes.Host(rank) == rank {
			m.Job.Hosts++
		}
		m.EveryRank = append(m.EveryRank, c.Info)
		m.Job.Ranks = append(m.Job.Ranks, Place{Host: c.Host, Device: c.Info.ID, SharesGPU: c.Info.GPU && sharing > 1, MPS: c.MPS})
	}
	return nil
}

func (m *Machine) nameInJob(processes *procgroup.Group, names []string, transport string) string {
	if names[0] == "auto" && transport == "cpu" {
		m.Reason = "chosen with --transport"
		return "cpu"
	}
	m.Reason = "dealt from --device by local rank"
	return processes.Deal(names)
}
