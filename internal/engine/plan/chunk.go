package plan

import (
	"slices"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// chunkAlign rows or groups encode to a multiple of 16 bytes under any codec,
// so full chunks that lie back to back stay aligned for wide loads.
const chunkAlign = 16

// part is one chunk of a rank's leg. None is empty.
type part struct {
	rank, bytes int
	first, end  int32 // of its pieces
	codec       uint8
}

// chunks is a side, cut so that the cut changes no result.
type chunks struct {
	parts  [][]part // of each chunk, in rank order
	pieces []format.Piece
	codecs []format.Spec
}

func (c *chunks) of(p *part) []format.Piece { return c.pieces[p.first:p.end] }

// at returns chunk k, which is empty past the last.
func (c *chunks) at(k int) []part {
	if k < len(c.parts) {
		return c.parts[k]
	}
	return nil
}

// peak returns the most that measure gives for any chunk.
func (c *chunks) peak(measure func([]part) int) (most int) {
	for _, parts := range c.parts {
		most = max(most, measure(parts))
	}
	return most
}

// limit bounds a chunk. A row with a single scale cannot be divided, and may exceed it.
type limit struct {
	bytes int
	rows  int // of each piece, unless 0
	// codecOf, unless nil, gives each piece a codec in place of its leg's.
	codecOf func(format.Piece) format.Spec
}

// cut divides legs between rows or groups. Both ends of a leg cut alike, since
// its codec and the shapes of its pieces decide.
func cut(s *Side, l limit) *chunks {
	c := &chunks{[][]part{nil}, slices.Clip(s.pieces), s.codecs}
	whole := spareParts.take(len(s.ends))
	var cols, rowBytes, first int // Most legs have rows of one width.
	for rank, end := range s.ends {
		pieces, codec, bytes := s.pieces[first:end], s.index(rank), 0
		for i := range pieces {
			if pieces[i].Cols != cols || s.choice != nil {
				cols, rowBytes = pieces[i].Cols, s.codecs[codec].Size(1, pieces[i].Cols)
			}
			bytes += pieces[i].Rows * rowBytes
		}
		if bytes > l.bytes || l.codecOf != nil || l.rows > 0 && bytes > 0 && pieces[0].Rows > l.rows {
			c.parts[0] = whole
			c.divide(rank, codec, pieces, l)
			whole = c.parts[0]
		} else if bytes > 0 {
			whole = whole[:len(whole)+1]
			p := &whole[len(whole)-1]
			p.rank, p.bytes, p.first, p.end, p.codec = rank, bytes, int32(first), int32(end), codec
		}
		first = end
	}
	c.parts[0] = whole
	return c
}

func (c *chunks) divide(rank int, codec uint8, pieces []format.Piece, l limit) {
	for k, rest := 0, (cursor{Codec: c.codecs[codec], Pieces: pieces}); len(rest.Pieces) > 0; k++ {
		if k == len(c.parts) {
			c.parts = append(c.parts, nil)
		}
		first, next := len(c.pieces), rest.next(l)
		c.pieces = append(c.pieces, next...)
		c.parts[k] = append(c.parts[k], part{rank, size(rest.Codec, next), int32(first), int32(len(c.pieces)), codec})
	}
}

// cursor is what remains of a leg, from a row and column of its first piece.
type cursor struct {
	Codec    format.Spec
	Pieces   []format.Piece
	row, col int
}

func (c *cursor) next(l limit) (chunk []format.Piece) {
	for room := l.bytes; len(c.Pieces) > 0; {
		whole, codec := c.Pieces[0], c.Codec
		if l.codecOf != nil {
			codec = l.codecOf(whole)
		}
		group := codec.Group()
		p := format.Piece{Offset: whole.Offset + c.row*whole.Stride + c.col, Rows: 1, Cols: whole.Cols - c.col, Stride: whole.Stride}
		least, rowBytes := 0, codec.Size(1, whole.Cols)
		if len(chunk) == 0 {
			least = 1
		}
		if group > 0 && (rowBytes > l.bytes || whole.Rows == 1) {
			p.Cols = min(p.Cols, group*max(least, fit(ceilDiv(p.Cols, group), room/codec.GroupBytes(group))))
		} else if p.Rows = max(least, fit(whole.Rows-c.row, room/rowBytes)); l.rows > 0 {
			p.Rows = min(p.Rows, l.rows)
		}
		if p.Empty() {
			break
		}
		chunk = append(chunk, p)
		room = max(0, room-codec.Size(p.Rows, p.Cols))
		if c.col += p.Cols; c.col == whole.Cols {
			c.row, c.col = c.row+p.Rows, 0
		}
		if c.row < whole.Rows {
			break
		}
		c.Pieces, c.row = c.Pieces[1:], 0
	}
	return chunk
}

// fit returns how many of the wanted rows or groups to take, given room for so many.
func fit(wanted, room int) int {
	if wanted <= room {
		return wanted
	}
	return alignDown(room)
}

func alignDown(n int) int {
	if n < chunkAlign {
		return n
	}
	return n - n%chunkAlign
}

func totalBytes(parts []part) (bytes int) {
	for i := range parts {
		bytes += parts[i].bytes
	}
	return bytes
}
