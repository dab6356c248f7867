package plan

import (
	"slices"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// opList gathers pieces into as few ops as there are codecs, and as few pieces
// as give the same bytes: a launch on a GPU takes a limited number.
type opList struct {
	like Op // what the ops share
	ops  []Op
	// With apart set, the pieces of two parts are never joined.
	apart bool
	// The last op that was added to, its codec and that one's group.
	op    *Op
	codec *format.Spec
	group int
}

// add lists a part whose bytes start at a place in the workspace.
func (l *opList) add(c *chunks, p *part, at int) {
	l.addPieces(&c.codecs[p.codec], c.of(p), Span{at, p.bytes})
}

func (l *opList) addPieces(codec *format.Spec, pieces []format.Piece, place Span) {
	if codec != l.codec {
		i := slices.IndexFunc(l.ops, func(op Op) bool { return op.Codec == *codec })
		if i < 0 {
			i, l.ops = len(l.ops), append(l.ops, l.like)
			l.ops[i].Codec = *codec
		}
		l.op, l.codec, l.group = &l.ops[i], codec, codec.Group()
	}
	// Until done, Offsets count from the workspace's start and Encoded.At is where the last piece ends.
	op, at := l.op, place.At
	for i := range pieces {
		if last := len(op.Pieces) - 1; last < 0 || l.apart && i == 0 || at != op.Encoded.At || !merge(&op.Pieces[last], &pieces[i], l.group) {
			op.Pieces, op.Offsets = append(op.Pieces, pieces[i]), append(op.Offsets, at)
		}
		if i+1 < len(pieces) {
			at += codec.Size(pieces[i].Rows, pieces[i].Cols)
			op.Encoded.At = at
		}
	}
	op.Encoded.At = place.At + place.Bytes
}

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

func (l *opList) done() []Op {
	for i := range l.ops {
		op := &l.ops[i]
		start, packed := slices.Min(op.Offsets), true
		op.Encoded = Span{At: start}
		for j, p := range op.Pieces {
			op.Offsets[j] -= start
			packed = packed && op.Offsets[j] == op.Encoded.Bytes
			op.Encoded.Bytes = max(op.Encoded.Bytes, op.Offsets[j]+op.Codec.Size(p.Rows, p.Cols))
		}
		if packed {
			op.Offsets = nil
		}
	}
	return l.ops
}

// encoding starts a list of encodes from the source.
func (b *builder) encoding() opList {
	return opList{like: Op{Feedback: b.Feedback, Rescale: true}}
}

// decoding starts a list of decodes into the destination.
func (b *builder) decoding(factor float32) opList {
	return opList{like: Op{Decode: true, Terms: 1, Factor: factor}, apart: b.Link.Apart}
}
