package plan

import (
	"slices"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// opBuilder collects the pieces of one op. It joins neighbours wherever that gives
// the same bytes, because a launch on a GPU takes a limited number of pieces.
type opBuilder struct {
	// Until the op is done, its Offsets count from the start of the workspace.
	Op
	group int // of the codec
	// end is where the last piece's bytes end, and termEnd where they end in a term of the sum.
	end, termEnd int
}

func newOp(op Op) opBuilder { return opBuilder{Op: op, group: op.Codec.Group()} }

// add lists a piece whose bytes are at a place in the workspace.
func (b *opBuilder) add(p *format.Piece, place Span) {
	if last := len(b.Pieces) - 1; last < 0 || place.At != b.end || !merge(&b.Pieces[last], p, b.group) {
		b.Pieces, b.Offsets = append(b.Pieces, *p), append(b.Offsets, place.At)
	}
	b.end = place.At + place.Bytes
}

// addSum is add for a piece whose values are a sum, and start at termAt in each term.
func (b *opBuilder) addSum(p *format.Piece, place Span, termAt int) {
	if termAt != b.termEnd {
		b.separate()
	}
	if b.add(p, place); len(b.SummandOffsets) < len(b.Pieces) {
		b.SummandOffsets = append(b.SummandOffsets, termAt)
	}
	b.termEnd = termAt + b.Sum.Spec.Size(p.Rows, p.Cols)
}

// separate keeps the next piece from being joined to the last.
func (b *opBuilder) separate() { b.end = -1 }

// merge extends a by b, if the two then encode as they did one after the other.
func merge(a, b *format.Piece, group int) bool {
	stride := a.Stride
	if a.Rows == 1 {
		stride = b.Offset - a.Offset
	}
	switch {
	case a.Cols == b.Cols && stride >= a.Cols && b.Offset == a.Offset+a.Rows*stride && (b.Rows == 1 || b.Stride == stride):
		a.Rows, a.Stride = a.Rows+b.Rows, stride
	case b.Rows == 1 && group > 0 && (a.Rows == 1 || a.Stride == a.Cols) && b.Offset == a.Offset+a.Rows*a.Cols && a.Cols%group == 0:
		a.Cols = a.Rows*a.Cols + b.Cols
		a.Rows, a.Stride = 1, a.Cols
	default:
		return false
	}
	return true
}

// finish returns the ops that have pieces. An op that has no Encoded span yet gets
// the shortest one that covers its pieces.
func finish(builders []opBuilder) (ops []Op) {
	for i := range builders {
		op := &builders[i].Op
		if len(op.Pieces) == 0 {
			continue
		}
		if op.Encoded.Bytes == 0 {
			op.Encoded.At = slices.Min(op.Offsets)
		}
		for j, p := range op.Pieces {
			op.Offsets[j] -= op.Encoded.At
			op.Encoded.Bytes = max(op.Encoded.Bytes, op.Offsets[j]+op.Codec.Size(p.Rows, p.Cols))
		}
		op.Offsets = unlessPacked(op.Offsets, op.Codec, op.Pieces)
		op.SummandOffsets = unlessPacked(op.SummandOffsets, op.Sum.Spec, op.Pieces)
		ops = append(ops, *op)
	}
	return ops
}

// unlessPacked returns the offsets, or nil if they put the pieces back to back from 0.
func unlessPacked(offsets []int, codec format.Spec, pieces []format.Piece) []int {
	at := 0
	for i, offset := range offsets {
		if offset != at {
			return offsets
		}
		at += codec.Size(pieces[i].Rows, pieces[i].Cols)
	}
	return nil
}

// opsByCodec collects a step of an all-to-all into one op for each codec.
type opsByCodec struct {
	*chunks
	ops   []opBuilder // in the order of the codecs
	apart bool
}

// opsByCodec starts a step's ops, which are all like the one given but for their codecs.
func (b *builder) opsByCodec(c *chunks, like Op) opsByCodec {
	l := opsByCodec{c, make([]opBuilder, len(c.codecs)), b.Link.Apart}
	for i := range l.ops {
		like.Codec = c.codecs[i]
		l.ops[i] = newOp(like)
	}
	return l
}

// add lists a part whose bytes start at a place in the workspace.
func (l *opsByCodec) add(p *part, at int) {
	op, pieces, end := &l.ops[p.codec], l.of(p), at+p.bytes
	if l.apart {
		op.separate()
	}
	last := len(pieces) - 1
	for i := range last {
		bytes := op.Codec.Size(pieces[i].Rows, pieces[i].Cols)
		op.add(&pieces[i], Span{at, bytes})
		at += bytes
	}
	op.add(&pieces[last], Span{at, end - at})
}

func (l *opsByCodec) done() []Op { return finish(l.ops) }
