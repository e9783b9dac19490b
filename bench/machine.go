package bench

import (
	"errors"
	"fmt"
	"runtime"
	"slices"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/sys/version"
)

// machine is the open devices and the ranks dealt over them.
type machine struct {
	devices []*cftdev.Device // each once
	ranks   []*cftdev.Device
	reason  string

	// everyRank also has the devices of other processes' ranks, and neighbours counts those on this process's device.
	everyRank  []cftdev.Info
	neighbours int
	job        *Job // nil if all ranks are in this process
}

// openMachine opens the devices that ranks land on. Zero ranks is the default number.
func openMachine(names []string, transport string, ranks int) (*machine, error) {
	m := &machine{}
	if err := m.open(names, transport, ranks); err != nil {
		return nil, errors.Join(err, m.close())
	}
	return m, nil
}

func (m *machine) open(names []string, transport string, ranks int) error {
	m.reason = "chosen with --device"
	if slices.Contains(names, "auto") {
		if len(names) > 1 {
			return errAutoInList
		}
		var err error
		if names, err = m.detect(transport); err != nil {
			return err
		}
	}
	if ranks == 0 {
		ranks = min(max(len(names), 2), maxRanks)
	}
	for rank := range ranks {
		if rank >= len(names) {
			m.ranks = append(m.ranks, m.ranks[rank-len(names)])
		} else if err := m.addRank(names[rank], transport); err != nil {
			return err
		}
		m.everyRank = append(m.everyRank, m.ranks[rank].Info())
	}
	return nil
}

func (m *machine) addRank(name, transport string) error {
	dev, err := m.device(name)
	if err != nil {
		return fmt.Errorf("--device: %w", err)
	}
	if info := dev.Info(); transport != "auto" && (transport == "cpu") == info.GPU {
		return fmt.Errorf("--transport: %s is not available on device %s (%s)", transport, info.ID, m.reason)
	}
	m.ranks = append(m.ranks, dev)
	return nil
}

func (m *machine) detect(transport string) ([]string, error) {
	if transport == "cpu" {
		m.reason = "chosen with --transport"
		return []string{"cpu"}, nil
	}
	dev, err := m.device("auto")
	if err != nil {
		return nil, err
	}
	if info := dev.Info(); !info.GPU {
		m.reason = info.Reason
		return []string{info.ID}, nil
	}
	m.reason = "auto deals the ranks over the visible GPUs"
	return cftdev.GPUs()
}

// device opens name once, however it is spelt, so that the ranks on one GPU are known to share it.
func (m *machine) device(name string) (*cftdev.Device, error) {
	find := func(id string) int {
		return slices.IndexFunc(m.devices, func(d *cftdev.Device) bool { return d.Info().ID == id })
	}
	if i := find(name); i >= 0 {
		return m.devices[i], nil
	}
	dev, err := cftdev.Open(name)
	if err != nil {
		return nil, err
	}
	if i := find(dev.Info().ID); i >= 0 {
		return m.devices[i], dev.Close()
	}
	m.devices = append(m.devices, dev)
	return dev, nil
}

func (m *machine) gpu() bool { return m.ranks[0].Info().GPU }

func (m *machine) sharesGPU() bool { return m.gpu() && len(m.ranks) > len(m.devices) }

func (m *machine) ranksOn(dev *cftdev.Device) int {
	n := m.neighbours
	for _, d := range m.ranks {
		if d == dev {
			n++
		}
	}
	return n
}

func (m *machine) rankIDs() []string {
	ids := make([]string, len(m.ranks))
	for rank, dev := range m.ranks {
		ids[rank] = dev.Info().ID
	}
	return ids
}

// describe lists each device once, and the versions of the software that runs on them.
func (m *machine) describe() (devices []Device, versions map[string]string) {
	versions = map[string]string{"weft": version.Module(), "go": runtime.Version()}
	for _, info := range m.everyRank {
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

// rotationBytes is twice the largest L2, since its replacement is not strictly by age.
func (m *machine) rotationBytes() int {
	bytes := 1 << 20
	for _, dev := range m.devices {
		if info := dev.Info(); info.GPU {
			bytes = max(bytes, 2*int(info.CacheBytes))
		}
	}
	return bytes
}

func (m *machine) checkFits(flag string, needed func(ranks int) int) error {
	for _, dev := range m.devices {
		need, info := needed(m.ranksOn(dev)), dev.Info()
		if info.MemoryBytes > 0 && int64(need) > info.MemoryBytes {
			return fmt.Errorf("%s: the buffers of %d ranks need %d MiB, and %s has %d MiB; give a smaller size",
				flag, m.ranksOn(dev), need>>20, info.ID, info.MemoryBytes>>20)
		}
	}
	return nil
}

func (m *machine) close() error {
	var err error
	for _, dev := range m.devices {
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
