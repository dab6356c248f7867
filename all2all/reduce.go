package all2all

import (
	"context"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
)

// ReduceScatter cuts src into Size parts of len(dst) values, and leaves in dst
// the sum of every rank's part number Rank. Each part is decoded, then added in
// float32, in rank order. dst may be that part of src.
func (g *Group) ReduceScatter(ctx context.Context, dst, src []float32, opts ...Option) error {
	return g.ReduceScatterTensor(ctx, compress.Float32s(dst), compress.Float32s(src), opts...)
}

// ReduceScatterTensor is ReduceScatter for tensors of any type.
func (g *Group) ReduceScatterTensor(ctx context.Context, dst, src compress.Tensor, opts ...Option) error {
	return g.core().ReduceScatter(ctx, exchange.Host{}, buffer(dst), buffer(src), exchange.Apply(opts))
}

// AllGather fills dst with every rank's src, in rank order, and with the same
// bits on every rank. src may be this rank's part of dst.
func (g *Group) AllGather(ctx context.Context, dst, src []float32, opts ...Option) error {
	return g.AllGatherTensor(ctx, compress.Float32s(dst), compress.Float32s(src), opts...)
}

// AllGatherTensor is AllGather for tensors of any type.
func (g *Group) AllGatherTensor(ctx context.Context, dst, src compress.Tensor, opts ...Option) error {
	return g.core().AllGather(ctx, exchange.Host{}, buffer(dst), buffer(src), exchange.Apply(opts))
}

// AllReduce leaves in dst the sum of every rank's src, of any length, with the
// same bits on every rank. A value is rounded twice, whatever the number of
// ranks. dst may be src.
func (g *Group) AllReduce(ctx context.Context, dst, src []float32, opts ...Option) error {
	return g.AllReduceTensor(ctx, compress.Float32s(dst), compress.Float32s(src), opts...)
}

// AllReduceTensor is AllReduce for tensors of any type.
func (g *Group) AllReduceTensor(ctx context.Context, dst, src compress.Tensor, opts ...Option) error {
	return g.core().AllReduce(ctx, exchange.Host{}, buffer(dst), buffer(src), exchange.Apply(opts))
}
