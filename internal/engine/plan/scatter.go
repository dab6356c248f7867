package plan

import "github.com/mxcomm/mxcomm/internal/codec/format"

// terms is where the copies of this rank's shard arrive, in the order of their sum.
type terms struct {
	ring
	count int
}

// scatter returns the stages that bring every shard's terms to its owner, and
// the factors that are still to be applied.
func (r *reduction) scatter() (_ []stage, _ terms, early, late float32) {
	early, late = r.factors()
	if r.nested {
		stages, terms := r.scatterInLevels(Op{Sum: format.Sum{Factor: early, Limit: r.limit(late)}})
		return stages, terms, 1, late
	}
	outbox := r.outbox(r.cut.peak(totalBytes))
	inbox := r.inbox(r.Ranks*r.mostOwned(), 1)
	return []stage{func(k int) ([]Op, *Round) {
		round, bytes := &Round{Shape: r.shape(AllToAll), In: Span{At: inbox.at(k)}}, r.own(r.cut.at(k)).bytes
		for peer := range r.Ranks {
			r.expect(round, peer, bytes)
		}
		ops := r.encoding()
		r.send(round, &ops, r.cut, r.cut.at(k), outbox.at(k), inbox.at(k)+r.Rank*bytes)
		return ops.done(), round
	}}, terms{inbox, r.Ranks}, early, late
}

// scatterInLevels returns the stages that bring each domain's sum of a shard,
// encoded by like, to the shard's owner.
func (r *reduction) scatterInLevels(like Op) ([]stage, terms) {
	inside, summands := r.scatterInside()
	outbox, inbox := r.outbox(r.mostHeld(totalBytes)), r.inbox(len(r.holders)*r.mostOwned(), 1)
	like.Sum.Spec, like.Sum.Terms, like.Feedback = r.Exact, summands.count, r.Feedback
	like.Scratch = r.scratch(r.Exact, r.mostHeld(r.values))
	// Terms are added in the order of the domains. A rail delivers them in that order,
	// but the whole group's collective does so only if the domains follow one another.
	ordered := r.inner || r.Domains.consecutive()
	return []stage{inside, func(k int) ([]Op, *Round) {
		held, bytes := r.held[k][r.place], r.own(r.cut.at(k)).bytes
		round := &Round{Level: r.across, In: Span{At: inbox.at(k)}}
		// The ranks of a rail hold the same parts, so all of them leave out a collective of no bytes.
		if idle := r.inner && len(held) == 0; ordered && !idle {
			round.Shape = r.shape(AllToAll)
		}
		for _, holder := range r.holders {
			r.expect(round, holder, bytes)
		}
		ops := opList{like: like}
		ops.like.Summands = Span{summands.at(k), summands.count * r.Exact.Size(1, r.values(held))}
		r.send(round, &ops, r.cut, held, outbox.at(k), inbox.at(k)+r.Domains.of[r.Rank]*bytes)
		return ops.done(), round
	}}, terms{inbox, len(r.holders)}
}

// scatterInside returns the stage that brings a domain's copies of each shard,
// unrounded, to its holder.
func (r *reduction) scatterInside() (stage, terms) {
	outbox := r.outbox(r.Exact.Size(1, r.cut.peak(r.values)))
	inbox := r.inbox(len(r.local)*r.Exact.Size(1, r.mostHeld(r.values)), 1)
	return func(k int) ([]Op, *Round) {
		round := &Round{Shape: r.shape(AllToAll), Level: r.inside, In: Span{At: inbox.at(k)}}
		exact, parts := &chunks{codecs: []format.Spec{r.Exact}}, []part(nil)
		bytes := r.Exact.Size(1, r.values(r.held[k][r.place]))
		for place, holder := range r.local {
			r.expect(round, holder, bytes)
			first, held := len(exact.pieces), r.held[k][place]
			for i := range held {
				exact.pieces = append(exact.pieces, r.cut.of(&held[i])...)
			}
			if pieces := exact.pieces[first:]; len(pieces) > 0 {
				parts = append(parts, part{rank: holder, bytes: size(r.Exact, pieces), first: int32(first), end: int32(len(exact.pieces))})
			}
		}
		// Under feedback this pays in the whole residual, also where a flat call left it.
		ops := r.encoding()
		r.send(round, &ops, exact, parts, outbox.at(k), inbox.at(k)+r.place*bytes)
		return ops.done(), round
	}, terms{inbox, len(r.local)}
}
