package ranks

import (
	"context"
	"fmt"
	"math"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
)

// Exchange sends values values to each rank as mx4:8, and checks every bit of
// what arrives. The data depend on salt, the sender and the receiver.
func Exchange(ctx context.Context, g *all2all.Group, salt, values int) error {
	piece := func(from, to int) []float32 {
		out := make([]float32, values)
		x := uint32(salt*1_000_003 + from*4099 + to)
		for i := range out {
			x = x*1664525 + 1013904223
			out[i] = float32(int32(x)) / (1 << 30)
		}
		return out
	}
	var src []float32
	var counts []int
	for to := range g.Size() {
		src, counts = append(src, piece(g.Rank(), to)...), append(counts, values)
	}
	dst := grouptest.Poison(len(src))
	if err := g.AllToAll(ctx, dst, src, all2all.Splits{Send: counts, Recv: counts}, all2all.WithCodec("mx4:8")); err != nil {
		return err
	}
	for from := range g.Size() {
		for i, want := range grouptest.RoundTrip("mx4:8", piece(from, g.Rank())) {
			if got := dst[from*values+i]; math.Float32bits(got) != math.Float32bits(want) {
				return fmt.Errorf("WRONG RESULT: value %d from rank %d is %v, want %v", i, from, got, want)
			}
		}
	}
	return nil
}
