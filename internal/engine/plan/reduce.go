package plan

import "github.com/mxcomm/mxcomm/internal/codec/format"

// ReduceScatter plans to leave in the destination the sum of every rank's copy
// of this rank's shard. Features, if any, are the widths of columns that no
// group of the codec may span.
func ReduceScatter(c Params, shards Layout, features []int) *Plan {
	r := newReduction(c, reduceScatter, shards.largest(), func(codec format.Spec) Layout { return shards.features(features, codec) })
	r.cutShards()
	r.plan.Send, r.plan.Recv = r.shards, r.ownSide()
	r.plan.Values = count(shards.pieces) - r.shards.Count(c.Rank)

	stages, terms := r.scatter()
	return r.schedule(append(stages, func(k int) ([]Op, *Round) {
		return r.onOwn(k, terms.at(k), func(s section) Op {
			early, late := r.ownerFactors(s)
			encoded := terms.of(k, r.own(r.cut.at(k)).bytes)
			return Op{Decode: true, Codec: s.codec, Encoded: encoded, Terms: terms.count, Factor: early * late, Saturate: r.isFloat16Mean()}
		}), nil
	})...)
}

// AllGather plans to fill the destination with every rank's source, its shard.
// Each is encoded once, so every rank decodes the same bytes.
func AllGather(c Params, shards Layout, features []int) *Plan {
	r := newReduction(c, allGather, shards.largest(), func(codec format.Spec) Layout { return shards.features(features, codec) })
	r.cutShards()
	r.plan.Send, r.plan.Recv, r.plan.sourceStart = r.ownSide(), r.shards, r.origin
	r.plan.Values = (c.Ranks - 1) * r.shards.Count(c.Rank)

	encode := func(k, at int) []Op {
		return r.onOwn(k, at, func(s section) Op { return Op{Codec: s.codec, Rounding: 1, Feedback: s.feedback, Rescale: true} })
	}
	decode := func(s section) Op { return Op{Decode: true, Codec: s.codec, Terms: 1, Factor: c.Factor} }
	return r.schedule(r.gather(encode, decode)...)
}

// AllReduce plans to leave in the destination the sum of all ranks' sources,
// of so many values. Each rank sums a shard and spreads it, so a value is
// rounded twice.
func AllReduce(c Params, values int) *Plan { return planAllReduce(c, allReduce, []int{values}, nil) }

// Bucket is AllReduce for segments of these lengths, such as the gradients of
// several parameters. No value's result depends on the other segments. Names are
// a hash for each, which only error feedback needs.
func Bucket(c Params, segments, names []int) *Plan { return planAllReduce(c, bucket, segments, names) }

func planAllReduce(c Params, what collective, segments, names []int) *Plan {
	values := sum(segments)
	r := newReduction(c, what, ceilDiv(values, c.Ranks), func(codec format.Spec) Layout {
		if what == bucket && c.Feedback {
			return ownersByName(segments, names, c.Ranks)
		}
		return c.newFlatTensor(segments, codec).balanced(c.Ranks)
	})
	// The round inside a domain needs no copy if it can send the source's own bytes.
	if r.fromSource = r.inner && r.Link.Collectives && c.Exact == format.Exact(c.Source) && c.anyOwner(r.codec()); r.fromSource {
		r.setChunks(c.newFlatTensor(segments, r.codec()).inSourceOrder(c.Domains, r.codec(), r.partBytes()))
	} else {
		r.cutShards()
	}
	r.plan.Send, r.plan.Recv = r.shards, r.shards
	r.plan.Values = values + (c.Ranks-2)*r.shards.Count(c.Rank)
	r.plan.StockBetween *= 2

	stages, terms := r.scatter()
	scratch := r.scratch(r.codec(), r.cut.peak(func(parts []part) int { return count(r.cut.of(r.own(parts))) }))
	encodeSum := func(k, at int) []Op {
		return r.onOwn(k, at, func(s section) Op {
			early, _ := r.ownerFactors(s)
			return Op{
				Codec: s.codec, Sum: format.Sum{Spec: s.codec, Terms: terms.count, Factor: early, Limit: r.limit(s)},
				Summands: terms.of(k, r.own(r.cut.at(k)).bytes), Scratch: scratch, Rounding: 1, Feedback: s.feedback, Origin: r.origin,
			}
		})
	}
	decode := func(s section) Op {
		_, late := r.factors(s)
		return Op{Decode: true, Codec: s.codec, Terms: 1, Factor: late, Saturate: r.limit(s) > 0 || r.isFloat16Mean()}
	}
	return r.schedule(append(stages, r.gather(encodeSum, decode)...)...)
}

// factors divides the call's factor into one that comes before a sum is rounded,
// and one for the last decode. Under feedback one residual serves both roundings,
// so sums must stay in the source's units and the whole factor comes last.
func (r *reduction) factors(s section) (early, late float32) {
	if s.feedback {
		return 1, r.Factor
	}
	return r.Factor, 1
}

// ownerFactors are the factors that are left when a shard's owner adds its terms.
// In two levels the holders have applied the early one.
func (r *reduction) ownerFactors(s section) (early, late float32) {
	if early, late = r.factors(s); r.nested {
		return 1, late
	}
	return early, late
}

// isFloat16Mean reports whether the call takes a mean of float16 values in two levels.
// Only the rounding of the domains' sums could carry that out of range, so it saturates.
func (r *reduction) isFloat16Mean() bool {
	return r.nested && r.Target == format.Float16 && r.Source == format.Float16 && max(r.Factor, -r.Factor) <= 1/float32(r.Ranks)
}

// limit is the magnitude from which a sum overflows float16, once it is rounded and
// multiplied by the late factor. Only the rank that adds can tell a sum that overflows
// from one that is rounded up too far. The limit is 0 where the two cannot be confused.
func (r *reduction) limit(s section) float32 {
	const overflow = 65520
	if _, late := r.factors(s); s.codec.MayExceedFloat16() && r.Target == format.Float16 && !r.isFloat16Mean() {
		return overflow / max(late, -late)
	}
	return 0
}
