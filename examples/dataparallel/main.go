// Dataparallel trains a linear model, each rank on its own samples, and averages
// the gradients with a 4-bit all-reduce and error feedback. Start it once for
// each rank, as examples/multinode, or on one machine:
//
//	go build -o build/ ./examples/dataparallel
//	go run ./cmd/mxcomm lab --hosts 2 -- build/dataparallel
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"

	"github.com/mxcomm/mxcomm"
	"github.com/mxcomm/mxcomm/all2all"
)

const (
	inputs, outputs = 128, 64
	batch, steps    = 32, 300
	learningRate    = 0.05
	noise           = 0.1 // in the targets, so the best loss is its square
)

var codec = flag.String("codec", "mx4:16", "codec of the gradients; none is float32")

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

	truth := gaussian(rand.New(rand.NewPCG(0, 0)), outputs*inputs)
	samples := rand.New(rand.NewPCG(1, uint64(group.Rank())))
	weights, grads := make([]float32, len(truth)), make([]float32, len(truth))

	var feedback all2all.Feedback
	options := []all2all.Option{all2all.WithCodec(*codec), all2all.WithMean(), all2all.WithFeedback(&feedback, "weights")}
	for step := range steps {
		loss := gradient(grads, weights, truth, samples)
		// Every rank gets the same bits, so the weights never drift apart.
		if err := group.AllReduce(ctx, grads, grads, options...); err != nil {
			return err
		}
		for i, g := range grads {
			weights[i] -= learningRate * g
		}
		if group.Rank() == 0 && (step == 0 || step%50 == 49) {
			fmt.Printf("step %d: loss %.4f\n", step+1, loss)
		}
	}
	if group.Rank() == 0 {
		fmt.Println(group.Stats())
	}
	return nil
}

// gradient draws a batch, fills grads, and returns the mean squared error.
func gradient(grads, weights, truth []float32, rng *rand.Rand) (loss float32) {
	clear(grads)
	for range batch {
		x := gaussian(rng, inputs)
		for row := 0; row < len(weights); row += inputs {
			miss := noise * float32(rng.NormFloat64())
			for i, v := range x {
				miss += (weights[row+i] - truth[row+i]) * v
			}
			for i, v := range x {
				grads[row+i] += miss * v / batch
			}
			loss += miss * miss / (batch * outputs)
		}
	}
	return loss
}

func gaussian(rng *rand.Rand, n int) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = float32(rng.NormFloat64())
	}
	return values
}
