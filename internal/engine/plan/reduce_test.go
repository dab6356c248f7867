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

// forms give each rank of a group a label for its domain. They may change the number of ranks.
var forms = map[string]func(rng *rand.Rand, ranks int) (labels []int){
	"flat": func(_ *rand.Rand, ranks int) []int { return make([]int, ranks) },
	"unequal": func(rng *rand.Rand, ranks int) []int {
		return append(draw(rng, min(ranks, 20)-1+rng.IntN(3), 0, 1, 2, 3), 0, 1, 0)
	},
	"equal": equalDomains,
}

func equalDomains(rng *rand.Rand, _ int) []int {
	labels := slices.Repeat([]int{0, 1, 2, 3}[:2+rng.IntN(3)], 2+rng.IntN(3))
	rng.Shuffle(len(labels), func(i, j int) { labels[i], labels[j] = labels[j], labels[i] })
	return labels
}

// inDomains divides a group by labels. A domain's ranks follow one another, or are interleaved with the others'.
func inDomains(rng *rand.Rand, c plan.Params, labels []int) plan.Params {
	if rng.IntN(2) == 0 {
		slices.Sort(labels)
	}
	c.Ranks, c.Domains, c.Link.Inner = len(labels), plan.NewDomains(labels), rng.IntN(4) > 0
	return c
}

// inAllForms runs trials in one domain, in unequal domains, and in equal ones.
func inAllForms(t *testing.T, f func(t *testing.T, rng *rand.Rand, c plan.Params, codec string)) {
	for name, form := range forms {
		t.Run(name, func(t *testing.T) {
			trials(t, func(rng *rand.Rand, c plan.Params, codec string) {
				f(t, rng, inDomains(rng, c, form(rng, c.Ranks)), codec)
			})
		})
	}
}

// typed draws a call's type, codec, factor and feedback.
func typed(rng *rand.Rand, c plan.Params) plan.Params {
	c.Source = pick(rng, format.Float32, format.BFloat16, format.Float16)
	c.Target, c.Exact = c.Source, format.Exact(c.Source)
	cast := map[format.DType]string{format.Float32: "fp16", format.BFloat16: "bf16", format.Float16: "fp16"}[c.Source]
	c.Policy = plan.Fixed(compress.MustParse(pick(rng, "mx4:16", "mx4:16:stochastic", "rot4", "int8:128", "int8:row", "e4m3fn:32", cast)))
	c.Factor, c.Feedback = pick[float32](rng, 1, 1./3, 1./17), rng.IntN(3) == 0
	return c
}

// sumOf is what an owner makes of the same stretch of every rank's values.
func sumOf(c plan.Params, codec string, all [][]float32, start, length int) []float32 {
	parts := make([][]float32, len(all))
	for rank, values := range all {
		parts[rank] = values[start:][:length]
	}
	if c.Domains.Nested() {
		return grouptest.SumInLevels(codec, parts, c.Domains.Of)
	}
	return grouptest.Sum(codec, parts)
}

func everyones(ranks, values int) [][]float32 {
	all := make([][]float32, ranks)
	for rank := range all {
		all[rank] = grouptest.Gaussian(rank, values)
	}
	return all
}

func total(lengths []int) (values int) {
	for _, length := range lengths {
		values += length
	}
	return values
}

func TestBucketsRoundEachSegmentTwice(t *testing.T) {
	inAllForms(t, func(t *testing.T, rng *rand.Rand, c plan.Params, codec string) {
		if format.Spec(compress.MustParse(codec)).Group() == 0 {
			return // Its scales follow the shards.
		}
		segments := draw(rng, 1+rng.IntN(4), 0, 1, 7, 64, 1000, 9000)
		c.Feedback = rng.IntN(2) == 0
		all, names := everyones(c.Ranks, total(segments)), draw(rng, len(segments), 0, 1, 77)
		var want []float32
		for _, length := range segments {
			want = append(want, grouptest.RoundTrip(codec, sumOf(c, codec, all, len(want), length))...)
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

func TestShardsWithFeatures(t *testing.T) {
	inAllForms(t, func(t *testing.T, rng *rand.Rand, c plan.Params, codec string) {
		counts, widths := draw(rng, c.Ranks, pick(rng, []int{0, 1, 5}, []int{0, 0, 1}, []int{3})...), []int{20, 32, 44}
		if c.Ranks > 25 {
			counts = draw(rng, c.Ranks, 0, 0, 0, 1)
		}
		shards := plan.Rows(counts, 1, 96)
		all := everyones(c.Ranks, shards.Values)
		var sums, gathered []float32
		for len(sums) < shards.Values {
			for _, width := range widths {
				sum := sumOf(c, codec, all, len(sums), width)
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
