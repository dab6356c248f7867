package plan

import (
	"math/bits"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// largestGroup is a multiple of every codec's group.
const largestGroup = 4096

// flatTensor is an all-reduce's tensor, as stretches that each start a new group.
// It is cut only between units: whole groups of the codec, or a few exact values.
type flatTensor struct {
	values    int
	stretches []Range
	unrounded []Range
	// A unit is so many rounded values, or so many unrounded ones.
	unit, exactUnit int
}

// newFlatTensor starts a stretch at every segment that needs a new group, and at
// every bound of an unrounded range.
func (c *Params) newFlatTensor(segments []int, codec format.Spec) flatTensor {
	unit := max(codec.Group(), 1)
	t := flatTensor{unrounded: c.Unrounded, unit: unit, exactUnit: unit}
	for _, values := range joinWholeGroups(segments, codec) {
		t.stretches = appendSplit(t.stretches, Range{t.values, t.values + values}, c.Unrounded)
		t.values += values
	}
	if c.anyOwner(codec) {
		// Units of about the same bytes make shards of about the same bytes.
		t.exactUnit = 1 << bits.Len(uint(codec.GroupBytes(unit)/c.Exact.GroupBytes(2)))
	}
	return t
}

// anyOwner reports whether an all-reduce gives a value the same result whichever rank
// owns it. That is not so if a scale covers a whole shard, if random draws follow a
// value's index in its shard, or if the owner keeps a residual.
func (c *Params) anyOwner(codec format.Spec) bool {
	return codec.Group() > 0 && !codec.Stochastic() && !c.Feedback
}

func (t flatTensor) unitOf(stretch Range) int {
	if contains(t.unrounded, stretch.Start) {
		return t.exactUnit
	}
	return t.unit
}

func (t flatTensor) units() (units int) {
	for _, s := range t.stretches {
		units += ceilDiv(s.End-s.Start, t.unitOf(s))
	}
	return units
}

// divide cuts the stretches into consecutive shares of so many units. The last may be short.
func (t flatTensor) divide(share int) (shares [][]Range) {
	room := 0
	for _, s := range t.stretches {
		for unit := t.unitOf(s); s.Start < s.End; {
			if room == 0 {
				shares, room = append(shares, nil), share
			}
			taken, last := min(s.End-s.Start, room*unit), &shares[len(shares)-1]
			*last = append(*last, Range{s.Start, s.Start + taken})
			s.Start, room = s.Start+taken, room-ceilDiv(taken, unit)
		}
	}
	return shares
}

// balanced gives each rank one share of the tensor. The last ranks' may be short or empty.
func (t flatTensor) balanced(ranks int) Layout {
	l, shares := newLayout(ranks), t.divide(ceilDiv(t.units(), ranks))
	for rank := range ranks {
		if rank < len(shares) {
			l.addRows(shares[rank])
		}
		l.endRank()
	}
	l.Values = t.values
	return l
}

// inSourceOrder lays out an all-reduce among equal domains so that its first round
// can send straight from the tensor. Each chunk is one contiguous part of the
// tensor, with a contiguous part for each place in a domain, and in that a part for
// each domain. A chunk has at most partBytes of rounded values for each rank.
//
// The parts' bytes are left for the caller to measure.
func (t flatTensor) inSourceOrder(d *Domains, codec format.Spec, partBytes int) (Layout, *chunks) {
	ranks, domains := len(d.of), len(d.members)
	// The round inside a domain sets the chunk, and there all values take the same bytes.
	unweighted := t
	unweighted.exactUnit = t.unit
	most, units := max(1, alignDown(partBytes/codec.GroupBytes(t.unit))), unweighted.units()
	share := min(most, roundUp(ceilDiv(units, ranks*ceilDiv(units, ranks*most)), chunkAlign))

	var shares [][][]Range // of each chunk, by place and then by domain
	for _, t.stretches = range unweighted.divide(share * ranks) {
		shares = append(shares, t.divide(alignedShare(t.units(), ranks, ranks/domains)))
	}
	l, c := newLayout(ranks), &chunks{parts: make([][]part, len(shares))}
	for rank := range ranks {
		index := d.place(rank)*domains + d.of[rank]
		for k := range shares {
			if first := len(l.pieces); index < len(shares[k]) {
				l.addRows(shares[k][index])
				c.parts[k] = append(c.parts[k], part{rank: rank, first: int32(first), end: int32(len(l.pieces))})
			}
		}
		l.endRank()
	}
	l.Values, c.pieces = t.values, l.pieces
	return l, c
}

// alignedShare is each rank's share of so many units. Rounding it up keeps every
// part aligned but leaves the last rail short, so it is done only if that rail can still gather.
func alignedShare(units, ranks, rails int) int {
	share := ceilDiv(units, ranks)
	if aligned := roundUp(share, chunkAlign); (aligned*ranks-units)*bytesPerPadding < units/rails {
		return aligned
	}
	return share
}

// ownersByName spreads each segment over the ranks by a hash of its name and its size alone.
//
// Under error feedback the owner of a value keeps the error of its sum. Owners
// that do not depend on a segment's neighbours make results independent of how
// DDP fills its buckets, which differs between a resumed run and one that never
// stopped.
func ownersByName(segments, names []int, ranks int) Layout {
	l := newLayout(ranks)
	for rank := range ranks {
		l.Values = 0
		for i, length := range segments {
			share := ceilDiv(length, ranks*largestGroup) * largestGroup
			start := (rank + ranks - names[i]%ranks) % ranks * share
			values := max(0, min(share, length-start))
			l.add(format.Piece{Offset: l.Values + start, Rows: 1, Cols: values, Stride: values})
			l.Values += length
		}
		l.endRank()
	}
	return l
}

// Origin returns where a rank's first piece starts.
func (l Layout) Origin(rank int) int {
	if pieces := l.Of(rank); len(pieces) > 0 {
		return pieces[0].Offset
	}
	return 0
}

// largest counts the values of the largest shard.
func (l Layout) largest() (values int) {
	for rank := range l.ends {
		values = max(values, l.Count(rank))
	}
	return values
}

func (l Layout) bytes(codec format.Spec) int { return size(codec, l.pieces) }

// digest hashes a layout that all ranks know.
func (l Layout) digest() (digest uint64) {
	for _, p := range l.pieces {
		digest = mix(mix(mix(digest+uint64(p.Offset))+uint64(p.Rows)) + uint64(p.Cols))
	}
	for _, end := range l.ends {
		digest = mix(digest + uint64(end))
	}
	return digest
}
