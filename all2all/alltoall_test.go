package all2all_test

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
	"github.com/mxcomm/mxcomm/transport"
)

var codecs = []string{"mx4:8", "mx4:16", "mx4:32:floor", "none", "bf16", "fp16", "e4m3fn:16", "e5m2fnuz:row", "int8:64", "rot3"}

func TestPooledEqualsRoundTrip(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for trial := range 208 {
		size, large := 1+trial%8, trial >= 200
		if large {
			size = 2 + trial%2
		}
		layout := grouptest.Layout(rng, size, large)
		forward, backward, mean := codecs[rng.IntN(len(codecs))], codecs[rng.IntN(len(codecs))], trial%3 == 0
		opts := []all2all.Option{all2all.WithCodec(forward), all2all.WithBackwardCodec(backward)}
		if trial < 64 {
			forward, backward, opts = "mx4:8", "mx4:16", nil
		}
		factor := float32(1)
		if mean {
			factor, opts = 1/float32(size), append(opts, all2all.WithMean())
		}
		m := grouptest.NewMatrix(trial<<20, layout)
		grouptest.Must(t, size, func(g *all2all.Group) error {
			pooled, err := g.Pooled(layout, opts...)
			if err != nil {
				return err
			}
			what := fmt.Sprintf("%v %s %s, rank %d", layout, forward, backward, g.Rank())
			columns, rows := m.Columns(g.Rank(), "none"), m.Rows(g.Rank(), "none")
			out, grads := grouptest.Poison(len(rows)), grouptest.Poison(len(columns))
			if err := pooled.Forward(t.Context(), out, columns); err != nil {
				return err
			}
			grouptest.Equal(t, what+" forward", out, m.Rows(g.Rank(), forward))
			if err := pooled.Backward(t.Context(), grads, rows); err != nil {
				return err
			}
			grouptest.Equal(t, what+" backward", grads, grouptest.Scaled(m.Columns(g.Rank(), backward), factor))
			return nil
		})
	}
}

func TestAllToAllEqualsRoundTrip(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	for trial := range 106 {
		size, width := 1+trial%8, []int{0, 0, 1, 12, 20}[rng.IntN(5)]
		choices, codec := []int{0, 0, 1, 5, 31, 200}, codecs[rng.IntN(len(codecs))]
		if trial >= 100 { // rows that are cut into chunks
			size, width, choices, codec = 2, 0, []int{0, 500_003, 1_000_001}, codecs[trial%100+1]
		}
		counts := make([][]int, size)
		for from := range counts {
			for range size {
				counts[from] = append(counts[from], choices[rng.IntN(len(choices))])
			}
		}
		split := func(from, to int) []float32 { return grouptest.Gaussian(from*8+to, counts[from][to]*max(1, width)) }
		grouptest.Must(t, size, func(g *all2all.Group) error {
			splits := all2all.Splits{Send: counts[g.Rank()], Width: width}
			var src, want []float32
			for peer := range size {
				src = append(src, split(g.Rank(), peer)...)
				splits.Recv = append(splits.Recv, counts[peer][g.Rank()])
				values := split(peer, g.Rank())
				step := width
				if step == 0 {
					step = max(1, len(values))
				}
				for row := range slices.Chunk(values, step) {
					want = append(want, grouptest.RoundTrip(codec, row)...)
				}
			}
			dst := grouptest.Poison(len(want))
			err := g.AllToAll(t.Context(), dst, src, splits, all2all.WithCodec(codec))
			grouptest.Equal(t, fmt.Sprintf("%v width %d %s", counts, width, codec), dst, want)
			return err
		})
	}
}

func TestNonFiniteArrivesAsNaN(t *testing.T) {
	grouptest.Must(t, 2, func(g *all2all.Group) error {
		src, dst := slices.Repeat([]float32{1}, 32), make([]float32, 32)
		if g.Rank() == 0 {
			src[17] = float32(math.Inf(-1))
		}
		err := g.AllToAll(t.Context(), dst, src, all2all.Splits{})
		for i, v := range dst {
			if want := g.Rank() == 1 && i < 8; math.IsNaN(float64(v)) != want {
				t.Errorf("rank %d, value %d is %v", g.Rank(), i, v)
			}
		}
		return err
	})
}

// tap records what a rank sends.
type tap struct {
	transport.Transport
	sent [][]byte
}

func (w *tap) Send(ctx context.Context, peer int, msg *transport.Message) error {
	w.sent = append(w.sent, bytes.Clone(msg.Data))
	return w.Transport.Send(ctx, peer, msg)
}

// The same exchange must put the same bytes on the wire whatever the pooled
// buffers held before, and whatever lies beside a piece in the tensor.
func TestLeftoversNeverReachTheWire(t *testing.T) {
	layout := all2all.Layout{Batch: []int{3, 5}, Dims: []int{12, 20}}
	for _, codec := range codecs {
		var runs [2][][]byte
		for run, leftover := range []byte{0x00, 0xA7} {
			links := transport.InProcess(2)
			watched := &tap{Transport: links[0]}
			links[0] = watched
			for _, err := range grouptest.Run(links, all2all.Config{}, func(g *all2all.Group) error {
				dirty := make([]*transport.Message, 16)
				for i := range dirty {
					dirty[i] = transport.NewMessage(1900)
					copy(dirty[i].Data, bytes.Repeat([]byte{leftover}, 1900))
				}
				for _, msg := range dirty {
					msg.Release()
				}
				src := grouptest.Gaussian(1, layout.Batch[g.Rank()]*32)
				for i := range src {
					if i%32 < 12 { // rank 0 keeps these columns
						src[i] = float32(leftover)
					}
				}
				pooled, err := g.Pooled(layout, all2all.WithBackwardCodec(codec))
				if err != nil {
					return err
				}
				return pooled.Backward(t.Context(), make([]float32, 8*layout.Dims[g.Rank()]), src)
			}) {
				if err != nil {
					t.Fatal(err)
				}
			}
			runs[run] = watched.sent
		}
		if len(runs[0]) == 0 || !slices.EqualFunc(runs[0], runs[1], bytes.Equal) {
			t.Errorf("%s: the wire differs:\n%x\n%x", codec, runs[0], runs[1])
		}
	}
}

func TestStatsCountWhatOthersAreSent(t *testing.T) {
	const each = 2 << 20
	grouptest.Must(t, 2, func(g *all2all.Group) error {
		if err := g.AllToAll(t.Context(), make([]float32, 2*each), make([]float32, 2*each), all2all.Splits{}); err != nil {
			return err
		}
		kernel, err := compress.Kernel()
		s := g.Stats()
		if s.Calls != 1 || s.RawBytes != 4*each || s.EncodedBytes != each/8*5 || s.Kernel != kernel ||
			s.WireBytes <= s.EncodedBytes || s.WireBytes > s.EncodedBytes+1000 {
			t.Errorf("got %#v", s)
		}
		return err
	})
}

func TestStochasticDrawsDifferBetweenCallsAndRanks(t *testing.T) {
	src := slices.Repeat(grouptest.Gaussian(1, 256), 2)
	grouptest.Must(t, 2, func(g *all2all.Group) error {
		var got [2][512]float32
		for call := range got {
			if err := g.AllToAll(t.Context(), got[call][:], src, all2all.Splits{}, all2all.WithCodec("mx4:16:stochastic=5")); err != nil {
				return err
			}
		}
		if got[0] == got[1] || slices.Equal(got[0][:256], got[0][256:]) {
			t.Error("the same draws twice")
		}
		return nil
	})
}

func TestShare(t *testing.T) {
	grouptest.Must(t, 5, func(g *all2all.Group) error {
		all, err := g.Share(t.Context(), bytes.Repeat([]byte{byte(g.Rank())}, g.Rank()*1000))
		for rank := range 5 {
			if err == nil && !bytes.Equal(all[rank], bytes.Repeat([]byte{byte(rank)}, rank*1000)) {
				t.Errorf("rank %d got %d wrong bytes from rank %d", g.Rank(), len(all[rank]), rank)
			}
		}
		return err
	})
}
