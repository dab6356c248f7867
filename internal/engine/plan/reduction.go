package plan

import (
	"slices"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

type collective int

const (
	reduceScatter collective = iota
	allGather
	allReduce
	bucket
)

// reduction is the state of planning a collective on a tensor that has one shard
// for each rank. Its stages are in scatter.go and gather.go.
type reduction struct {
	builder
	what     collective
	sections [sections]section
	// exact lists the values of the exact section. It is nil if both sections would be treated alike.
	exact []Range

	shards Side
	cut    *chunks
	origin int // where this rank's shard starts in the tensor

	// nested is set in two levels, and inner if those use the communicators of the domain and the rail.
	nested, inner bool
	// fromSource is set if the round inside a domain sends straight from the source.
	fromSource bool
	levels
}

// newReduction chooses the codec for shards of so many values, and the number of
// levels. Layout gives the shards under a codec.
func newReduction(c Params, what collective, values int, layout func(format.Spec) Layout) *reduction {
	codec, encodes := c.codec(0, Everyone, values, values), c.chosen(0, Everyone, values, values).Kind() != format.None
	shards, nested := layout(codec).splitAt(c.Unrounded), c.Domains.Nested()
	inner := c.Link.Inner && nested && c.Domains.Equal()

	// A bucket is encoded even if that makes it larger, so that no result depends on a segment's neighbours.
	nothingRounded := shards.within(c.Unrounded)
	noSmaller := what != bucket && codec != c.Exact && shards.bytes(codec) >= shards.bytes(c.Exact)
	if nothingRounded || noSmaller {
		codec, encodes = c.Exact, false
		shards = layout(codec).splitAt(c.Unrounded)
		// A tensor too small to encode is summed in one level, which rounds no domain's sum. A gather has no sum.
		nested = nested && (nothingRounded || inner && what == allGather)
	}

	r := &reduction{
		builder: builder{Params: c, plan: &Plan{
			Codec: codec, Encodes: encodes, StockBetween: c.Domains.stockBetween(c.Rank, shards.Values), unrounded: c.Unrounded,
		}},
		what: what, sections: [sections]section{roundedSection: {codec, c.Feedback}, exactSection: {c.Exact, false}},
		shards: Side{Layout: shards, codecs: []format.Spec{codec}}, nested: nested, inner: inner && nested,
	}
	if r.sections[roundedSection] != r.sections[exactSection] {
		r.exact = c.Unrounded
	}
	r.Link.Collectives = c.Link.Collectives && shards.Values > 0
	return r
}

// codec is that of the rounded pieces.
func (r *reduction) codec() format.Spec { return r.sections[roundedSection].codec }

// sumsInside reports whether the first round sends unrounded terms inside a domain.
func (r *reduction) sumsInside() bool { return r.nested && r.what != allGather }

// partBytes bounds one rank's part of a chunk, in the rounded pieces' codec. An
// unrounded round is the largest where there is one, and then sets the bound.
func (r *reduction) partBytes() int {
	bytes := r.Link.chunk(r.Ranks)
	if encoded, unrounded := r.codec().Size(1, largestGroup), r.Exact.Size(1, largestGroup); r.sumsInside() && encoded < unrounded {
		return max(1, bytes*encoded/unrounded)
	}
	return bytes
}

// cutShards cuts each rank's shard into chunks.
func (r *reduction) cutShards() {
	l := limit{bytes: r.partBytes()}
	// In an unrounded round an exact piece is no larger than a rounded one, and so it
	// is cut like one. But a codec with one scale a row would not cut it at all.
	if len(r.exact) > 0 && (!r.sumsInside() || r.codec().Group() == 0) {
		l.bytes, l.codecOf = max(1, l.bytes-2*sectionAlign), r.codecOf
	}
	r.setChunks(r.shards.Layout, cut(&r.shards, l))
}

// setChunks settles the shards and their chunks, and all that follows from them.
func (r *reduction) setChunks(shards Layout, c *chunks) {
	r.shards.Layout, r.origin, r.cut, r.chunks = shards, shards.Origin(r.Rank), c, len(c.parts)
	for _, parts := range c.parts {
		for i := range parts {
			_, parts[i].bytes = r.measure(c.of(&parts[i]))
		}
	}
	digest := shards.digest() + uint64(r.codec().Kind()) + digestRanges(r.Unrounded)
	if r.nested {
		r.levels = r.assignHolders()
		digest += mix(r.Domains.digest + uint64(r.inside))
	}
	r.plan.Shards = digest
	for peer := range r.Ranks {
		r.plan.Balance += r.hashLeg(r.Rank, peer, digest) - r.hashLeg(peer, r.Rank, digest)
	}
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

// values counts the values of some parts.
func (r *reduction) values(parts []part) (values int) {
	for i := range parts {
		values += count(r.cut.of(&parts[i]))
	}
	return values
}

// ownSide describes a tensor that is this rank's shard.
func (r *reduction) ownSide() Side {
	own := Layout{Values: r.shards.Count(r.Rank), pieces: slices.Clone(r.shards.Of(r.Rank)), ends: make([]int, r.Ranks)}
	for i := range own.pieces {
		own.pieces[i].Offset -= r.origin
	}
	for rank := r.Rank; rank < r.Ranks; rank++ {
		own.ends[rank] = len(own.pieces)
	}
	return Side{Layout: own, codecs: r.shards.codecs}
}

// scratch reserves what the kernels need to encode sums of so many values a chunk,
// whose rounded pieces' terms are in a codec. A step's ops use it one after another.
func (r *reduction) scratch(from format.Spec, values int) Span {
	if r.Scratch == nil {
		return Span{}
	}
	slot := r.ring(max(r.Scratch(r.codec(), from, values), r.Scratch(r.Exact, r.Exact, values)), 1)
	return Span{slot.start, slot.size}
}
