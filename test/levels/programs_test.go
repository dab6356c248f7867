//go:build linux

// Package levels tests reductions in two levels, with real processes.
package levels

import (
	"context"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm"
	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
	"github.com/mxcomm/mxcomm/test/internal/ranks"
)

func TestMain(m *testing.M) {
	ranks.Main(m, map[string]func() error{"directed": directed, "endless": endless})
}

const codec = "mx4:16"

// order is a collective on a tensor of so many values, which is called so often.
type order struct {
	Collective    string
	Values, Calls int
}

// carryOut fills the ranks' tensors with 1 and 2 in turn. In these tests the codec
// keeps every sum of those exactly, so the result is known.
func (o order) carryOut(g *all2all.Group) error {
	ctx, with := context.Background(), all2all.WithCodec(codec)
	value := func(rank int) float32 { return float32(1 + rank%2) }
	var sum float32
	for rank := range g.Size() {
		sum += value(rank)
	}
	src, dst, shard := slices.Repeat([]float32{value(g.Rank())}, o.Values), grouptest.Poison(o.Values), o.Values/g.Size()
	call, want := g.AllReduce, func(int) float32 { return sum }
	switch o.Collective {
	case "reduce-scatter":
		call, dst = g.ReduceScatter, dst[:shard]
	case "all-gather":
		call, src, want = g.AllGather, src[:shard], func(i int) float32 { return value(i / shard) }
	}
	for range o.Calls {
		if err := call(ctx, dst, src, with); err != nil {
			return err
		}
	}
	for i, got := range dst {
		if math.Float32bits(got) != math.Float32bits(want(i)) {
			return fmt.Errorf("WRONG RESULT: value %d of %s is %v, want %v", i, o.Collective, got, want(i))
		}
	}
	return nil
}

// directed carries out the test's orders until an empty one, and reports its
// statistics whenever it is idle.
func directed() error {
	g, err := mxcomm.Join(context.Background(), mxcomm.Config{JoinTimeout: ranks.Hang})
	if err != nil {
		return err
	}
	defer g.Close()
	for {
		if err := g.Barrier(context.Background()); err != nil {
			return err
		}
		ranks.Report("idle", g.Stats())
		var o order
		if ranks.Await(&o); o.Calls == 0 {
			return nil
		}
		if err := o.carryOut(g); err != nil {
			return err
		}
	}
}

// endless all-reduces until the group fails, or for far longer than a test takes.
func endless() error {
	g, err := mxcomm.Join(context.Background(), mxcomm.Config{JoinTimeout: ranks.Hang})
	if err != nil {
		return err
	}
	defer g.Close()
	for step := range 100_000 {
		// Small tensors of one chunk, and large ones of several.
		if err := (order{"all-reduce", 1000 << (step % 11), 1}).carryOut(g); err != nil {
			return err
		}
		if step == 0 {
			ranks.Report("running", g.Domains())
		}
	}
	return nil
}
