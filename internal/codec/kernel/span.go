package kernel

import "github.com/mxcomm/mxcomm/internal/codec/format"

const (
	// spanValues is how much a core takes at a time. It fits the second-level
	// cache, and is a multiple of every group.
	spanValues = 1 << 16

	// maxBandCols leaves each piece of a band enough rows to be worth a call.
	maxBandCols = spanValues / 16
)

// span is the same rows and columns of each of some pieces.
type span struct {
	pieces    []format.Piece
	first     int // The first piece's place in the call's list.
	at        int // Where the bytes of the whole first piece start, back to back.
	summedAt  int // The same in a term of Summands.
	row, rows int
	col, cols int
}

// each visits the span's part of each piece.
func (s span) each(c *Job, visit func(part)) {
	at, summedAt := s.at, s.summedAt
	for i, p := range s.pieces {
		if c.Offsets != nil {
			at = c.Offsets[s.first+i]
		}
		if c.SummandOffsets != nil {
			summedAt = c.SummandOffsets[s.first+i]
		}
		rowBytes, summedRowBytes := c.Spec.Size(1, p.Cols), c.Sum.Spec.Size(1, p.Cols)
		visit(part{
			Piece: format.Piece{
				Offset: p.Offset + s.row*p.Stride + s.col, Rows: s.rows, Cols: min(s.cols, p.Cols-s.col), Stride: p.Stride,
			},
			at:       at + s.row*rowBytes + c.Spec.Size(1, s.col),
			summedAt: summedAt + s.row*summedRowBytes + c.Sum.Spec.Size(1, s.col),
		})
		at, summedAt = at+p.Rows*rowBytes, summedAt+p.Rows*summedRowBytes
	}
}

// spans cuts a list of pieces into spans. Narrow pieces that lie side by side
// form a band, and go through its rows together: they share cache lines and
// pages, which then come from memory once.
type spans struct {
	spec, summed format.Spec
	pieces       []format.Piece
	first, end   int  // Of the band, in pieces.
	place        span // Of the next span. Its pieces are left out, to keep them off the heap.
}

func (s *spans) next() (span, bool) {
	if (s.first == s.end || s.place.row == s.pieces[s.first].Rows) && !s.nextBand() {
		return span{}, false
	}
	next, first := s.place, s.pieces[s.first]
	next.pieces, next.rows = s.pieces[s.first:s.end], min(next.rows, first.Rows-next.row)
	if s.place.col += next.cols; s.place.col >= first.Cols {
		s.place.row, s.place.col = next.row+next.rows, 0
	}
	return next, true
}

func (s *spans) nextBand() bool {
	for _, p := range s.pieces[s.first:s.end] {
		s.place.at += s.spec.Size(p.Rows, p.Cols)
		s.place.summedAt += s.summed.Size(p.Rows, p.Cols)
	}
	for s.end < len(s.pieces) && s.pieces[s.end].Empty() {
		s.end++
	}
	if s.first = s.end; s.first == len(s.pieces) {
		return false
	}
	first := s.pieces[s.first]
	cols := first.Cols
	for s.end++; s.end < len(s.pieces); s.end++ {
		p := s.pieces[s.end]
		if p.Offset != first.Offset+cols || p.Rows != first.Rows || p.Stride != first.Stride ||
			p.Empty() || cols+p.Cols > maxBandCols {
			break
		}
		cols += p.Cols
	}
	s.place = span{first: s.first, at: s.place.at, summedAt: s.place.summedAt, rows: max(spanValues/cols, 1), cols: cols}
	if s.spec.Group() != 0 {
		s.place.cols = min(cols, spanValues)
	}
	return true
}
