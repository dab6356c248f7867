package plan

import (
	"slices"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// chunkAlign rows or groups encode to a multiple of 16 bytes under any codec,
// so full chunks that lie back to back stay aligned for wide loads.
const chunkAlign = 16

// part is what one rank's leg has in one chunk. A chunk lists no empty parts.
type part struct {
	rank, bytes int
	first, end  int32 // the range of its pieces in chunks.pieces
	codec       uint8 // its index in chunks.codecs
}

// chunks is a side that has been cut for the rounds. Cuts lie between rows or
// groups, and so change no result.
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

// limit bounds each part of a chunk. A row with a single scale cannot be divided, and may exceed it.
type limit struct {
	bytes int
	// rows, unless 0, bounds the rows of each piece.
	rows int
	// codecOf, unless nil, gives each piece a codec in place of its leg's.
	codecOf func(format.Piece) format.Spec
}

func (l *limit) mixedSize(pieces []format.Piece) (bytes int) {
	for _, p := range pieces {
		bytes += l.codecOf(p).Size(p.Rows, p.Cols)
	}
	return bytes
}

// cut divides legs between rows or groups. A leg's sender and receiver cut it alike,
// because only its codec and the shapes of its pieces decide where.
func cut(s *Side, l limit) *chunks {
	c := &chunks{[][]part{nil}, slices.Clip(s.pieces), s.codecs}
	firstChunk := partPool.get(len(s.ends))
	// Most legs have rows of one width, whose size is then computed once.
	var cols, rowBytes, first int
	for rank, end := range s.ends {
		pieces, codec, bytes := s.pieces[first:end], s.index(rank), 0
		for i := range pieces {
			if pieces[i].Cols != cols || s.choice != nil {
				cols, rowBytes = pieces[i].Cols, s.codecs[codec].Size(1, pieces[i].Cols)
			}
			bytes += pieces[i].Rows * rowBytes
		}
		if l.codecOf != nil {
			bytes = l.mixedSize(pieces)
		}
		if bytes > l.bytes || l.rows > 0 && bytes > 0 && pieces[0].Rows > l.rows {
			c.parts[0] = firstChunk
			c.divide(rank, codec, pieces, l)
			firstChunk = c.parts[0]
		} else if bytes > 0 {
			firstChunk = firstChunk[:len(firstChunk)+1]
			p := &firstChunk[len(firstChunk)-1]
			p.rank, p.bytes, p.first, p.end, p.codec = rank, bytes, int32(first), int32(end), codec
		}
		first = end
	}
	c.parts[0] = firstChunk
	return c
}

// divide adds the parts of a leg that does not fit one chunk.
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

// next takes the pieces of the next part, which has at least one row or group.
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

// alignDown rounds a number of rows or groups down to a multiple of chunkAlign, unless that leaves none.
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
