// Multinode exchanges embeddings between hosts. Start it once on each:
//
//	export WORLD_SIZE=2 MASTER_ADDR=host0 MASTER_PORT=29500 MXCOMM_SECRET=...
//	RANK=0 go run ./examples/multinode    # on host0
//	RANK=1 go run ./examples/multinode    # on host1
//
// To try it on one machine, "mxcomm lab" makes the hosts and sets the variables.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"slices"

	"github.com/mxcomm/mxcomm"
	"github.com/mxcomm/mxcomm/all2all"
)

var (
	batch = flag.Int("batch", 4096, "samples of each rank")
	dims  = flag.Int("dims", 1024, "embedding columns of each rank")
	steps = flag.Int("steps", 10, "training steps")
)

func main() {
	flag.Parse()
	if err := train(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func train(ctx context.Context) error {
	group, err := mxcomm.Join(ctx, mxcomm.Config{})
	if err != nil {
		return err
	}
	defer group.Close()

	ranks := group.Size()
	pooled, err := group.Pooled(all2all.Layout{
		Batch: slices.Repeat([]int{*batch}, ranks),
		Dims:  slices.Repeat([]int{*dims}, ranks),
	})
	if err != nil {
		return err
	}

	// This rank looks up its columns for everyone's samples, and gets back all
	// columns for its own. With an even layout the two have the same length.
	values := ranks * *batch * *dims
	embeddings, grads := make([]float32, values), make([]float32, values)
	features := make([]float32, values)
	for i := range embeddings {
		embeddings[i] = float32(rand.NormFloat64())
	}

	for range *steps {
		if err := pooled.Forward(ctx, features, embeddings); err != nil {
			return err
		}
		// A model would run here. The gradient of |features|^2 / 2 is features.
		if err := pooled.Backward(ctx, grads, features); err != nil {
			return err
		}
	}

	// After a barrier, all that this rank sent has been written and counted.
	if err := group.Barrier(ctx); err != nil {
		return err
	}
	stats := group.Stats()
	fmt.Printf("rank %d: %v (%d wire bytes)\n", group.Rank(), stats, stats.WireBytes)
	return nil
}
