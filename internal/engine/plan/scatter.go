package plan

import "github.com/mxcomm/mxcomm/internal/codec/format"

// terms is where the copies of a part arrive, in the order of their sum.
type terms struct {
	ring
	count int
}

// of returns the place of chunk k's terms, each of so many bytes.
func (t terms) of(k, bytes int) Span { return Span{t.at(k), t.count * bytes} }

// scatter returns the stages that bring every shard's terms to its owner.
func (r *reduction) scatter() ([]stage, terms) {
	if r.nested {
		inside, summands := r.scatterInside()
		across, terms := r.scatterAcross(summands)
		return []stage{inside, across}, terms
	}
	outbox := r.outbox(r.cut.peak(totalBytes))
	inbox := r.inbox(r.Ranks*r.mostOwned(), 1)
	return []stage{func(k int) ([]Op, *Round) {
		round, bytes := &Round{Shape: r.shape(AllToAll), In: Span{At: inbox.at(k)}}, r.own(r.cut.at(k)).bytes
		for peer := range r.Ranks {
			r.expect(round, peer, bytes)
		}
		ops := r.newOps(section.fromSource)
		r.send(round, r.cut.at(k), outbox.at(k), inbox.at(k)+r.Rank*bytes, ops.add)
		return ops.done(), round
	}}, terms{inbox, r.Ranks}
}

// unroundedBytes is the size of some parts inside a domain. There a message has no
// sections: all its pieces lie back to back, in Exact.
func (r *reduction) unroundedBytes(parts []part) int { return r.Exact.Size(1, r.values(parts)) }

// scatterInside returns the stage that brings a domain's copies of each shard,
// unrounded, to its holder.
func (r *reduction) scatterInside() (stage, terms) {
	var outbox ring
	if !r.fromSource {
		outbox = r.outbox(r.cut.peak(r.unroundedBytes))
	}
	inbox := r.inbox(len(r.local)*r.mostHeld(r.unroundedBytes), 1)
	return func(k int) ([]Op, *Round) {
		round := &Round{Shape: r.shape(AllToAll), Level: r.inside, In: Span{At: inbox.at(k)}, FromSource: r.fromSource}
		bytes := r.unroundedBytes(r.held[k][r.place])
		var messages []part
		for place, holder := range r.local {
			r.expect(round, holder, bytes)
			if held := r.held[k][place]; len(held) > 0 {
				messages = append(messages, part{rank: holder, bytes: r.unroundedBytes(held)})
			}
		}
		if r.fromSource {
			start := r.cut.of(&r.held[k][0][0])[0].Offset
			r.send(round, messages, start*r.Source.Size(), notExpected, func(*part, int) {})
			round.Scatters = false
			return nil, round
		}
		// Under feedback this op adds the residual to every value, and not only to those
		// that this rank holds. A flat call may have left a residual anywhere.
		ops := r.newOps(func(s section) Op { return section{r.Exact, s.feedback}.fromSource() })
		r.send(round, messages, outbox.at(k), inbox.at(k)+r.place*bytes, func(message *part, at int) {
			r.copyUnrounded(ops, r.held[k][r.Domains.place(message.rank)], at)
		})
		return ops.done(), round
	}, terms{inbox, len(r.local)}
}

// copyUnrounded lists the pieces of a message inside a domain. One op serves both
// sections, unless only the rounded one has a residual.
func (r *reduction) copyUnrounded(l *sectionOps, held []part, at int) {
	l.startMessage()
	for i := range held {
		for _, piece := range r.cut.of(&held[i]) {
			op, bytes := &l.ops[roundedSection], r.Exact.Size(piece.Rows, piece.Cols)
			if r.Feedback {
				op = &l.ops[r.sectionOf(piece)]
			}
			op.add(&piece, Span{at, bytes})
			at += bytes
		}
	}
}

// scatterAcross returns the stage that adds a domain's copies of each shard, and
// brings the encoded sum to the shard's owner.
func (r *reduction) scatterAcross(summands terms) (stage, terms) {
	outbox, inbox := r.outbox(r.mostHeld(totalBytes)), r.inbox(len(r.holders)*r.mostOwned(), 1)
	scratch := r.scratch(r.Exact, r.mostHeld(r.values))
	// Terms are added in the order of the domains. A rail delivers them in that order,
	// but the whole group's collective does so only if the domains follow one another.
	ordered := r.inner || r.Domains.consecutive()
	return func(k int) ([]Op, *Round) {
		held, bytes := r.held[k][r.place], r.own(r.cut.at(k)).bytes
		round := &Round{Level: r.across, In: Span{At: inbox.at(k)}}
		// The ranks of a rail hold the same parts, so all of them leave out a collective of no bytes.
		if idle := r.inner && len(held) == 0; ordered && !idle {
			round.Shape = r.shape(AllToAll)
		}
		for _, holder := range r.holders {
			r.expect(round, holder, bytes)
		}
		l := r.newOps(func(s section) Op {
			early, _ := r.factors(s)
			sum := format.Sum{Spec: r.Exact, Terms: summands.count, Factor: early, Limit: r.limit(s)}
			return Op{Codec: s.codec, Sum: sum, Summands: summands.of(k, r.unroundedBytes(held)), Scratch: scratch, Feedback: s.feedback}
		})
		termAt := 0
		r.send(round, held, outbox.at(k), inbox.at(k)+r.Domains.of[r.Rank]*bytes, func(p *part, at int) {
			l.startMessage()
			for piece := range r.placed(p, at) {
				l.ops[piece.section].addSum(&piece.Piece, piece.place, termAt)
				termAt += r.Exact.Size(piece.Rows, piece.Cols)
			}
		})
		return l.done(), round
	}, terms{inbox, len(r.holders)}
}
