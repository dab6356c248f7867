package plan

import (
	"slices"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// ReduceScatter plans to leave in the destination the sum of every rank's copy
// of this rank's shard. Features, if any, are the widths of columns that no
// group of the codec may span.
func ReduceScatter(c Params, shards Layout, features []int) *Plan {
	r := newReduction(c, reduceScatter, shards.largest(), func(codec format.Spec) Layout { return shards.features(features, codec) })
	r.plan.Send, r.plan.Recv = r.shards, r.ownSide()
	r.plan.Values = count(shards.pieces) - r.shards.Count(c.Rank)
	stages, terms, early, late := r.scatter()
	return r.schedule(append(stages, func(k int) ([]Op, *Round) {
		ops := r.onOwn(k, Op{Decode: true, Terms: terms.count, Factor: early * late, Saturate: r.finite()}, terms.at(k))
		for i := range ops {
			ops[i].Encoded.Bytes *= terms.count
		}
		return ops, nil
	})...)
}

// AllGather plans to fill the destination with every rank's source, its shard.
// Each is encoded once, so every rank decodes the same bytes.
func AllGather(c Params, shards Layout, features []int) *Plan {
	r := newReduction(c, allGather, shards.largest(), func(codec format.Spec) Layout { return shards.features(features, codec) })
	r.plan.Send, r.plan.Recv = r.ownSide(), r.shards
	r.plan.Values = (c.Ranks - 1) * r.shards.Count(c.Rank)
	encode := func(k, at int) []Op { return r.onOwn(k, Op{Rounding: 1, Feedback: c.Feedback, Rescale: true}, at) }
	return r.schedule(r.gather(encode, r.decoding(c.Factor))...)
}

// AllReduce plans to leave in the destination the sum of all ranks' sources,
// of so many values. Each rank sums a shard and spreads it, so a value is
// rounded twice.
func AllReduce(c Params, values int) *Plan {
	return planAllReduce(c, allReduce, values, func(codec format.Spec) Layout { return balanced([]int{values}, c.Ranks, codec) })
}

// Bucket is AllReduce for segments of these lengths, such as the gradients of
// several parameters. No value's result depends on the other segments. Names are
// a hash for each, which only error feedback needs.
func Bucket(c Params, segments, names []int) *Plan {
	return planAllReduce(c, bucket, sum(segments), func(codec format.Spec) Layout {
		if c.Feedback {
			return pinned(segments, names, c.Ranks)
		}
		return balanced(segments, c.Ranks, codec)
	})
}

func planAllReduce(c Params, what collective, values int, layout func(format.Spec) Layout) *Plan {
	r := newReduction(c, what, ceilDiv(values, c.Ranks), layout)
	r.plan.Send, r.plan.Recv = r.shards, r.shards
	r.plan.Values = values + (c.Ranks-2)*r.shards.Count(c.Rank)

	r.plan.StockBetween *= 2
	stages, terms, early, late := r.scatter()
	sum, decodes := format.Sum{Spec: r.codec, Terms: terms.count, Factor: early, Limit: r.limit(late)}, r.decoding(late)
	decodes.like.Saturate = sum.Limit > 0 || r.finite()
	scratch := r.scratch(r.codec, r.cut.peak(func(parts []part) int { return count(r.cut.of(r.own(parts))) }))
	return r.schedule(append(stages, r.gather(func(k, at int) []Op {
		summands := Span{terms.at(k), terms.count * r.own(r.cut.at(k)).bytes}
		return r.onOwn(k, Op{Sum: sum, Summands: summands, Scratch: scratch, Rounding: 1, Feedback: c.Feedback, Origin: r.origin}, at)
	}, decodes)...)...)
}

// reduction plans the collectives on a tensor that has one shard for each rank,
// and one codec.
type reduction struct {
	builder
	codec  format.Spec
	shards Side
	cut    *chunks
	origin int // of this rank's shard

	nested bool // in two levels
	levels
}

type collective int

const (
	reduceScatter collective = iota
	allGather
	allReduce
	bucket
)

// newReduction chooses the codec for shards of so many values. Except for a bucket,
// it is the exact one, in one level, if encoding would not shrink the tensor.
func newReduction(c Params, what collective, values int, layout func(format.Spec) Layout) *reduction {
	codec, encodes := c.codec(0, Everyone, values, values), c.chosen(0, Everyone, values, values).Kind() != format.None
	shards := layout(codec)
	nested := c.Domains.Nested()
	inner := nested && c.Link.Inner && c.Domains.Equal()
	if what != bucket && codec != c.Exact && shards.bytes(codec) >= shards.bytes(c.Exact) {
		codec, encodes, nested = c.Exact, false, inner && what == allGather
		shards = layout(codec)
	}
	r := &reduction{
		builder: builder{Params: c, plan: &Plan{Codec: codec, Encodes: encodes, StockBetween: c.Domains.ringShare(c.Rank, shards.Values)}},
		codec:   codec, shards: Side{Layout: shards, codecs: []format.Spec{codec}}, origin: shards.Origin(c.Rank), nested: nested,
	}
	r.plan.unrounded = c.Unrounded
	r.plan.Shards = shards.digest() + uint64(codec.Kind())
	chunk := c.Link.chunk(c.Ranks)
	if nested {
		r.plan.Shards += c.Domains.digest
	}
	if nested && what != allGather {
		// The round inside a domain is the largest, and sets the chunk.
		chunk = max(1, chunk*codec.Size(1, largestGroup)/max(codec.Size(1, largestGroup), c.Exact.Size(1, largestGroup)))
	}
	for peer := range c.Ranks {
		r.plan.Balance += c.weigh(c.Rank, peer, r.plan.Shards) - c.weigh(peer, c.Rank, r.plan.Shards)
	}
	r.cut = cut(&r.shards, limit{bytes: chunk})
	r.chunks = len(r.cut.parts)
	r.Link.Collectives = c.Link.Collectives && shards.Values > 0
	if nested {
		r.levels = r.assignHolders(inner)
	}
	return r
}

// factors divides the call's factor into one that comes before a sum is rounded,
// and one for the last decode. A rank puts its part of the residual through both
// roundings, so that one residual serves. Sums must then be in the source's units.
func (r *reduction) factors() (early, late float32) {
	if r.Feedback {
		return 1, r.Factor
	}
	return r.Factor, 1
}

// finite reports whether the result is a mean of float16 values, which only the
// rounding of the domains' sums could carry out of range.
func (r *reduction) finite() bool {
	return r.nested && r.Target == format.Float16 && r.Source == format.Float16 && max(r.Factor, -r.Factor) <= 1/float32(r.Ranks)
}

// limit is that of a sum which is rounded and then multiplied by late. Only the
// rank that adds can tell a sum that overflows from one that is rounded up too far.
func (r *reduction) limit(late float32) float32 {
	const overflow = 65520
	if r.codec.MayExceedFloat16() && r.Target == format.Float16 && !r.finite() {
		return overflow / max(late, -late)
	}
	return 0
}

func (l Layout) largest() (values int) {
	for rank := range l.ends {
		values = max(values, l.Count(rank))
	}
	return values
}

// own returns this rank's part of a chunk, which may be empty.
func (r *reduction) own(parts []part) *part {
	if i, found := slices.BinarySearchFunc(parts, r.Rank, func(p part, rank int) int { return p.rank - rank }); found {
		return &parts[i]
	}
	return new(part)
}

// mostOwned returns the bytes of this rank's largest part.
func (r *reduction) mostOwned() int {
	return r.cut.peak(func(parts []part) int { return r.own(parts).bytes })
}

// values counts those of some parts.
func (r *reduction) values(parts []part) (values int) {
	for i := range parts {
		values += count(r.cut.of(&parts[i]))
	}
	return values
}

// inShard moves pieces of this rank's shard to a tensor that starts with it.
func (r *reduction) inShard(pieces []format.Piece) []format.Piece {
	pieces = slices.Clone(pieces)
	for i := range pieces {
		pieces[i].Offset -= r.origin
	}
	return pieces
}

// ownSide describes a tensor that is this rank's shard.
func (r *reduction) ownSide() Side {
	own := Layout{Values: r.shards.Count(r.Rank), pieces: r.inShard(r.shards.Of(r.Rank)), ends: make([]int, r.Ranks)}
	for rank := r.Rank; rank < r.Ranks; rank++ {
		own.ends[rank] = len(own.pieces)
	}
	return Side{Layout: own, codecs: r.shards.codecs}
}

// onOwn applies an op to chunk k of this rank's shard, whose bytes are at a place.
func (r *reduction) onOwn(k int, like Op, at int) []Op {
	ops := opList{like: like}
	if own := r.own(r.cut.at(k)); own.bytes > 0 {
		ops.addPieces(&r.codec, r.inShard(r.cut.of(own)), Span{at, own.bytes})
	}
	return ops.done()
}

// scratch reserves what the kernels need to encode sums, from a codec, of so many values a chunk.
func (r *reduction) scratch(from format.Spec, values int) Span {
	if r.Scratch == nil {
		return Span{}
	}
	slot := r.ring(r.Scratch(r.codec, from, values), 1)
	return Span{slot.start, slot.size}
}
