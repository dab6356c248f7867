package all2all

import (
	"context"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
)

// Broadcast gives every rank the root's values, bit for bit.
//
// Its one codec is "delta", which sends only what has changed since the same tensor
// last travelled. The group finds that earlier copy, the base, by a sample of the
// values, and keeps it within [Config.CacheBytes]. Values with no base travel whole.
func (g *Group) Broadcast(ctx context.Context, values []float32, root int, opts ...Option) error {
	return g.BroadcastTensor(ctx, compress.Float32s(values), root, opts...)
}

// BroadcastTensor is Broadcast for tensors of any type.
func (g *Group) BroadcastTensor(ctx context.Context, values compress.Tensor, root int, opts ...Option) error {
	return g.core().Broadcast(ctx, exchange.Host{}, buffer(values), root, exchange.Apply(opts))
}
