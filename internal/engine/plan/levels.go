package plan

import (
	"slices"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// The stages of a reduction in two levels. Shards and their owners are as in the
// flat form. In every domain one rank holds each shard, and only that one sends
// or receives it across domains.

// held returns the parts of chunk k that a rank of this domain holds, by owner.
func (r *reduction) held(k, holder int) []part {
	if r.holdings == nil {
		r.holdings = make([]map[int][]part, r.chunks)
		for k := range r.holdings {
			r.holdings[k] = map[int][]part{}
			for _, p := range r.cut.at(k) {
				holder := r.Domains.holder(r.Domains.of[r.Rank], p.rank)
				r.holdings[k][holder] = append(r.holdings[k][holder], p)
			}
		}
	}
	return r.holdings[k][holder]
}

func (r *reduction) neighbours() []int { return r.Domains.members[r.Domains.of[r.Rank]] }

func (r *reduction) values(parts []part) (values int) {
	for i := range parts {
		values += count(r.cut.of(&parts[i]))
	}
	return values
}

// mostHeld returns the most that measure gives for what this rank holds of any chunk.
func (r *reduction) mostHeld(measure func([]part) int) (most int) {
	for k := range r.chunks {
		most = max(most, measure(r.held(k, r.Rank)))
	}
	return most
}

func (r *reduction) mostOwned() int {
	return r.cut.peak(func(parts []part) int { return r.own(parts).bytes })
}

// scatterInLevels returns the stages that bring each domain's sum of a shard,
// encoded by like, to the shard's owner.
func (r *reduction) scatterInLevels(like Op) ([]stage, terms) {
	inside, summands := r.scatterInside()
	domains := len(r.Domains.members)
	outbox, inbox := r.outbox(r.mostHeld(totalBytes)), r.inbox(domains*r.mostOwned(), 1)
	like.Sum.Spec, like.Sum.Terms, like.Feedback = r.Exact, summands.count, r.Feedback
	like.Scratch = r.scratch(r.Exact, r.mostHeld(r.values))
	// Terms are added in the order of the domains, whoever holds them. A collective delivers in that of the ranks.
	shape := Pairs
	if r.Domains.consecutive() {
		shape = r.shape(AllToAll)
	}
	return []stage{inside, func(k int) ([]Op, *Round) {
		held, bytes := r.held(k, r.Rank), r.own(r.cut.at(k)).bytes
		round := &Round{Shape: shape, In: Span{At: inbox.at(k)}}
		for domain := range domains {
			r.expect(round, r.Domains.holder(domain, r.Rank), bytes)
		}
		ops := opList{like: like}
		ops.like.Summands = Span{summands.at(k), summands.count * r.Exact.Size(1, r.values(held))}
		r.send(round, &ops, r.cut, held, outbox.at(k), inbox.at(k)+r.Domains.of[r.Rank]*bytes)
		return ops.done(), round
	}}, terms{inbox, domains}
}

// scatterInside returns the stage that brings a domain's copies of each shard,
// unrounded, to its holder.
func (r *reduction) scatterInside() (stage, terms) {
	neighbours := r.neighbours()
	outbox := r.outbox(r.Exact.Size(1, r.cut.peak(r.values)))
	inbox := r.inbox(len(neighbours)*r.Exact.Size(1, r.mostHeld(r.values)), 1)
	return func(k int) ([]Op, *Round) {
		round := &Round{Shape: r.shape(AllToAll), In: Span{At: inbox.at(k)}}
		exact, parts := &chunks{codecs: []format.Spec{r.Exact}}, []part(nil)
		bytes := r.Exact.Size(1, r.values(r.held(k, r.Rank)))
		for _, holder := range neighbours {
			r.expect(round, holder, bytes)
			first, held := len(exact.pieces), r.held(k, holder)
			for i := range held {
				exact.pieces = append(exact.pieces, r.cut.of(&held[i])...)
			}
			if pieces := exact.pieces[first:]; len(pieces) > 0 {
				parts = append(parts, part{rank: holder, bytes: size(r.Exact, pieces), first: int32(first), end: int32(len(exact.pieces))})
			}
		}
		// Under feedback this pays in the whole residual, also where a flat call left it.
		ops := r.encoding()
		r.send(round, &ops, exact, parts, outbox.at(k), inbox.at(k)+slices.Index(neighbours, r.Rank)*bytes)
		return ops.done(), round
	}, terms{inbox, len(neighbours)}
}

// gatherInLevels is gather, with each shard sent once to each domain. Its holder
// there passes the same bytes on.
func (r *reduction) gatherInLevels(encode func(k, at int) []Op, decodes opList) []stage {
	neighbours, shape := r.neighbours(), r.shape(Spread)
	var holders []int // of this rank's shard
	for domain := range r.Domains.members {
		holders = append(holders, r.Domains.holder(domain, r.Rank))
	}
	slices.Sort(holders)

	// This rank's shard lies among those that it holds, and those among all. A
	// collective copies them there, and otherwise they are put there at once.
	all := r.inbox(r.cut.peak(totalBytes), 2)
	heldAt := func(k int) int {
		at := all.at(k)
		for _, holder := range neighbours[:slices.Index(neighbours, r.Rank)] {
			at += totalBytes(r.held(k, holder))
		}
		return at
	}
	ownAt := func(k int) int {
		held := r.held(k, r.Rank)
		before, _ := r.search(held)
		return heldAt(k) + totalBytes(held[:before])
	}
	if shape == Spread {
		heldAt, ownAt = r.inbox(r.mostHeld(totalBytes), 2).at, r.outbox(r.mostOwned()).at
	}

	return []stage{func(k int) ([]Op, *Round) {
		round := r.spread(shape, Span{ownAt(k), r.own(r.cut.at(k)).bytes}, holders, heldAt(k))
		for _, p := range r.held(k, r.Rank) {
			r.expect(round, p.rank, p.bytes)
		}
		return encode(k, round.Out.At), round
	}, func(k int) ([]Op, *Round) {
		round := r.spread(shape, Span{heldAt(k), totalBytes(r.held(k, r.Rank))}, neighbours, all.at(k))
		for _, holder := range neighbours {
			r.expect(round, holder, totalBytes(r.held(k, holder)))
		}
		return nil, round
	}, func(k int) ([]Op, *Round) {
		ops, at := decodes, all.at(k)
		for _, holder := range neighbours {
			for _, p := range r.held(k, holder) {
				ops.add(r.cut, &p, at)
				at += p.bytes
			}
		}
		return ops.done(), nil
	}}
}

// spread starts a round that sends the same bytes to several ranks, and whose arrivals begin at in.
func (r *reduction) spread(shape Shape, out Span, to []int, in int) *Round {
	round := &Round{Shape: shape, Out: out, In: Span{At: in}}
	for _, peer := range to {
		if out.Bytes > 0 && (peer != r.Rank || shape != Pairs) {
			round.Send = append(round.Send, Message{peer, out})
		}
	}
	return round
}
