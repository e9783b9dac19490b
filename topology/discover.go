package topology

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/weft-gpu/weft/internal/sys/cpulist"
)

// ErrNoDriver means that NVIDIA's driver, or its NVML library, is missing.
var ErrNoDriver = errors.New("no NVIDIA driver with libnvidia-ml.so.1 was found")

// Discover describes this machine. visible has the ids of the CUDA devices in CUDA's order, as cftdev.GPUs
// returns them. With none, as where CUDA does not start, it describes only the hardware. It blocks while the
// driver answers.
func Discover(visible []string) (*Snapshot, error) {
	return withNVML(nvml.New(), "/sys", visible)
}

// loading guards the package variables that go-nvml writes whenever it opens or closes the library.
var loading sync.Mutex

func withNVML(lib nvml.Interface, sys sysfs, visible []string) (*Snapshot, error) {
	loading.Lock()
	defer loading.Unlock()
	switch ret := lib.Init(); ret {
	case nvml.SUCCESS:
	case nvml.ERROR_LIBRARY_NOT_FOUND, nvml.ERROR_DRIVER_NOT_LOADED:
		return nil, fmt.Errorf("topology: %w (%s)", ErrNoDriver, ret.String())
	default:
		return nil, fmt.Errorf("topology: starting NVML: %s", ret.String())
	}
	defer func() { _ = lib.Shutdown() }() // what was read holds either way
	s, err := discover(lib, sys, visible)
	if err != nil {
		return nil, fmt.Errorf("topology: %w", err)
	}
	return s, nil
}

func discover(lib nvml.Interface, sys sysfs, visible []string) (*Snapshot, error) {
	count, ret := lib.DeviceGetCount()
	if ret != nvml.SUCCESS {
		return nil, fmt.Errorf("counting GPUs: %s", ret.String())
	}
	s := &Snapshot{NICs: sys.nics()}
	if version, ret := lib.SystemGetDriverVersion(); ret == nvml.SUCCESS {
		s.Driver = version
	}
	var handles []nvml.Device
	byUUID := map[string]Device{}
	for index := range count {
		gpu := GPU{Index: index}
		handle, ret := lib.DeviceGetHandleByIndex(index)
		if ret == nvml.SUCCESS {
			gpu.UUID, ret = handle.GetUUID()
		}
		if ret == nvml.ERROR_NO_PERMISSION || ret == nvml.ERROR_OPERATING_SYSTEM {
			continue // It belongs to another container.
		}
		if ret != nvml.SUCCESS {
			s.Warnings = append(s.Warnings, fmt.Sprintf("GPU%d cannot be read: %s", index, ret.String()))
			continue
		}
		describe(lib, handle, &gpu)
		sys.describe(&gpu, s.NICs)
		fillIn(handle, &gpu)
		byUUID[bareUUID(gpu.UUID)] = Device{GPU: len(s.GPUs)}
		for _, uuid := range migUUIDs(lib, handle) {
			byUUID[bareUUID(uuid)] = Device{GPU: len(s.GPUs), MIG: true}
		}
		s.GPUs, handles = append(s.GPUs, gpu), append(handles, handle)
	}
	for ordinal, id := range visible {
		device, ok := byUUID[bareUUID(id)]
		if !ok {
			problem := fmt.Sprintf("CUDA device %d, %.80q, is not the UUID of a GPU or MIG instance that NVML lists", ordinal, id)
			return nil, errors.New(strings.Join(append([]string{problem}, s.Warnings...), "; "))
		}
		if slices.ContainsFunc(s.Visible, func(d Device) bool { return bareUUID(d.ID) == bareUUID(id) }) {
			return nil, fmt.Errorf("CUDA device %.80q is given twice", id)
		}
		device.ID = id
		s.Visible = append(s.Visible, device)
	}
	if len(s.GPUs) == 0 {
		return nil, errors.New(strings.Join(append([]string{"NVML can identify no GPU"}, s.Warnings...), "; "))
	}
	s.Pairs = pairs(s.GPUs, handles)
	return s, s.check()
}

// bareUUID drops the prefixes, since a MIG instance is "MIG-<uuid>" to NVML and "cuda:GPU-<uuid>" to cftdev.
func bareUUID(id string) string {
	id = strings.ToLower(id)
	for _, prefix := range []string{"cuda:", "gpu-", "mig-"} {
		id = strings.TrimPrefix(id, prefix)
	}
	return id
}

// has reports whether NVML has a function. Calling one that the driver lacks would end the process.
func has(lib nvml.Interface, symbol string) bool {
	return lib.Extensions().LookupSymbol(symbol) == nil
}

func describe(lib nvml.Interface, handle nvml.Device, gpu *GPU) {
	if name, ret := handle.GetName(); ret == nvml.SUCCESS {
		gpu.Name = name
	}
	gpu.PCI = pciAddress(handle.GetPciInfo())
	gpu.NVLinks = nvlinks(lib, handle)
	if has(lib, "nvmlDeviceGetMigMode") {
		mode, _, ret := handle.GetMigMode()
		gpu.MIG = ret == nvml.SUCCESS && mode == nvml.DEVICE_MIG_ENABLE
	}
	fields := []nvml.FieldValue{{FieldId: nvml.FI_DEV_C2C_LINK_COUNT}}
	if has(lib, "nvmlDeviceGetFieldValues") && handle.GetFieldValues(fields) == nvml.SUCCESS {
		count, _ := unsigned(fields[0])
		gpu.C2C = count > 0
	}
	if has(lib, "nvmlDeviceGetGpuFabricInfo") {
		gpu.Fabric, gpu.FabricFault = fabricOf(handle.GetGpuFabricInfo())
	}
}

func fabricOf(info nvml.GpuFabricInfo, ret nvml.Return) (fabric *Fabric, fault string) {
	switch status, u := nvml.Return(info.Status), info.ClusterUuid; {
	case ret != nvml.SUCCESS:
	case info.State == nvml.GPU_FABRIC_STATE_NOT_STARTED:
		fault = "registration has not started"
	case info.State == nvml.GPU_FABRIC_STATE_IN_PROGRESS:
		fault = "registration is in progress"
	case info.State != nvml.GPU_FABRIC_STATE_COMPLETED || status == nvml.ERROR_NOT_SUPPORTED:
	case status != nvml.SUCCESS:
		fault = "registration failed with " + status.String()
	case u != [16]uint8{}: // zero would make unrelated hosts look like one cluster
		fabric = &Fabric{Cluster: fmt.Sprintf("%x-%x-%x-%x-%x", u[:4], u[4:6], u[6:8], u[8:10], u[10:]), Clique: info.CliqueId}
	}
	return fabric, fault
}

// generationSpeeds has the GT/s of each PCIe generation.
var generationSpeeds = map[int]float64{1: 2.5, 2: 5, 3: 8, 4: 16, 5: 32, 6: 64}

// fillIn asks NVML for what sysfs did not have, as in a sandbox that hides it.
func fillIn(handle nvml.Device, gpu *GPU) {
	if gpu.CPUs == "" {
		// go-nvml takes a word for every 8 CPUs that it is asked about.
		if mask, ret := handle.GetCpuAffinity(cpulist.Limit / 8); ret == nvml.SUCCESS {
			gpu.CPUs = cpulist.FromMask(mask).String()
		}
	}
	if len(gpu.PCIe) > 0 {
		return
	}
	speed := func(generation int, ret nvml.Return) *float64 {
		if speed, ok := generationSpeeds[generation]; ok && ret == nvml.SUCCESS {
			return &speed
		}
		return nil
	}
	width := func(lanes int, ret nvml.Return) *int {
		if ret != nvml.SUCCESS || lanes < 1 {
			return nil
		}
		return &lanes
	}
	hop := Hop{
		Speed: speed(handle.GetCurrPcieLinkGeneration()), MaxSpeed: speed(handle.GetMaxPcieLinkGeneration()),
		Width: width(handle.GetCurrPcieLinkWidth()), MaxWidth: width(handle.GetMaxPcieLinkWidth()),
	}
	if hop != (Hop{}) {
		hop.PCI = gpu.PCI
		gpu.PCIe = []Hop{hop}
	}
}

// pciAddress spells an address as sysfs does. A GPU is always function 0.
func pciAddress(info nvml.PciInfo, ret nvml.Return) string {
	if ret != nvml.SUCCESS || info.Bus > 0xff || info.Device > 0x1f { // a hidden NVSwitch is all ones
		return ""
	}
	return fmt.Sprintf("%04x:%02x:%02x.0", info.Domain, info.Bus, info.Device)
}

func migUUIDs(lib nvml.Interface, handle nvml.Device) []string {
	if !has(lib, "nvmlDeviceGetMaxMigDeviceCount") {
		return nil
	}
	slots, ret := handle.GetMaxMigDeviceCount()
	if ret != nvml.SUCCESS {
		return nil
	}
	var uuids []string
	for slot := range slots {
		if instance, ret := handle.GetMigDeviceHandleByIndex(slot); ret == nvml.SUCCESS {
			if uuid, ret := instance.GetUUID(); ret == nvml.SUCCESS {
				uuids = append(uuids, uuid)
			}
		}
	}
	return uuids
}
