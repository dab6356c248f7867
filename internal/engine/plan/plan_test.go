package plan_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
)

var codecs = []string{"mx4:8", "mx4:16", "int8:row", "e4m3fn:32", "rot4", "bf16", "none"}

func pick[T any](rng *rand.Rand, choices ...T) T { return choices[rng.IntN(len(choices))] }

func draw(rng *rand.Rand, n int, choices ...int) []int {
	values := make([]int, n)
	for i := range values {
		values[i] = pick(rng, choices...)
	}
	return values
}

// trials runs f on groups of many sizes, with links whose chunks are a few groups long.
func trials(t *testing.T, f func(rng *rand.Rand, c plan.Params, codec string)) {
	for seed, ranks := range append(slices.Repeat([]int{1, 2, 3, 5}, 25), 256, 256) {
		rng := rand.New(rand.NewPCG(uint64(seed), 0))
		codec := pick(rng, codecs...)
		link := plan.Link{MinChunk: pick(rng, 20, 100, 1000, 1<<20), Lag: 1 + rng.IntN(3), Ahead: rng.IntN(3), Collectives: seed%2 == seed/4%2}
		f(rng, plan.Params{Ranks: ranks, Link: link, Policy: plan.Fixed(compress.MustParse(codec)), Factor: 1}, codec)
		if t.Failed() {
			t.Fatalf("seed %d: %d ranks, %s, %+v", seed, ranks, codec, link)
		}
	}
}

func rows(codec string, values []float32, cols int) (out []float32) {
	for row := range slices.Chunk(values, max(cols, 1)) {
		out = append(out, grouptest.RoundTrip(codec, row)...)
	}
	return out
}

func TestExchangeWithPrivateSplits(t *testing.T) {
	trials(t, func(rng *rand.Rand, c plan.Params, codec string) {
		cols, hot := pick(rng, 1, 12, 40), rng.IntN(2*c.Ranks)
		splits, sent := make([][]int, c.Ranks), make([][][]float32, c.Ranks)
		for from := range splits {
			splits[from] = draw(rng, c.Ranks, 0, 0, 1, 3)
			if hot < c.Ranks {
				splits[from][hot] = rng.IntN(30)
			}
			for to, count := range splits[from] {
				sent[from] = append(sent[from], grouptest.Gaussian(from*1000+to, count*cols))
			}
		}
		got := simulate(t, c, func(c plan.Params) (*plan.Plan, []float32) {
			var counts []int
			for _, row := range splits {
				counts = append(counts, row[c.Rank])
			}
			return plan.Exchange(c, plan.Rows(splits[c.Rank], 1, cols), plan.Rows(counts, 1, cols)), slices.Concat(sent[c.Rank]...)
		})
		for to := range got {
			var want []float32
			for from := range sent {
				want = append(want, rows(codec, sent[from][to], cols)...)
			}
			grouptest.Equal(t, fmt.Sprint("rank ", to), got[to], want)
		}
	})
}

func TestPooled(t *testing.T) {
	trials(t, func(rng *rand.Rand, c plan.Params, codec string) {
		l := grouptest.Layout(rng, c.Ranks, false)
		if c.Ranks > 5 {
			l.Batch, l.Dims = draw(rng, c.Ranks, 0, 1, 2), draw(rng, c.Ranks, 0, 8, 12)
		}
		m := grouptest.NewMatrix(1, l)
		forward := simulate(t, c, func(c plan.Params) (*plan.Plan, []float32) {
			owned, joined := plan.Rows(l.Batch, 1, l.Dims[c.Rank]), plan.Columns(l.Dims, l.Batch[c.Rank])
			return plan.Pooled(c, owned, joined, l.Batch, l.Dims), m.Columns(c.Rank, "none")
		})
		backward := simulate(t, c, func(c plan.Params) (*plan.Plan, []float32) {
			owned, joined := plan.Rows(l.Batch, 1, l.Dims[c.Rank]), plan.Columns(l.Dims, l.Batch[c.Rank])
			return plan.Pooled(c, joined, owned, l.Batch, l.Dims), m.Rows(c.Rank, "none")
		})
		for rank := range c.Ranks {
			grouptest.Equal(t, "forward", forward[rank], m.Rows(rank, codec))
			grouptest.Equal(t, "backward", backward[rank], m.Columns(rank, codec))
		}
	})
}

func TestTheWorkspaceDoesNotGrowWithTheTensor(t *testing.T) {
	link := plan.Link{RoundBytes: 32 << 20, MaxChunk: 32 << 20, Lag: 1, Collectives: true}
	c := plan.Params{Rank: 3, Ranks: 72, Link: link, Policy: plan.Fixed(compress.MustParse("mx4:16")), Factor: 1}
	for _, values := range []int{1 << 30, 1 << 34} {
		splits := plan.Rows(slices.Repeat([]int{values / 72 / 7168}, 72), 1, 7168)
		for _, p := range []*plan.Plan{plan.AllReduce(c, values), plan.Exchange(c, splits, splits)} {
			if p.Workspace > 6*link.RoundBytes {
				t.Errorf("%d values need %d bytes", values, p.Workspace)
			}
		}
	}
}

// A launch on a GPU takes a limited number of pieces.
func TestEqualShardsAndAdjacentSplitsAreOnePiece(t *testing.T) {
	link := plan.Link{RoundBytes: 32 << 20, MaxChunk: 32 << 20, Lag: 1, Collectives: true}
	c := plan.Params{Ranks: 256, Link: link, Policy: plan.Fixed(compress.MustParse("mx4:16")), Factor: 1}
	splits := plan.Rows(draw(rand.New(rand.NewPCG(1, 1)), 256, 0, 1, 4, 9), 1, 7168)
	for _, p := range []*plan.Plan{plan.AllReduce(c, 1<<28), plan.AllReduce(c, 25<<19+3), plan.Exchange(c, splits, splits)} {
		for _, step := range p.Steps {
			if len(step.Ops) != 1 || len(step.Ops[0].Pieces) > 2 {
				t.Fatalf("a step has %d ops, the first of %d pieces", len(step.Ops), len(step.Ops[0].Pieces))
			}
		}
	}
}

func TestOneWrongSplitUpsetsTheBalance(t *testing.T) {
	for wrong := range 9 {
		var total uint64
		for rank := range 3 {
			expected := []int{2, 2, 2}
			if rank == wrong/3 {
				expected[wrong%3] = 1
			}
			c := plan.Params{Rank: rank, Ranks: 3, Link: plan.Link{MinChunk: 1000, Lag: 1}, Policy: plan.Fixed{}}
			p := plan.Exchange(c, plan.Rows([]int{2, 2, 2}, 1, 200), plan.Rows(expected, 1, 200))
			// The first encode comes before the verdict.
			if op := p.Steps[0].Ops[0]; op.Encoded.At+op.Encoded.Bytes > p.Workspace {
				t.Errorf("rank %d encodes past its workspace", rank)
			}
			total += p.Balance
		}
		if total == 0 {
			t.Errorf("rank %d expects too little from rank %d, unnoticed", wrong/3, wrong%3)
		}
	}
}
