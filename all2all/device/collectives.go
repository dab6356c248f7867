package device

import (
	"context"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
)

// AllToAll is [all2all.Group.AllToAll] on stream s.
func (g *Group) AllToAll(ctx context.Context, s gpu.Stream, dst, src gpu.Tensor, splits all2all.Splits, opts ...all2all.Option) error {
	return g.group().AllToAll(ctx, g.on(s), buffer(dst), buffer(src), exchange.Splits(splits), exchange.Apply(opts))
}

// ReduceScatter is [all2all.Group.ReduceScatter] on stream s.
func (g *Group) ReduceScatter(ctx context.Context, s gpu.Stream, dst, src gpu.Tensor, opts ...all2all.Option) error {
	return g.group().ReduceScatter(ctx, g.on(s), buffer(dst), buffer(src), exchange.Apply(opts))
}

// AllGather is [all2all.Group.AllGather] on stream s.
func (g *Group) AllGather(ctx context.Context, s gpu.Stream, dst, src gpu.Tensor, opts ...all2all.Option) error {
	return g.group().AllGather(ctx, g.on(s), buffer(dst), buffer(src), exchange.Apply(opts))
}

// AllReduce is [all2all.Group.AllReduce] on stream s.
func (g *Group) AllReduce(ctx context.Context, s gpu.Stream, dst, src gpu.Tensor, opts ...all2all.Option) error {
	return g.group().AllReduce(ctx, g.on(s), buffer(dst), buffer(src), exchange.Apply(opts))
}

// Pooled is [all2all.Pooled] for tensors on the GPU.
type Pooled struct {
	g    *Group
	core *exchange.Pooled
}

// Pooled is [all2all.Group.Pooled] for tensors on the GPU.
func (g *Group) Pooled(layout all2all.Layout, opts ...all2all.Option) (*Pooled, error) {
	core, err := g.group().Pooled(layout.Batch, layout.Dims, exchange.Apply(opts))
	if err != nil {
		return nil, err
	}
	return &Pooled{g, core}, nil
}

// Forward is [all2all.Pooled.Forward] on stream s.
func (p *Pooled) Forward(ctx context.Context, s gpu.Stream, dst, src gpu.Tensor) error {
	return p.core.Forward(ctx, p.g.on(s), buffer(dst), buffer(src))
}

// Backward is [all2all.Pooled.Backward] on stream s.
func (p *Pooled) Backward(ctx context.Context, s gpu.Stream, dst, src gpu.Tensor) error {
	return p.core.Backward(ctx, p.g.on(s), buffer(dst), buffer(src))
}
