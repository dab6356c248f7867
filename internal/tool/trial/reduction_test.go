package trial

import (
	"math"
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
)

func TestCheckSumFindsDamage(t *testing.T) {
	const ranks, values = 8, 2 * sumBlock
	terms := grouptest.Gaussian(1, ranks*values)
	for _, codec := range []string{"none", "bf16", "mx4:16", "rot8"} {
		spec, err := format.Parse(codec)
		if err != nil {
			t.Fatal(err)
		}
		allowed, err := measureTolerance(plan.Fixed(spec), ranks, values, 2)
		if err != nil {
			t.Fatal(err)
		}
		sum := func(terms []float32) []float32 {
			total := make([]float32, values)
			for i, v := range grouptest.RoundTrip(codec, terms) {
				total[i%values] += v
			}
			return grouptest.RoundTrip(codec, total)
		}
		right := sum(terms)
		unwritten := slices.Clone(right)
		unwritten[values-1] = float32(math.NaN())
		for name, c := range map[string]struct {
			got   []float32
			wrong int64
		}{
			"right":          {right, 0},
			"a term missing": {sum(terms[values:]), values},
			"a term twice":   {sum(slices.Concat(terms, terms[:values])), values},
			"blocks swapped": {slices.Concat(right[sumBlock:], right[:sumBlock]), values},
			"one unwritten":  {unwritten, sumBlock},
		} {
			var p Pass
			if p.checkSum(c.got, terms, allowed); p.Wrong != c.wrong {
				t.Errorf("%s, %s: %d wrong values, want %d", codec, name, p.Wrong, c.wrong)
			}
		}
	}
}

func TestARankWithOtherBitsIsWrong(t *testing.T) {
	const ranks, shard = 3, 100
	spec := Spec{Collective: AllReduce, Layout: Shards(ranks, shard), Forward: "none", Steps: 1}
	grouptest.Must(t, ranks, func(g *all2all.Group) error {
		tensors, err := Load(Gaussian{}, spec.Layout, g.Rank())
		if err != nil {
			return err
		}
		r, err := Run(t.Context(), g, Host{g}, spec, tensors)
		if err != nil {
			return err
		}
		var want int64
		if g.Rank() == 2 { // the last bit of a value in rank 0's shard
			tensors.Out[0], want = math.Float32frombits(math.Float32bits(tensors.Out[0])^1), ranks*shard
		}
		var p Pass
		err = p.checkReduction(t.Context(), g, spec, tensors, plan.Fixed{})
		if r.Wrong() != 0 || p.Wrong != want {
			t.Errorf("rank %d: %d wrong values and then %d, want 0 and %d", g.Rank(), r.Wrong(), p.Wrong, want)
		}
		return err
	})
}
