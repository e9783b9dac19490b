// Mesh trains a small network on a 2 x 2 mesh of ranks, and checks that its loss is that of one rank. The layers are
// a pipeline of two stages, and each stage's weights and rows are sharded over two ranks. See docs/training.md.
//
//	go run ./examples/mesh
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math"

	"golang.org/x/sync/errgroup"

	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/examples/internal/lm"
)

const steps = 40

func main() {
	alone, aloneErr := train(context.Background(), "auto", 1, 1)
	mesh, meshErr := train(context.Background(), "auto", 2, 2)
	if err := errors.Join(aloneErr, meshErr); err != nil {
		log.Fatal(err)
	}
	for step := range steps {
		if step%10 == 0 || step == steps-1 {
			fmt.Printf("step %2d: loss %.5f on the mesh, %.5f on one rank\n", step+1, mesh[step], alone[step])
		}
		if !(math.Abs(float64(mesh[step]-alone[step])) < 1e-5) {
			log.Fatalf("step %d: the losses are %v and %v", step+1, mesh[step], alone[step])
		}
	}
}

// train returns the loss of each step, on a mesh of stages x shards.
func train(ctx context.Context, device string, stages, shards int) ([]float32, error) {
	losses := make([][]float32, stages*shards)
	err := lm.WithRanks(ctx, device, stages*shards, func(comms []*collectives.Comm) error {
		var ranks errgroup.Group
		for i, world := range comms {
			ranks.Go(func() error {
				r, err := newRank(ctx, world, i/shards, i%shards)
				if err == nil {
					losses[i], err = r.train(ctx)
				}
				if err != nil {
					r.abort(err) // Otherwise the other ranks wait until they time out.
				}
				return err
			})
		}
		return ranks.Wait()
	})
	return losses[0], err
}
