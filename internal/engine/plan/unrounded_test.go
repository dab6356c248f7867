package plan_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpucodec"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
)

// drawUnrounded picks some of the lengths, which repeat until they fill so many values.
func drawUnrounded(rng *rand.Rand, lengths []int, values int) (ranges []plan.Range, exact []bool) {
	chosen := draw(rng, len(lengths), 0, 0, 1)
	chosen[rng.IntN(len(chosen))] = 1
	for i := 0; len(exact) < values; i = (i + 1) % len(lengths) {
		if chosen[i] == 1 {
			ranges = append(ranges, plan.Range{Start: len(exact), End: len(exact) + lengths[i]})
		}
		exact = append(exact, slices.Repeat([]bool{chosen[i] == 1}, lengths[i])...)
	}
	return ranges, exact
}

// checkMixed compares one call that has unrounded ranges with two that have none: the
// same call, and one with the codec none. Those two always run on the host. The
// ranks' results, one after another, repeat the pattern of exact.
func checkMixed(t *testing.T, gpu *gpucodec.Device, c plan.Params, exact []bool, f call) {
	t.Helper()
	rounded := c
	rounded.Unrounded = nil
	none := rounded
	none.Policy, none.Feedback = plan.Fixed{}, false
	want, unrounded := slices.Concat(simulate(t, rounded, f)...), slices.Concat(simulate(t, none, f)...)
	for i := range want {
		if exact[i%len(exact)] {
			want[i] = unrounded[i]
		}
	}
	if gpu != nil {
		c.Scratch = gpukernel.ScratchBytes
	}
	grouptest.Equal(t, fmt.Sprintf("%v from %v", c.Policy, c.Source), slices.Concat(simulateOn(t, gpu, c, f)...), want)
}

// mixedTrials runs a bucket, a reduce-scatter and an all-gather of rounded and exact parameters, in every form.
func mixedTrials(t *testing.T, gpu *gpucodec.Device, seeds uint64, chunks ...int) {
	for name, form := range forms {
		for seed := range seeds {
			rng := rand.New(rand.NewPCG(seed, uint64(len(name))))
			link := plan.Link{MinChunk: pick(rng, chunks...), Lag: 1 + rng.IntN(2), Ahead: rng.IntN(2), Collectives: rng.IntN(3) > 0}
			c := inDomains(rng, typed(rng, plan.Params{Link: link}), form(rng, pick(rng, 1, 2, 3, 5)))
			var exact []bool

			segments := draw(rng, 2+rng.IntN(4), 1, 7, 128, 1000, 5000)
			all := everyones(c.Ranks, total(segments))
			c.Unrounded, exact = drawUnrounded(rng, segments, total(segments))
			checkMixed(t, gpu, c, exact, func(c plan.Params) (*plan.Plan, []float32) { return plan.Bucket(c, segments, segments), all[c.Rank] })

			widths := []int{512, 7, 500, 128, 1}
			shards := plan.Rows(append(draw(rng, c.Ranks-1, pick(rng, []int{1}, []int{0, 1, 2})...), 1), 1, total(widths))
			all = everyones(c.Ranks, shards.Values)
			c.Unrounded, exact = drawUnrounded(rng, widths, shards.Values)
			checkMixed(t, gpu, c, exact, func(c plan.Params) (*plan.Plan, []float32) { return plan.ReduceScatter(c, shards, widths), all[c.Rank] })
			checkMixed(t, gpu, c, exact, func(c plan.Params) (*plan.Plan, []float32) {
				return plan.AllGather(c, shards, widths), all[c.Rank][:shards.Count(c.Rank)]
			})
			if t.Failed() {
				t.Fatalf("%s, seed %d: %+v", name, seed, c)
			}
		}
	}
}

func TestUnroundedPiecesGetTheBitsOfAnExactCall(t *testing.T) {
	mixedTrials(t, nil, 20, 100, 1000, 1<<20)
}

func TestUnroundedPiecesOnAGPU(t *testing.T) {
	drivertest.Use(t)
	mixedTrials(t, drivertest.Open(t, gpucodec.Open, "cuda"), 5, 4000, 1<<20)
}

func TestUnroundedPiecesAddNoRoundAndOneOp(t *testing.T) {
	for _, domains := range []*plan.Domains{nil, onHosts(4).Domains} {
		c := onHosts(4)
		c.Rank, c.Domains = 13, domains
		segments, norms := layer(1<<16, 256, 1)
		widths, shardNorms := layer(1<<11, 8, c.Ranks)
		shards := plan.Rows(slices.Repeat([]int{1}, c.Ranks), 1, total(widths))
		for name, test := range map[string]struct {
			plan      func(plan.Params) *plan.Plan
			unrounded []plan.Range
			exact     int // values of the source
		}{
			"bucket":         {func(c plan.Params) *plan.Plan { return plan.Bucket(c, segments, segments) }, norms, 12 * 256},
			"reduce-scatter": {func(c plan.Params) *plan.Plan { return plan.ReduceScatter(c, shards, widths) }, shardNorms, 12 * 256},
			"all-gather":     {func(c plan.Params) *plan.Plan { return plan.AllGather(c, shards, widths) }, shardNorms[13*12:][:5], 5 * 8},
		} {
			mixed := c
			mixed.Unrounded = test.unrounded
			p, plain := test.plan(mixed), test.plan(c)
			if len(p.Steps) != len(plain.Steps) || p.Bytes > plain.Bytes*103/100 || !p.Encodes || p.Codec != plain.Codec {
				t.Errorf("%s has %d steps and %d bytes of %v, against %d and %d", name, len(p.Steps), p.Bytes, p.Codec, len(plain.Steps), plain.Bytes)
			}
			for _, step := range p.Steps {
				if len(step.Ops) > 2 || len(step.Ops) == 2 && step.Ops[0].Codec == step.Ops[1].Codec {
					t.Errorf("%s has a step of %d ops, the first two in %v and %v", name, len(step.Ops), step.Ops[0].Codec, step.Ops[1].Codec)
				}
			}
			if exact := unroundedValues(p, c.Ranks); exact != test.exact {
				t.Errorf("%s calls %d values of its source unrounded, not %d", name, exact, test.exact)
			}
		}
	}
}

func unroundedValues(p *plan.Plan, ranks int) (values int) {
	for rank := range ranks {
		for _, piece := range p.Send.Of(rank) {
			if p.IsUnrounded(piece) {
				values += piece.Rows * piece.Cols
			}
		}
	}
	return values
}

// A flat all-gather pads every shard to the largest, so the exact values must not fall to a few owners' shards.
func TestALargeUnroundedSegmentLeavesShardsEven(t *testing.T) {
	c := onHosts(1)
	c.Unrounded = []plan.Range{{Start: 0, End: 1 << 20}}
	encoded := 2<<20 + format.Spec(c.Policy.(plan.Fixed)).Size(1, 1<<20)
	if p := plan.Bucket(c, []int{1 << 20, 1 << 20}, nil); p.Bytes > 2*encoded {
		t.Errorf("a rank sends %d bytes of a bucket that encodes to %d", p.Bytes, encoded)
	}
}

func TestACallWithNothingRoundedDoesNotEncode(t *testing.T) {
	c := onHosts(2)
	c.Unrounded = []plan.Range{{Start: 0, End: 1000}, {Start: 1000, End: 5000}}
	if p := plan.Bucket(c, []int{1000, 4000}, nil); p.Encodes || p.Codec != c.Exact {
		t.Errorf("Encodes is %v, with the codec %v", p.Encodes, p.Codec)
	}
}

func TestOtherUnroundedRangesUpsetTheBalance(t *testing.T) {
	var total uint64
	c := onHosts(1)
	for c.Rank = range c.Ranks {
		// Both ranges cut the pieces at the same place.
		if c.Unrounded = []plan.Range{{Start: 0, End: 64}}; c.Rank == 3 {
			c.Unrounded = []plan.Range{{Start: 64, End: 128}}
		}
		total += plan.AllGather(c, plan.Rows(slices.Repeat([]int{1}, c.Ranks), 1, 128), []int{64, 64}).Balance
	}
	if total == 0 {
		t.Error("rank 3 keeps other values exact, unnoticed")
	}
}
