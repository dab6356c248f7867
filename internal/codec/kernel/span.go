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
	at        int // Where the bytes of the whole first piece start.
	row, rows int
	col, cols int
}

// each visits the span's part of each piece, with the start of the part's bytes.
func (s span) each(spec format.Spec, visit func(p format.Piece, at int)) {
	at := s.at
	for _, p := range s.pieces {
		rowBytes := spec.Size(1, p.Cols)
		visit(format.Piece{
			Offset: p.Offset + s.row*p.Stride + s.col, Rows: s.rows, Cols: min(s.cols, p.Cols-s.col), Stride: p.Stride,
		}, at+s.row*rowBytes+spec.Size(1, s.col))
		at += p.Rows * rowBytes
	}
}

// spans cuts a list of pieces into spans. Narrow pieces that lie side by side
// form a band, and go through its rows together: they share cache lines and
// pages, which then come from memory once.
type spans struct {
	spec       format.Spec
	pieces     []format.Piece
	first, end int  // Of the band, in pieces.
	place      span // Of the next span. Its pieces are left out, to keep them off the heap.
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
	s.place = span{at: s.place.at, rows: max(spanValues/cols, 1), cols: cols}
	if s.spec.Group() != 0 {
		s.place.cols = min(cols, spanValues)
	}
	return true
}
