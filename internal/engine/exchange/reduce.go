package exchange

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// sharded is a tensor cut into one shard a rank, all under one codec.
type sharded struct {
	g      *Group
	e      Engine
	codec  Fixed
	values int
	shards []compress.Piece
}

// shard cuts values into shards. With even set they must divide exactly.
// Otherwise the cuts fall between groups, and the last shards may be short or
// empty: no group is filled with zeros but the tensor's last.
func (g *Group) shard(ctx context.Context, e Engine, name string, values int, even bool, s Settings) (*sharded, error) {
	policy, err := g.Policy(ctx, e, cmp.Or(s.Codec, BackwardCodec))
	if err != nil {
		return nil, err
	}
	if err := s.refuseBackward(); err != nil {
		return nil, g.Abort(name, err)
	}
	each := ceilDiv(values, g.size)
	codec := policy.Codec(0, -1, 1, each)
	if group := format.Spec(codec).Group(); !even && group > 0 {
		each = ceilDiv(each, group) * group
	}
	t := &sharded{g: g, e: e, codec: Fixed(codec), values: values, shards: make([]compress.Piece, g.size)}
	for rank := range t.shards {
		start := min(values, rank*each)
		t.shards[rank] = row(start, min(each, values-start))
	}
	return t, nil
}

func (t *sharded) own() compress.Piece { return t.shards[t.g.rank] }

// op builds the Sum of all ranks' copies of this rank's shard, or the Spread
// of that shard to all ranks.
func (t *sharded) op(name string, pattern Pattern, mean bool) *Op {
	op := t.g.describe(name, t.e, t.codec, mean, fmt.Sprintf("%d values", t.values))
	op.Pattern = pattern
	own := slices.Repeat([]compress.Piece{row(0, t.own().Cols)}, t.g.size)
	if pattern == Sum {
		t.g.connect(op, t.codec, t.shards, own)
		op.srcLen, op.dstLen = t.values, t.own().Cols
	} else {
		t.g.connect(op, t.codec, own, t.shards)
		op.srcLen, op.dstLen = t.own().Cols, t.values
	}
	return op
}

// ReduceScatter leaves in dst the sum over ranks of this rank's part of src.
func (g *Group) ReduceScatter(ctx context.Context, e Engine, dst, src Buffer, s Settings) error {
	const name = "reduce-scatter"
	t, err := g.shard(ctx, e, name, dst.Len*g.size, true, s)
	if err != nil {
		return err
	}
	return g.feed(ctx, e, Transfer{Op: t.op(name, Sum, s.Mean), Dst: dst, Src: src}, s, nil)
}

// AllGather fills dst with every rank's src.
func (g *Group) AllGather(ctx context.Context, e Engine, dst, src Buffer, s Settings) error {
	const name = "all-gather"
	t, err := g.shard(ctx, e, name, src.Len*g.size, true, s)
	if err != nil {
		return err
	}
	return g.feed(ctx, e, Transfer{Op: t.op(name, Spread, s.Mean), Dst: dst, Src: src}, s, nil)
}

// AllReduce leaves in dst the sum of all ranks' src. Each rank sums one shard
// and spreads it, so a value passes through the codec twice.
func (g *Group) AllReduce(ctx context.Context, e Engine, dst, src Buffer, s Settings) error {
	const name = "all-reduce"
	t, err := g.shard(ctx, e, name, src.Len, false, s)
	if err != nil {
		return err
	}
	sum, err := t.sumBuffer(dst, src)
	if err != nil {
		return g.Abort(name, err)
	}
	// One deadline for both halves.
	ctx, cancel := context.WithTimeout(ctx, g.timeout)
	defer cancel()
	// The owner of a shard puts its part of the residual through the second
	// rounding as well, so that one residual serves both. The sum must then be in
	// the source's units, and the mean waits for the last decode.
	late := s.Mean && s.Feedback != nil
	return g.feed(ctx, e, Transfer{Op: t.op(name, Sum, s.Mean && !late), Dst: sum, Src: src}, s, func(residual Buffer) error {
		gather := Transfer{Op: t.op("all-reduce's gather", Spread, late), Dst: dst, Src: sum}
		if residual.Len > 0 {
			gather.Residual = residual.Slice(t.own().Offset, t.own().Cols)
		}
		return g.move(ctx, e, gather)
	})
}

// sumBuffer checks an all-reduce's buffers, and returns the place for this
// rank's sum. That is float32, or the sum would be rounded a third time.
func (t *sharded) sumBuffer(dst, src Buffer) (Buffer, error) {
	switch {
	case dst.Len != src.Len:
		return Buffer{}, fmt.Errorf("the source has %d values and the destination %d", src.Len, dst.Len)
	case overlap(dst, src) && (dst.Addr != src.Addr || dst.DType != src.DType):
		return Buffer{}, errOverlap
	case dst.DType != compress.Float32:
		return t.e.Scratch(t.own().Cols)
	}
	return dst.Slice(t.own().Offset, t.own().Cols), nil
}
