package plan_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
)

// divided runs f on groups in unequal domains, whose ranks follow one another or are interleaved.
func divided(t *testing.T, f func(rng *rand.Rand, c plan.Params, codec string, sum func([][]float32) []float32)) {
	trials(t, func(rng *rand.Rand, c plan.Params, codec string) {
		c.Ranks = min(c.Ranks, 20) + 2 + rng.IntN(3)
		labels := append(draw(rng, c.Ranks-3, 0, 1, 2, 3), 0, 1, 0)
		if rng.IntN(2) == 0 {
			slices.Sort(labels)
		}
		c.Domains = plan.NewDomains(labels)
		f(rng, c, codec, func(parts [][]float32) []float32 { return grouptest.SumInLevels(codec, parts, c.Domains.Of) })
	})
}

func TestBucketsInTwoLevels(t *testing.T) {
	divided(t, func(rng *rand.Rand, c plan.Params, codec string, sum func([][]float32) []float32) {
		if format.Spec(compress.MustParse(codec)).Group() == 0 {
			return // Its scales follow the shards.
		}
		segments, values := draw(rng, 1+rng.IntN(4), 0, 1, 7, 64, 1000, 9000), 0
		for _, length := range segments {
			values += length
		}
		c.Feedback = rng.IntN(2) == 0
		all, names := everyones(c.Ranks, values), draw(rng, len(segments), 0, 1, 77)
		var want []float32
		for _, length := range segments {
			want = append(want, grouptest.RoundTrip(codec, across(all, len(want), length, sum))...)
		}
		got := simulate(t, c, func(c plan.Params) (*plan.Plan, []float32) { return plan.Bucket(c, segments, names), all[c.Rank] })
		for rank := range got {
			if c.Feedback { // The owner's own error joins the sum.
				grouptest.Equal(t, "between ranks", got[rank], got[0])
				closeTo(t, got[rank], want, 0.25)
			} else {
				grouptest.Equal(t, "sum", got[rank], want)
			}
		}
	})
}

func TestShardsInTwoLevels(t *testing.T) {
	divided(t, func(rng *rand.Rand, c plan.Params, codec string, sum func([][]float32) []float32) {
		counts, widths := draw(rng, c.Ranks, 0, 1, 5), []int{20, 32, 44}
		shards := plan.Rows(counts, 1, 96)
		all := everyones(c.Ranks, shards.Values)
		var sums, gathered []float32
		for len(sums) < shards.Values {
			for _, width := range widths {
				sum := across(all, len(sums), width, sum)
				sums, gathered = append(sums, sum...), append(gathered, grouptest.RoundTrip(codec, sum)...)
			}
		}
		got := simulate(t, c, func(c plan.Params) (*plan.Plan, []float32) { return plan.ReduceScatter(c, shards, widths), all[c.Rank] })
		grouptest.Equal(t, "reduce-scatter", slices.Concat(got...), sums)
		for _, whole := range simulate(t, c, func(c plan.Params) (*plan.Plan, []float32) { return plan.AllGather(c, shards, widths), got[c.Rank] }) {
			grouptest.Equal(t, "all-gather", whole, gathered)
		}
	})
}

func TestOtherDomainsUpsetTheBalance(t *testing.T) {
	var total uint64
	for rank, labels := range [][]int{{0, 0, 1, 1}, {0, 0, 1, 1}, {0, 0, 1, 1}, {0, 1, 1, 1}} {
		c := plan.Params{Rank: rank, Ranks: 4, Domains: plan.NewDomains(labels), Link: plan.Link{MinChunk: 1000, Lag: 1}, Policy: plan.Fixed{}}
		total += plan.AllReduce(c, 100).Balance
	}
	if total == 0 {
		t.Error("rank 3 has other domains, unnoticed")
	}
}
