package all2all_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/x448/float16"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/raw"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
)

func narrow(cast string, values []float32) []uint16 {
	bits := make([]uint16, len(values))
	if err := compress.MustParse(cast).Encode(raw.Bytes(bits), values); err != nil {
		panic(err)
	}
	return bits
}

func TestNarrowTensorsActAsTheirFloat32Values(t *testing.T) {
	type (
		wide  func(context.Context, []float32, []float32, ...all2all.Option) error
		typed func(context.Context, compress.Tensor, compress.Tensor, ...all2all.Option) error
	)
	for cast, view := range map[string]func([]uint16) compress.Tensor{"bf16": compress.BFloat16s, "fp16": compress.Float16s} {
		grouptest.Must(t, 3, func(g *all2all.Group) error {
			const n = 200_003
			ctx, me := t.Context(), g.Rank()
			compare := func(name string, dstLen, srcLen int, w wide, ty typed) error {
				src := grouptest.RoundTrip(cast, grouptest.Gaussian(me, srcLen))
				want, got := make([]float32, dstLen), make([]uint16, dstLen)
				if err := errors.Join(w(ctx, want, src), ty(ctx, view(got), view(narrow(cast, src)))); err != nil {
					return err
				}
				if !slices.Equal(got, narrow(cast, want)) {
					return fmt.Errorf("%s of %s differs from float32's", name, cast)
				}
				return nil
			}
			l := all2all.Layout{Batch: []int{3, 0, 5}, Dims: []int{12, 20, 7}}
			pooled, err := g.Pooled(l)
			if err != nil {
				return err
			}
			both := func(w func(context.Context, []float32, []float32) error, ty func(context.Context, compress.Tensor, compress.Tensor) error) (wide, typed) {
				return func(ctx context.Context, dst, src []float32, _ ...all2all.Option) error { return w(ctx, dst, src) },
					func(ctx context.Context, dst, src compress.Tensor, _ ...all2all.Option) error {
						return ty(ctx, dst, src)
					}
			}
			forward, forwardTensor := both(pooled.Forward, pooled.ForwardTensor)
			backward, backwardTensor := both(pooled.Backward, pooled.BackwardTensor)
			even, evenTensor := both(
				func(ctx context.Context, dst, src []float32) error {
					return g.AllToAll(ctx, dst, src, all2all.Splits{})
				},
				func(ctx context.Context, dst, src compress.Tensor) error {
					return g.AllToAllTensor(ctx, dst, src, all2all.Splits{})
				})
			return errors.Join(
				compare("all-reduce", n, n, g.AllReduce, g.AllReduceTensor),
				compare("reduce-scatter", n, 3*n, g.ReduceScatter, g.ReduceScatterTensor),
				compare("all-gather", 3*n, n, g.AllGather, g.AllGatherTensor),
				compare("all-to-all", 3*n, 3*n, even, evenTensor),
				compare("forward", l.Batch[me]*39, 8*l.Dims[me], forward, forwardTensor),
				compare("backward", 8*l.Dims[me], l.Batch[me]*39, backward, backwardTensor))
		})
	}
}

func TestOnlyARealSumOverflowsFloat16(t *testing.T) {
	for _, c := range []struct {
		terms          [7]float32
		mean, feedback bool
		finite         bool
	}{
		{terms: [7]float32{65504}, finite: true},
		{terms: [7]float32{49152, 12288}, finite: true}, // The sum is rounded up to 65536.
		{terms: [7]float32{49152, 16384}},
		{terms: [7]float32{49152, 49152}, feedback: true},
		{terms: [7]float32{65504, 65504, 65504, 65504, 65504, 65504, 65504}, mean: true, finite: true},
		{terms: [7]float32{65504, 65504, 65504, 65504, 65504, 65504, 65504}, mean: true, feedback: true, finite: true},
	} {
		grouptest.Must(t, len(c.terms), func(g *all2all.Group) error {
			var opts []all2all.Option
			if c.mean {
				opts = append(opts, all2all.WithMean())
			}
			if c.feedback {
				opts = append(opts, all2all.WithFeedback(new(all2all.Feedback), "w"))
			}
			bits := narrow("fp16", slices.Repeat([]float32{c.terms[g.Rank()]}, 160))
			err := g.AllReduceTensor(t.Context(), compress.Float16s(bits), compress.Float16s(bits), opts...)
			if i := slices.IndexFunc(bits, func(b uint16) bool { return float16.Frombits(b).IsFinite() != c.finite }); err == nil && i >= 0 {
				return fmt.Errorf("%+v gives %v", c, float16.Frombits(bits[i]))
			}
			return err
		})
	}
}
