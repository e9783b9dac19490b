package gpu

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/weft-gpu/weft/internal/cuda"
	"github.com/weft-gpu/weft/internal/device/backend"
)

// classify makes the driver's out-of-memory status match backend.ErrOutOfMemory.
func classify(err error) error {
	if cuda.HasStatus(err, cuda.OutOfMemory) {
		return fmt.Errorf("%w: %w", backend.ErrOutOfMemory, err)
	}
	return err
}

type memory struct {
	device *device
	handle cuda.Memory
	bytes  int64
}

func (d *device) NewMemory(bytes int64) (backend.Memory, error) {
	handle, err := d.context.CreateMemory(bytes, d.export)
	// Some systems advertise a handle type and then refuse it. Ranks in one process do without.
	if d.export != cuda.NoExport && (cuda.HasStatus(err, cuda.NotPermitted) || cuda.HasStatus(err, cuda.NotSupported)) {
		handle, err = d.context.CreateMemory(bytes, cuda.NoExport)
	}
	if err != nil {
		return nil, classify(err)
	}
	return &memory{device: d, handle: handle, bytes: bytes}, nil
}

func (m *memory) Release() error { return m.device.context.ReleaseMemory(m.handle) }

func (m *memory) Map() (backend.Mapping, error) {
	d := m.device
	address, err := d.context.Reserve(m.bytes, d.traits.Granularity)
	if err != nil {
		return nil, classify(err)
	}
	if err := d.context.Map(address, m.bytes, m.handle, []*cuda.Device{d.hardware.Device}); err != nil {
		return nil, errors.Join(classify(err), d.context.Unreserve(address, m.bytes))
	}
	return &mapping{context: d.context, address: address, bytes: m.bytes, ownsAddresses: true}, nil
}

type mapping struct {
	context       *cuda.Context
	address       cuda.Address
	bytes         int64
	ownsAddresses bool
}

func (m *mapping) Ptr() backend.Ptr { return backend.Ptr(m.address) }

func (m *mapping) Unmap() error {
	if err := m.context.Unmap(m.address, m.bytes); err != nil || !m.ownsAddresses {
		return err
	}
	return m.context.Unreserve(m.address, m.bytes)
}

type hostMapping struct {
	context *cuda.Context
	bytes   []byte
	address cuda.Address
}

func (d *device) NewHostMemory(bytes int) (backend.HostMapping, error) {
	host, address, err := d.context.AllocHost(bytes)
	if err != nil {
		return nil, classify(err)
	}
	return &hostMapping{context: d.context, bytes: host, address: address}, nil
}

func (m *hostMapping) Ptr() backend.Ptr { return backend.Ptr(m.address) }
func (m *hostMapping) Bytes() []byte    { return m.bytes }
func (m *hostMapping) Unmap() error     { return m.context.FreeHost(m.bytes) }

func (d *device) CheckForeign(p backend.Ptr, bytes int64) error {
	for _, offset := range [...]int64{0, bytes - 1} {
		kind, ordinal, err := d.context.Locate(cuda.Address(p) + cuda.Address(offset))
		switch {
		case err != nil:
			return err
		case kind == cuda.UnknownMemory:
			return fmt.Errorf("byte %d of the range at %#x is not memory that the CUDA driver knows", offset, p)
		case kind == cuda.DeviceMemory && ordinal != d.hardware.Ordinal:
			return fmt.Errorf("pointer %#x belongs to another device: cuda:%d, not cuda:%d", p, ordinal, d.hardware.Ordinal)
		}
	}
	return nil
}

// view is one address reservation that holds every rank's endpoint.
type view struct {
	gpus     []*cuda.Device
	contexts []*cuda.Context // the view's own references, one per GPU, since it may outlive the devices
	base     cuda.Address
	bytes    int64
	shift    uint32
}

func (d *device) NewView(ranks []backend.Device, shift uint32) (backend.View, error) {
	if value := os.Getenv("CUDA_LAUNCH_BLOCKING"); len(ranks) > 1 && value != "" && value != "0" {
		return nil, fmt.Errorf("CUDA_LAUNCH_BLOCKING=%s makes each launch wait for its kernel, "+
			"which waits for ranks that are not launched yet; unset it", value)
	}
	v := &view{bytes: int64(len(ranks)) << shift, shift: shift}
	var alignment int64
	for _, rank := range ranks {
		if gpu := rank.(*device).hardware.Device; !slices.Contains(v.gpus, gpu) {
			v.gpus = append(v.gpus, gpu)
		}
		alignment = max(alignment, rank.Traits().Granularity)
	}
	if err := checkPeerAccess(v.gpus); err != nil {
		return nil, err
	}
	for _, gpu := range v.gpus {
		context, err := gpu.Retain()
		if err != nil {
			return nil, errors.Join(err, v.Close())
		}
		v.contexts = append(v.contexts, context)
	}
	var err error
	if v.base, err = v.contexts[0].Reserve(v.bytes, alignment); err != nil {
		return nil, errors.Join(classify(err), v.Close())
	}
	return v, nil
}

func checkPeerAccess(gpus []*cuda.Device) error {
	for _, from := range gpus {
		for _, to := range gpus {
			if from == to {
				continue
			}
			ok, err := from.CanAccess(to)
			if err != nil {
				return err
			}
			if !ok {
				return fmt.Errorf("%w: cuda:%d (%s) has no peer access to cuda:%d (%s); "+
					"nvidia-smi topo -p2p r shows which pairs do",
					backend.ErrUnavailable, from.Ordinal, from.UUID, to.Ordinal, to.UUID)
			}
		}
	}
	return nil
}

func (v *view) Base() uint64 { return uint64(v.base) }

func (v *view) Map(rank int, offset int64, part backend.Memory) (backend.Mapping, error) {
	m := part.(*memory)
	context := v.contexts[slices.Index(v.gpus, m.device.hardware.Device)]
	address := v.base + cuda.Address(int64(rank)<<v.shift+offset)
	if err := context.Map(address, m.bytes, m.handle, v.gpus); err != nil {
		return nil, classify(err)
	}
	return &mapping{context: context, address: address, bytes: m.bytes}, nil
}

func (v *view) Close() (err error) {
	if v.base != 0 {
		err = v.contexts[0].Unreserve(v.base, v.bytes)
	}
	for _, context := range v.contexts {
		err = errors.Join(err, context.Release())
	}
	return err
}
