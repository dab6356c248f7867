package all2all_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
)

func inputs(size, n int) [][]float32 {
	all := make([][]float32, size)
	for rank := range all {
		all[rank] = grouptest.Gaussian(rank, n)
	}
	return all
}

// Shards end between groups, so the result is that of whole tensors.
func TestAllReduceRoundsTwice(t *testing.T) {
	for size := 1; size <= 8; size++ {
		lengths := []int{0, 1, 7, 16, 17, 100, 1000 + size}
		if size == 3 {
			lengths = append(lengths, 1_500_007)
		}
		for i, n := range lengths {
			all, codec := inputs(size, n), []string{"mx4:16", "mx4:8", "e4m3fn:32", "bf16"}[(i+size)%4]
			used := codec
			if compress.MustParse(codec).Size(1, n) >= 4*n {
				used = "none" // Encoding would not shrink it.
			}
			sum := grouptest.Sum(used, all)
			want, wantMean := grouptest.RoundTrip(used, sum), grouptest.RoundTrip(used, grouptest.Scaled(sum, 1/float32(size)))
			grouptest.Must(t, size, func(g *all2all.Group) error {
				what := fmt.Sprintf("%d values on %d ranks, %s", n, size, codec)
				dst := grouptest.Poison(n)
				if err := g.AllReduce(t.Context(), dst, all[g.Rank()], all2all.WithCodec(codec)); err != nil {
					return err
				}
				grouptest.Equal(t, what, dst, want)
				dst = all[g.Rank()]
				err := g.AllReduce(t.Context(), dst, dst, all2all.WithCodec(codec), all2all.WithMean())
				grouptest.Equal(t, what+", mean in place", dst, wantMean)
				return err
			})
		}
	}
}

func TestReduceScatterAndAllGatherInPlace(t *testing.T) {
	for _, c := range []struct{ size, each int }{{1, 5}, {2, 0}, {3, 7}, {8, 20}, {2, 600_001}} {
		all := inputs(c.size, c.size*c.each)
		var sums, gathered []float32
		for shard := range c.size {
			var parts [][]float32
			for _, values := range all {
				parts = append(parts, values[shard*c.each:][:c.each])
			}
			sum := grouptest.Sum("mx4:16", parts)
			sums, gathered = append(sums, sum...), append(gathered, grouptest.RoundTrip("mx4:16", sum)...)
		}
		grouptest.Must(t, c.size, func(g *all2all.Group) error {
			whole := all[g.Rank()]
			own := whole[g.Rank()*c.each:][:c.each]
			if err := g.ReduceScatter(t.Context(), own, whole); err != nil {
				return err
			}
			grouptest.Equal(t, fmt.Sprint("reduce-scatter ", c), own, sums[g.Rank()*c.each:][:c.each])
			err := g.AllGather(t.Context(), whole, own)
			grouptest.Equal(t, fmt.Sprint("all-gather ", c), whole, gathered)
			return err
		})
	}
}

func relativeError(got, want []float32) float64 {
	var noise, signal float64
	for i, w := range want {
		noise, signal = noise+math.Pow(float64(got[i]-w), 2), signal+float64(w)*float64(w)
	}
	return math.Sqrt(noise / signal)
}

func TestAllReduceErrorAndBytesDoNotGrowWithRanks(t *testing.T) {
	const n = 1 << 18
	for _, size := range []int{2, 16} {
		all := inputs(size, n)
		exact := grouptest.Sum("none", all)
		grouptest.Must(t, size, func(g *all2all.Group) error {
			dst := slices.Clone(all[g.Rank()])
			err := g.AllReduce(t.Context(), dst, dst)
			ring := float64(2 * (size - 1) * 4 * n / size)
			rel, fewer := relativeError(dst, exact), ring/float64(g.Stats().WireBytes)
			if !(rel < 0.17 && fewer >= 6.9) {
				t.Errorf("%d ranks: relative error %.4f, %.2f times fewer bytes than a ring", size, rel, fewer)
			} else if g.Rank() == 0 {
				t.Logf("%d ranks: relative error %.4f, %.2f times fewer bytes than a ring", size, rel, fewer)
			}
			return err
		})
	}
}

func TestARowMayBeLongerThanAMessage(t *testing.T) {
	all := inputs(2, 5<<20)
	want := slices.Concat(grouptest.RoundTrip("int8:row", all[0]), grouptest.RoundTrip("int8:row", all[1]))
	grouptest.Must(t, 2, func(g *all2all.Group) error {
		dst := grouptest.Poison(len(want))
		err := g.AllGather(t.Context(), dst, all[g.Rank()], all2all.WithCodec("int8:row"))
		grouptest.Equal(t, "gathered", dst, want)
		return err
	})
}
