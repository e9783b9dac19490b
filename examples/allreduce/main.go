// Allreduce sums a vector over four ranks. They share the first GPU, or the CPU if there is none.
//
//	go run ./examples/allreduce
package main

import (
	"context"
	"errors"
	"fmt"
	"log"

	"golang.org/x/sync/errgroup"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) (err error) {
	dev, err := cftdev.Open("auto")
	if err != nil {
		return err
	}
	// Closing the device also frees its communicators, streams and buffers.
	defer func() { err = errors.Join(err, dev.Close()) }()
	log.Printf("running on %s: %s", dev.Info().ID, dev.Info().Reason)

	// One entry per rank. To use several GPUs, open "cuda:0", "cuda:1" and so on.
	comms, err := collectives.NewLocal(ctx, []*cftdev.Device{dev, dev, dev, dev})
	if err != nil {
		return err
	}
	vectors := make([][]float32, len(comms))
	var ranks errgroup.Group
	for rank, comm := range comms {
		vectors[rank] = []float32{1, float32(rank), float32(rank * rank)}
		ranks.Go(func() error {
			err := sum(ctx, comm, vectors[rank])
			if err != nil {
				comm.Abort(err) // Otherwise the other ranks wait until they time out.
			}
			return err
		})
	}
	if err := ranks.Wait(); err != nil {
		return err
	}
	for rank, vector := range vectors {
		fmt.Printf("rank %d: %v\n", rank, vector)
	}
	return nil
}

// sum replaces vector with its sum over all ranks.
func sum(ctx context.Context, comm *collectives.Comm, vector []float32) error {
	stream, err := comm.Device().NewStream()
	if err != nil {
		return err
	}
	x, err := comm.Alloc(ctx, cftdev.Float32, len(vector))
	if err != nil {
		return err
	}
	if err := cftdev.Upload(stream, x, vector); err != nil {
		return err
	}
	// This only enqueues. Wait says whether the result is valid.
	if err := comm.AllReduce(stream, x, x, collectives.Sum); err != nil {
		return err
	}
	if err := comm.Wait(ctx, stream); err != nil {
		return err
	}
	return cftdev.Download(stream, vector, x)
}
