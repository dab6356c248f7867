package plan

import (
	"math"
	"slices"
	"sort"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// Range is the values of a tensor from Start up to, but not including, End.
type Range struct{ Start, End int }

// IsUnrounded reports whether a piece of Send lies in one of Params.Unrounded.
// No piece of Send lies partly in one.
func (p *Plan) IsUnrounded(piece format.Piece) bool {
	return contains(p.unrounded, p.sourceStart+piece.Offset)
}

// rangeFrom returns the first of the sorted ranges that ends after an index.
func rangeFrom(ranges []Range, index int) Range {
	if i := sort.Search(len(ranges), func(i int) bool { return ranges[i].End > index }); i < len(ranges) {
		return ranges[i]
	}
	return Range{math.MaxInt, math.MaxInt}
}

// contains reports whether one of the sorted ranges has the value at an index.
func contains(ranges []Range, index int) bool { return rangeFrom(ranges, index).Start <= index }

// nextBound returns the first bound of a range that lies after an index.
func nextBound(ranges []Range, index int) int {
	next := rangeFrom(ranges, index)
	if next.Start > index {
		return next.Start
	}
	return next.End
}

// appendSplit appends a stretch of values, cut at every bound of the ranges.
func appendSplit(list []Range, stretch Range, ranges []Range) []Range {
	for stretch.Start < stretch.End {
		end := min(stretch.End, nextBound(ranges, stretch.Start))
		list, stretch.Start = append(list, Range{stretch.Start, end}), end
	}
	return list
}

// splitAt cuts the pieces that span a bound of the ranges into rows, and those at the bounds.
func (l Layout) splitAt(ranges []Range) Layout {
	if len(ranges) == 0 {
		return l
	}
	split := Layout{Values: l.Values, pieces: make([]format.Piece, 0, len(l.pieces)+2*len(ranges))}
	var stretches []Range
	for rank := range l.ends {
		for _, p := range l.Of(rank) {
			if nextBound(ranges, p.Offset) >= p.Offset+(p.Rows-1)*p.Stride+p.Cols {
				split.add(p)
				continue
			}
			for row := range p.Rows {
				start := p.Offset + row*p.Stride
				stretches = appendSplit(stretches[:0], Range{start, start + p.Cols}, ranges)
				split.addRows(stretches)
			}
		}
		split.endRank()
	}
	return split
}

// within reports whether all pieces lie in the ranges, at whose bounds they have been split.
func (l Layout) within(ranges []Range) bool {
	return len(ranges) > 0 && !slices.ContainsFunc(l.pieces, func(p format.Piece) bool { return !contains(ranges, p.Offset) })
}

func digestRanges(ranges []Range) (digest uint64) {
	for _, r := range ranges {
		digest = mix(mix(digest+golden+uint64(r.Start)) + uint64(r.End))
	}
	return digest
}
