// Command recover shows a job that survives the death of a rank. Start it once
// for each rank, kill any of them, and start that one again:
//
//	export WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500
//	RANK=0 ./recover & RANK=1 ./recover & RANK=2 ./recover
//
// The survivors close the failed group and join a new one, which is complete
// when the restarted rank arrives. It gets the training state from them.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"slices"
	"time"

	"github.com/mxcomm/mxcomm"
	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/transport"
)

var (
	steps = flag.Int("steps", 300, "training steps")
	pause = flag.Duration("pause", 100*time.Millisecond, "time that a step takes")
)

// state is the same on every rank after each step.
type state struct {
	Step    int
	Weights []float32
}

func main() {
	flag.Parse()
	ctx := context.Background()
	s := state{Weights: make([]float32, 1024)}
	for failures := 0; ; failures++ {
		err := joinAndTrain(ctx, &s)
		if err == nil {
			break
		}
		// A wrong setting is no transport.Error, and another try would not cure it.
		if _, ok := errors.AsType[*transport.Error](err); !ok || failures == 10 {
			log.Fatal(err)
		}
		fmt.Printf("failed at step %d: %v\n", s.Step, err)
	}
	fmt.Printf("finished %d steps with weight %g\n", s.Step, s.Weights[0])
}

func joinAndTrain(ctx context.Context, s *state) error {
	group, err := mxcomm.Join(ctx, mxcomm.Config{})
	if err != nil {
		return err
	}
	defer group.Close()
	if err := catchUp(ctx, group, s); err != nil {
		return err
	}
	fmt.Printf("rank %d starts at step %d\n", group.Rank(), s.Step)

	gradient := slices.Repeat([]float32{1}, len(s.Weights))
	mean := make([]float32, len(s.Weights))
	for ; s.Step < *steps; s.Step++ {
		time.Sleep(*pause)
		// A failed call leaves its destination undefined, so the weights change
		// only after it has succeeded.
		if err := group.AllReduce(ctx, mean, gradient, all2all.WithMean()); err != nil {
			return err
		}
		for i := range s.Weights {
			s.Weights[i] -= 0.5 * mean[i]
		}
	}
	return nil
}

// catchUp takes the state of the rank that got furthest. Even survivors can be a
// step apart. A real job would share only the step, and load that checkpoint.
func catchUp(ctx context.Context, group *all2all.Group, s *state) error {
	mine, err := json.Marshal(s)
	if err != nil {
		return err
	}
	all, err := group.Share(ctx, mine)
	if err != nil {
		return err
	}
	for _, theirs := range all {
		var other state
		if err := json.Unmarshal(theirs, &other); err != nil {
			return err
		}
		if other.Step > s.Step {
			*s = other
		}
	}
	return nil
}
