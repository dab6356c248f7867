package plan

import (
	"sort"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// Range is the values of a tensor from Start up to, but not including, End.
type Range struct{ Start, End int }

// IsUnrounded reports whether a piece of Send lies in one of Params.Unrounded.
func (p *Plan) IsUnrounded(piece format.Piece) bool { return contains(p.unrounded, piece.Offset) }

// contains reports whether one of the sorted ranges has the value at an index.
func contains(ranges []Range, index int) bool {
	i := sort.Search(len(ranges), func(i int) bool { return ranges[i].End > index })
	return i < len(ranges) && ranges[i].Start <= index
}
