package plan

import (
	"iter"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// A reduction's message has two sections: first the bytes of its rounded pieces,
// then those of its exact ones. A step has at most one op for each section.
const (
	roundedSection = iota
	exactSection
	sections
)

// sectionAlign is the boundary on which an exact section starts and ends, so that
// the kernels can read it with wide loads in every term of a sum.
const sectionAlign = 16

// section says how the pieces of one section are encoded.
type section struct {
	codec    format.Spec
	feedback bool
}

// fromSource is the op that encodes a section's pieces from the source.
func (s section) fromSource() Op { return Op{Codec: s.codec, Feedback: s.feedback, Rescale: true} }

func (r *reduction) sectionOf(p format.Piece) int {
	if contains(r.exact, p.Offset) {
		return exactSection
	}
	return roundedSection
}

func (r *reduction) codecOf(p format.Piece) format.Spec { return r.sections[r.sectionOf(p)].codec }

// measure returns where the exact section of a message of these pieces starts, and the message's bytes.
func (r *reduction) measure(pieces []format.Piece) (exactAt, bytes int) {
	var sizes [sections]int
	for _, p := range pieces {
		s := r.sectionOf(p)
		sizes[s] += r.sections[s].codec.Size(p.Rows, p.Cols)
	}
	if sizes[exactSection] == 0 {
		return sizes[roundedSection], sizes[roundedSection]
	}
	exactAt = roundUp(sizes[roundedSection], sectionAlign)
	return exactAt, exactAt + roundUp(sizes[exactSection], sectionAlign)
}

// placedPiece is a piece with its section and the place of its bytes.
type placedPiece struct {
	format.Piece
	section int
	place   Span
}

// placed yields the pieces of a part whose message starts at a place in the workspace.
func (r *reduction) placed(p *part, at int) iter.Seq[placedPiece] {
	return func(yield func(placedPiece) bool) {
		exactAt, _ := r.measure(r.cut.of(p))
		next := [sections]int{roundedSection: at, exactSection: at + exactAt}
		for _, piece := range r.cut.of(p) {
			s := r.sectionOf(piece)
			bytes := r.sections[s].codec.Size(piece.Rows, piece.Cols)
			if !yield(placedPiece{piece, s, Span{next[s], bytes}}) {
				return
			}
			next[s] += bytes
		}
	}
}

// sectionOps collects a step of a reduction into one op for each section.
type sectionOps struct {
	r   *reduction
	ops [sections]opBuilder
}

// newOps starts a step with the op that op gives for each section.
func (r *reduction) newOps(op func(section) Op) *sectionOps {
	l := &sectionOps{r: r}
	for i, s := range r.sections {
		l.ops[i] = newOp(op(s))
	}
	return l
}

// startMessage keeps pieces from being joined across messages, if the link needs that.
func (l *sectionOps) startMessage() {
	if l.r.Link.Apart {
		for i := range l.ops {
			l.ops[i].separate()
		}
	}
}

// add lists a part whose message starts at a place in the workspace.
func (l *sectionOps) add(p *part, at int) {
	l.startMessage()
	for piece := range l.r.placed(p, at) {
		l.ops[piece.section].add(&piece.Piece, piece.place)
	}
}

func (l *sectionOps) done() []Op { return finish(l.ops[:]) }

// onOwn returns the ops on this rank's part of chunk k, whose message starts at a place
// in the workspace. Their pieces count from the start of the rank's shard. If they
// encode a sum, each of its terms is laid out like the message.
func (r *reduction) onOwn(k, at int, op func(section) Op) []Op {
	l := r.newOps(op)
	for piece := range r.placed(r.own(r.cut.at(k)), at) {
		piece.Offset -= r.origin
		if op := &l.ops[piece.section]; op.Sum.Terms > 0 {
			op.addSum(&piece.Piece, piece.place, piece.place.At-at)
		} else {
			op.add(&piece.Piece, piece.place)
		}
	}
	return l.done()
}
