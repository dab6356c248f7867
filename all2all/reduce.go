package all2all

import (
	"context"

	"github.com/mxcomm/mxcomm/internal/engine/exchange"
)

// ReduceScatter cuts src into Size parts of len(dst) values, and leaves in dst
// the sum of every rank's part number Rank. Each part is decoded, then added in
// float32, in rank order. dst may be that part of src.
func (g *Group) ReduceScatter(ctx context.Context, dst, src []float32, opts ...Option) error {
	return g.core().ReduceScatter(ctx, exchange.Host{}, exchange.HostBuffer(dst), exchange.HostBuffer(src), exchange.Apply(opts))
}

// AllGather fills dst with every rank's src, in rank order, and with the same
// bits on every rank. src may be this rank's part of dst.
func (g *Group) AllGather(ctx context.Context, dst, src []float32, opts ...Option) error {
	return g.core().AllGather(ctx, exchange.Host{}, exchange.HostBuffer(dst), exchange.HostBuffer(src), exchange.Apply(opts))
}

// AllReduce leaves in dst the sum of every rank's src, of any length, with the
// same bits on every rank. A value is rounded twice, whatever the number of
// ranks. dst may be src.
func (g *Group) AllReduce(ctx context.Context, dst, src []float32, opts ...Option) error {
	return g.core().AllReduce(ctx, exchange.Host{}, exchange.HostBuffer(dst), exchange.HostBuffer(src), exchange.Apply(opts))
}
