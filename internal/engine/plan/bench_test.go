package plan_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// An exchange of experts' tokens has new splits at every call, and so is planned every time.
func BenchmarkExchange(b *testing.B) {
	for _, ranks := range []int{72, 256} {
		b.Run(fmt.Sprint(ranks), func(b *testing.B) {
			counts, rng := make([]int, ranks), rand.New(rand.NewPCG(1, 2))
			for range 1024 {
				counts[rng.IntN(ranks)]++
			}
			c := plan.Params{
				Ranks: ranks, Policy: plan.Fixed(compress.MustParse("mx4:8")), Factor: 1,
				Link: plan.Link{PairChunk: 8 << 20, Lag: 1, Collectives: true},
			}
			b.ReportAllocs()
			for b.Loop() {
				plan.Exchange(c, plan.Rows(counts, 1, 7168), plan.Rows(counts, 1, 7168)).Recycle()
			}
		})
	}
}

// A reduction is planned once for each layout, by every rank of a job.
func BenchmarkReductionsAt4096Ranks(b *testing.B) {
	c := onHosts(512)
	for name, call := range largeCalls {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				call(c)
			}
		})
	}
}
