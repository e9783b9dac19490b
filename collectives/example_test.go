package collectives_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// Four ranks share one device, each driven by a goroutine of its own.
func Example() {
	ctx := context.Background()
	dev, err := cftdev.Open("auto")
	check(err)
	defer dev.Close()
	comms, err := collectives.NewLocal(ctx, []*cftdev.Device{dev, dev, dev, dev},
		collectives.WithTimeout(5*time.Second), collectives.WithAlgorithm(collectives.Ring))
	check(err)

	const n, k = 4, 1
	var ranks errgroup.Group
	for _, comm := range comms {
		ranks.Go(func() error {
			defer comm.Close()
			x, err := comm.Alloc(ctx, cftdev.Float32, n) // symmetric: every rank makes this call
			check(err)
			y, err := dev.Alloc(cftdev.Float32, n) // plain memory works too
			check(err)
			all, err := dev.Alloc(cftdev.Float32, k*comm.Size())
			check(err)
			part, err := dev.Alloc(cftdev.Float32, n/comm.Size())
			check(err)
			s, err := dev.NewStream()
			check(err)

			r := float32(comm.Rank())
			check(cftdev.Upload(s, x, []float32{r + 1, 10, 20, 30}))
			check(comm.AllReduce(s, y, x, collectives.Sum)) // the destination comes first, as in copy
			check(comm.AllGather(s, all, x.Slice(0, k)))
			check(comm.ReduceScatter(s, part, x, collectives.Avg))
			if err := comm.Wait(ctx, s); err != nil || comm.Rank() != 0 {
				return err
			}
			for _, result := range []cftdev.Buffer{y, all, part} {
				host := make([]float32, result.Len())
				check(cftdev.Download(s, host, result))
				fmt.Println(host)
			}
			return nil
		})
	}
	check(ranks.Wait())
	// Output:
	// [10 40 80 120]
	// [1 2 3 4]
	// [2.5]
}

// One goroutine captures a call for each rank, and replays it on new data.
func Example_graph() {
	ctx := context.Background()
	dev, err := cftdev.Open("auto")
	check(err)
	defer dev.Close()
	comms, err := collectives.NewLocal(ctx, []*cftdev.Device{dev, dev})
	check(err)

	var (
		streams [2]*cftdev.Stream
		buffers [2]cftdev.Buffer
		graphs  [2]*cftdev.Graph
	)
	for rank, comm := range comms {
		streams[rank], err = dev.NewStream()
		check(err)
		buffers[rank], err = comm.Alloc(ctx, cftdev.Int32, 2)
		check(err)
		graphs[rank], err = streams[rank].Capture(func() error {
			return comm.AllReduce(streams[rank], buffers[rank], buffers[rank], collectives.Max)
		})
		check(err)
	}
	for step := range int32(3) {
		for rank, s := range streams {
			check(cftdev.Upload(s, buffers[rank], []int32{step, step * int32(10*rank)}))
			check(graphs[rank].Launch(s))
		}
		for rank, comm := range comms {
			check(comm.Wait(ctx, streams[rank]))
		}
		host := make([]int32, 2)
		check(cftdev.Download(streams[0], host, buffers[0]))
		fmt.Println(host)
	}
	// Output:
	// [0 0]
	// [1 10]
	// [2 20]
}

// Rank 1 never makes its call, and the error names it.
func ExampleError() {
	ctx := context.Background()
	dev, err := cftdev.Open("auto")
	check(err)
	defer dev.Close()
	comms, err := collectives.NewLocal(ctx, []*cftdev.Device{dev, dev}, collectives.WithTimeout(50*time.Millisecond))
	check(err)
	s, err := dev.NewStream()
	check(err)
	x, err := dev.Alloc(cftdev.Float32, 8)
	check(err)

	check(comms[0].AllReduce(s, x, x, collectives.Sum))
	err = comms[0].Wait(ctx, s)
	if failure, ok := errors.AsType[*collectives.Error](err); ok {
		fmt.Println(errors.Is(err, collectives.ErrTimeout), failure.Ranks, failure.Call)
	}
	// Output: true [1] 1
}

// Cancelling Wait stops only the waiting. To stop the work with a context, tie Abort to it.
func ExampleComm_Abort() {
	dev, err := cftdev.Open("auto")
	check(err)
	defer dev.Close()
	comms, err := collectives.NewLocal(context.Background(), []*cftdev.Device{dev, dev})
	check(err)

	job, cancel := context.WithCancelCause(context.Background())
	context.AfterFunc(job, func() { comms[0].Abort(context.Cause(job)) })
	cancel(errors.New("shutting down"))

	<-comms[1].Done()
	fmt.Println(comms[1].Err())
	// Output: rank 1: aborted: rank 0 called Abort: shutting down
}
