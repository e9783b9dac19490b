// Package rig opens the devices that a benchmark runs on, and gives each rank a thread and a stream.
package rig

import (
	"errors"
	"fmt"
	"runtime"
	"slices"

	"github.com/weft-gpu/weft/bench/internal/params"
	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/sys/version"
)

// Machine is the open devices and the ranks dealt over them.
type Machine struct {
	Devices []*cftdev.Device // each once
	Ranks   []*cftdev.Device
	Reason  string

	// EveryRank also has the devices of other processes' ranks, and neighbours counts those on this process's device.
	EveryRank  []cftdev.Info
	neighbours int
	Job        *Job // nil if all ranks are in this process
}

// OpenMachine opens the devices that ranks land on. Zero ranks is the default number.
func OpenMachine(names []string, transport string, ranks int) (*Machine, error) {
	m := &Machine{}
	if err := m.open(names, transport, ranks); err != nil {
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

func (m *Machine) open(names []string, transport string, ranks int) error {
	m.Reason = "chosen with --device"
	if slices.Contains(names, "auto") {
		if len(names) > 1 {
			return params.ErrAutoInList
		}
		var err error
		if names, err = m.detect(transport); err != nil {
			return err
		}
	}
	if ranks == 0 {
		ranks = min(max(len(names), 2), params.MaxRanks)
	}
	for rank := range ranks {
		if rank >= len(names) {
			m.Ranks = append(m.Ranks, m.Ranks[rank-len(names)])
		} else if err := m.addRank(names[rank], transport); err != nil {
			return err
		}
		m.EveryRank = append(m.EveryRank, m.Ranks[rank].Info())
	}
	return nil
}

func (m *Machine) addRank(name, transport string) error {
	dev, err := m.device(name)
	if err != nil {
		return fmt.Errorf("--device: %w", err)
	}
	if info := dev.Info(); transport != "auto" && (transport == "cpu") == info.GPU {
		return fmt.Errorf("--transport: %s is not available on device %s (%s)", transport, info.ID, m.Reason)
	}
	m.Ranks = append(m.Ranks, dev)
	return nil
}

func (m *Machine) detect(transport string) ([]string, error) {
	if transport == "cpu" {
		m.Reason = "chosen with --transport"
		return []string{"cpu"}, nil
	}
	dev, err := m.device("auto")
	if err != nil {
		return nil, err
	}
	if info := dev.Info(); !info.GPU {
		m.Reason = info.Reason
		return []string{info.ID}, nil
	}
	m.Reason = "auto deals the ranks over the visible GPUs"
	return cftdev.GPUs()
}

// device opens name once, however it is spelt, so that the ranks on one GPU are known to share it.
func (m *Machine) device(name string) (*cftdev.Device, error) {
	find := func(id string) int {
		return slices.IndexFunc(m.Devices, func(d *cftdev.Device) bool { return d.Info().ID == id })
	}
	if i := find(name); i >= 0 {
		return m.Devices[i], nil
	}
	dev, err := cftdev.Open(name)
	if err != nil {
		return nil, err
	}
	if i := find(dev.Info().ID); i >= 0 {
		return m.Devices[i], dev.Close()
	}
	m.Devices = append(m.Devices, dev)
	return dev, nil
}

// GPU reports whether the ranks are on GPUs.
func (m *Machine) GPU() bool { return m.Ranks[0].Info().GPU }

// SharesGPU reports whether some GPU has several of this process's ranks.
func (m *Machine) SharesGPU() bool { return m.GPU() && len(m.Ranks) > len(m.Devices) }

func (m *Machine) ranksOn(dev *cftdev.Device) int {
	n := m.neighbours
	for _, d := range m.Ranks {
		if d == dev {
			n++
		}
	}
	return n
}

// RankIDs returns the ID of each rank's device.
func (m *Machine) RankIDs() []string {
	ids := make([]string, len(m.Ranks))
	for rank, dev := range m.Ranks {
		ids[rank] = dev.Info().ID
	}
	return ids
}

// Describe lists each device once, and the versions of the software that runs on them.
func (m *Machine) Describe() (devices []Device, versions map[string]string) {
	versions = map[string]string{"weft": version.Module(), "go": runtime.Version()}
	for _, info := range m.EveryRank {
		if i := slices.IndexFunc(devices, func(d Device) bool { return d.ID == info.ID }); i >= 0 {
			devices[i].Ranks++
			continue
		}
		devices = append(devices, Device{
			ID: info.ID, Name: info.Name, Ranks: 1, Arch: info.Arch,
			Multiprocessors: info.Multiprocessors, MemoryBytes: info.MemoryBytes, CacheBytes: info.CacheBytes,
		})
		if info.GPU {
			versions["driver"], versions["nvrtc"] = info.Driver, info.Compiler
		}
	}
	return devices, versions
}

// RotationBytes is twice the largest L2, since its replacement is not strictly by age.
func (m *Machine) RotationBytes() int {
	bytes := 1 << 20
	for _, dev := range m.Devices {
		if info := dev.Info(); info.GPU {
			bytes = max(bytes, 2*int(info.CacheBytes))
		}
	}
	return bytes
}

// CheckFits blames a flag if a device lacks the memory that its ranks need.
func (m *Machine) CheckFits(flag string, needed func(ranks int) int) error {
	for _, dev := range m.Devices {
		need, info := needed(m.ranksOn(dev)), dev.Info()
		if info.MemoryBytes > 0 && int64(need) > info.MemoryBytes {
			return fmt.Errorf("%s: the buffers of %d ranks need %d MiB, and %s has %d MiB; give a smaller size",
				flag, m.ranksOn(dev), need>>20, info.ID, info.MemoryBytes>>20)
		}
	}
	return nil
}

// Close closes the devices.
func (m *Machine) Close() error {
	var err error
	for _, dev := range m.Devices {
		err = errors.Join(err, dev.Close())
	}
	return err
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
