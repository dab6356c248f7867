package all2all

import (
	"context"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
)

// Splits divides the buffers of an all-to-all among the ranks, in rank order.
type Splits struct {
	// Send and Recv count the rows that go to and come from each rank. Counts may
	// be zero. A nil list divides its buffer evenly.
	Send, Recv []int
	// Width is the number of values in a row; no group of a codec spans two rows.
	// With zero, the counts are in values and each split is one row.
	Width int
}

// AllToAll sends each rank its split of src, and fills dst with the splits that
// it is sent. The buffers may not overlap.
func (g *Group) AllToAll(ctx context.Context, dst, src []float32, splits Splits, opts ...Option) error {
	return g.AllToAllTensor(ctx, compress.Float32s(dst), compress.Float32s(src), splits, opts...)
}

// AllToAllTensor is AllToAll for tensors of any type.
func (g *Group) AllToAllTensor(ctx context.Context, dst, src compress.Tensor, splits Splits, opts ...Option) error {
	return g.core().AllToAll(ctx, exchange.Host{}, buffer(dst), buffer(src), exchange.Splits(splits), exchange.Apply(opts))
}

// Layout divides a matrix of samples by embedding columns among the ranks.
// Entries may be zero.
type Layout struct {
	// Batch[r] is the number of rows that rank r trains on.
	Batch []int
	// Dims[r] is the number of columns that rank r looks up.
	Dims []int
}

// Pooled is the exchange of pooled embeddings for one layout. Its matrices are
// row-major, and a call's two buffers may not overlap.
type Pooled struct{ core *exchange.Pooled }

// Pooled prepares the exchange. It involves no other rank, and its errors leave
// the group working.
func (g *Group) Pooled(layout Layout, opts ...Option) (*Pooled, error) {
	core, err := g.core().Pooled(layout.Batch, layout.Dims, exchange.Apply(opts))
	if err != nil {
		return nil, err
	}
	return &Pooled{core}, nil
}

// Forward turns src, of shape [sum(Batch), Dims[rank]], into dst, of shape
// [Batch[rank], sum(Dims)].
func (p *Pooled) Forward(ctx context.Context, dst, src []float32) error {
	return p.ForwardTensor(ctx, compress.Float32s(dst), compress.Float32s(src))
}

// ForwardTensor is Forward for tensors of any type.
func (p *Pooled) ForwardTensor(ctx context.Context, dst, src compress.Tensor) error {
	return p.core.Forward(ctx, exchange.Host{}, buffer(dst), buffer(src))
}

// Backward turns src, of shape [Batch[rank], sum(Dims)], into dst, of shape
// [sum(Batch), Dims[rank]].
func (p *Pooled) Backward(ctx context.Context, dst, src []float32) error {
	return p.BackwardTensor(ctx, compress.Float32s(dst), compress.Float32s(src))
}

// BackwardTensor is Backward for tensors of any type.
func (p *Pooled) BackwardTensor(ctx context.Context, dst, src compress.Tensor) error {
	return p.core.Backward(ctx, exchange.Host{}, buffer(dst), buffer(src))
}
