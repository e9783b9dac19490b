package multinode

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"os"
	"slices"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/sys/cuda"
	"github.com/weft-gpu/weft/internal/sys/nccl"
)

// More CTAs than this add nothing to a network's bandwidth.
const maxNetCTAs = 16

// Message is memory that goes to a rank, which may be this one, or comes from it.
type Message struct {
	Peer  int
	At    device.Ptr
	Bytes int64
}

// Net moves bytes between any two ranks, in stream order. It need check nothing: if ranks disagree or one
// aborts, its work may hang until Abort, or end with anything at all in the memory that was to receive.
type Net interface {
	// Exchange queues sends and receives that run side by side. Those between two ranks pair up in order.
	Exchange(ctx context.Context, s *device.Stream, sends, receives []Message) error
	// AllGather queues a gather of so many bytes from every rank.
	AllGather(ctx context.Context, s *device.Stream, dst, src device.Ptr, bytes int64) error
	// Err returns a failure of queued work. Like Abort, it never blocks and may be called at any time.
	Err() error
	// Abort ends all work, queued or to come.
	Abort()
	// Ended is closed after Abort, once nothing of the net's can run, not even in a replay.
	Ended() <-chan struct{}
}

// NetConfig is what a rank needs to join a Net.
type NetConfig struct {
	Device      *device.Device
	Rank, Ranks int
	// CTAs is the most that the net's kernels may use.
	CTAs int
	// SharedGPU says that some of the ranks are on one GPU.
	SharedGPU bool
	// Share returns what rank 0 passed, once every rank has called it.
	Share func(own []byte) ([]byte, error)
}

// Dial joins a Net, together with every other rank.
type Dial func(ctx context.Context, config NetConfig) (Net, error)

// DialNCCL opens libnccl, and joins one communicator of all the ranks.
func DialNCCL(ctx context.Context, config NetConfig) (Net, error) {
	if !config.Device.Info().GPU {
		return nil, fmt.Errorf("%w: only NCCL crosses between domains, and it needs GPUs: keep cpu ranks on one host, "+
			"without WithDomainSize", device.ErrUnavailable)
	}
	library, err := loadNCCL(config.SharedGPU)
	if err != nil {
		return nil, err
	}
	gpu, err := retainGPU(config.Device.Info().ID)
	if err != nil {
		return nil, err
	}
	place := nccl.Seat{Rank: config.Rank, Ranks: config.Ranks, NoClusters: config.SharedGPU, Within: gpu.Within}
	// NCCL rounds its channels for sends and receives up to a power of two.
	place.CTAs = 1 << (bits.Len(uint(min(config.CTAs, maxNetCTAs))) - 1)
	if config.Rank == 0 {
		err = gpu.Within(func() (err error) {
			place.ID, err = library.NewID()
			return err
		})
	}
	var id []byte
	if err == nil {
		id, err = config.Share(place.ID.Bytes())
	}
	if err != nil {
		return nil, errors.Join(err, gpu.Release())
	}
	copy(place.ID.Bytes(), id)
	net, err := library.NewCarrier(ctx, place)
	go func() {
		<-net.Ended()
		_ = gpu.Release() // No caller is left to take the error.
	}()
	if err != nil {
		return nil, err
	}
	return ncclNet{net}, nil
}

func loadNCCL(sharedGPU bool) (*nccl.Library, error) {
	library, err := nccl.Load("")
	if err == nil && sharedGPU {
		if err = library.CheckSharedGPU(); err == nil && os.Getenv("NCCL_MULTI_RANK_GPU_ENABLE") != "1" {
			err = errors.New("ranks share a GPU, which NCCL allows only with NCCL_MULTI_RANK_GPU_ENABLE=1")
		}
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", device.ErrUnavailable, err)
	}
	return library, nil
}

// retainGPU takes a reference of its own to a device's context, since an abort may outlast the device.
func retainGPU(id string) (*cuda.Context, error) {
	driver, err := cuda.Load()
	if err != nil {
		return nil, err
	}
	gpus, err := driver.Devices()
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(gpus, func(gpu *cuda.Device) bool { return "cuda:"+gpu.UUID == id })
	if i < 0 {
		return nil, fmt.Errorf("the driver no longer lists %s", id)
	}
	return gpus[i].Retain()
}

type ncclNet struct{ *nccl.Carrier }

func (c ncclNet) Exchange(ctx context.Context, s *device.Stream, sends, receives []Message) error {
	convert := func(messages []Message) []nccl.Message {
		converted := make([]nccl.Message, len(messages))
		for i, m := range messages {
			converted[i] = nccl.Message{Peer: m.Peer, At: nccl.Ptr(m.At), Bytes: int(m.Bytes)}
		}
		return converted
	}
	return c.Carrier.Exchange(ctx, nccl.Stream(s.OwnHandle()), convert(sends), convert(receives))
}

func (c ncclNet) AllGather(ctx context.Context, s *device.Stream, dst, src device.Ptr, bytes int64) error {
	return c.Carrier.AllGather(ctx, nccl.Stream(s.OwnHandle()), nccl.Ptr(dst), nccl.Ptr(src), int(bytes))
}
