package exchange

import (
	"bytes"
	"slices"
	"sync"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/transport"
)

func TestOnlyARanksOwnSplitPassesThroughTheWorkspace(t *testing.T) {
	// A round of these splits is enough work for two cores.
	const ranks, split, litter = 4, 300_000, 0xEE
	codec, err := format.Parse("mx4:8")
	if err != nil {
		t.Fatal(err)
	}
	exact := []float32{0.5, 1, 2, 4, -0.5, -1, -2, -4} // MX4 keeps these
	value := func(from, to int) []float32 { return slices.Repeat([]float32{exact[(3*from+to)%len(exact)]}, split) }
	var wg sync.WaitGroup
	for rank, link := range transport.InProcess(ranks) {
		wg.Go(func() {
			g := New(link, 0, nil)
			defer g.Close()
			var src, want []float32
			for peer := range ranks {
				src, want = append(src, value(rank, peer)...), append(want, value(peer, rank)...)
			}
			params := plan.Params{Rank: rank, Ranks: ranks, Policy: plan.Fixed(codec), Factor: 1}
			Host{}.Fit(&params)
			p, op := plan.Exchange(params, g.equalShards(split), g.equalShards(split)), newSignature("all-to-all", "")
			dst, workspace := make([]float32, len(src)), bytes.Repeat([]byte{litter}, p.Workspace)
			err := g.run(t.Context(), &op, func(c *Call) error {
				return c.overTransport(p, workspace, func(l *messageLink) error {
					return l.runOnHost(p, &kernels.Memory{Dst: kernels.Float32s(dst), Src: kernels.Float32s(src)})
				})
			})
			if err != nil || !slices.Equal(dst, want) {
				t.Errorf("rank %d has the wrong values, with error %v", rank, err)
			}
			if written, own := len(workspace)-bytes.Count(workspace, []byte{litter}), codec.Size(1, split); written > own {
				t.Errorf("rank %d wrote %d bytes of its workspace, and its own split has %d", rank, written, own)
			}
		})
	}
	wg.Wait()
}
