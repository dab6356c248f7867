package plan

import "slices"

// A rail's Gather may send one byte of padding for this many bytes of shards.
// Beyond that the rail takes a Spread, which pads nothing but costs a copy.
const bytesPerPadding = 200

// encodeOwn returns the ops that encode this rank's part of chunk k to a place in the workspace.
type encodeOwn func(k, at int) []Op

// gather returns the stages that encode this rank's shard, bring every shard to
// every rank, and decode them with the ops that decode gives.
func (r *reduction) gather(encode encodeOwn, decode func(section) Op) []stage {
	if r.nested {
		return r.gatherInLevels(encode, decode)
	}
	everyone := make([]int, r.Ranks)
	for rank := range everyone {
		everyone[rank] = rank
	}
	buffer := func(k int) *gatherBuffer {
		return r.inSlots(r.shape(Gather), r.cut.at(k), r.Ranks, func(rank int) int { return rank })
	}
	inbox := r.inbox(r.Ranks*r.cut.peak(widest), 1)
	return []stage{func(k int) ([]Op, *Round) {
		all := buffer(k)
		round := r.gatherRound(all, Whole, everyone, inbox.at(k)+all.own.At, inbox.at(k))
		return encode(k, round.Out.At), round
	}, func(k int) ([]Op, *Round) {
		ops, all := r.newOps(decode), buffer(k)
		for i := range all.parts {
			ops.add(&all.parts[i], inbox.at(k)+all.at[i])
		}
		return ops.done(), nil
	}}
}

// gatherInLevels is gather, with each shard sent once to each domain. Its holder
// there passes the same bytes on to the other ranks of the domain.
//
// This rank's shard lies among those that it holds, and those among all shards.
// Each is written where it belongs in the next, unless a Spread will copy it there.
func (r *reduction) gatherInLevels(encode encodeOwn, decode func(section) Op) []stage {
	holders := r.holders
	if !r.inner {
		holders = slices.Sorted(slices.Values(holders))
	}
	across, inside := make([][]*gatherBuffer, r.chunks), make([]*gatherBuffer, r.chunks)
	var allBytes, heldBytes, ownBytes int
	for k := range r.chunks {
		across[k], inside[k] = r.levelBuffers(k)
		allBytes = max(allBytes, inside[k].bytes)
		if inside[k].shape == Spread {
			heldBytes = max(heldBytes, inside[k].own.Bytes)
		}
		if held := across[k][r.place]; held.shape == Spread {
			ownBytes = max(ownBytes, held.own.Bytes)
		}
	}
	allBox, heldBox, ownBox := r.inbox(allBytes, 2), r.inbox(heldBytes, 2), r.outbox(ownBytes)
	heldAt := func(k int) int { return inside[k].sendsFrom(allBox.at(k), heldBox.at(k)) }

	return []stage{func(k int) ([]Op, *Round) {
		held := across[k][r.place]
		round := r.gatherRound(held, r.across, holders, held.sendsFrom(heldAt(k), ownBox.at(k)), heldAt(k))
		return encode(k, round.Out.At), round
	}, func(k int) ([]Op, *Round) {
		return nil, r.gatherRound(inside[k], r.inside, r.local, heldAt(k), allBox.at(k))
	}, func(k int) ([]Op, *Round) {
		ops := r.newOps(decode)
		for place, held := range across[k] {
			for i := range held.parts {
				ops.add(&held.parts[i], allBox.at(k)+inside[k].at[place]+held.at[i])
			}
		}
		return ops.done(), nil
	}}
}

// levelBuffers lays out chunk k of a gather in two levels. Across has what each rank
// of this domain receives from the other domains, and inside has those buffers as its parts.
func (r *reduction) levelBuffers(k int) (across []*gatherBuffer, inside *gatherBuffer) {
	var parts []part
	for place, holder := range r.local {
		across = append(across, r.acrossBuffer(r.held[k][place]))
		parts = append(parts, part{rank: holder, bytes: across[place].bytes})
	}
	if r.inner && r.Link.Collectives {
		return across, r.inSlots(Gather, parts, len(r.local), r.Domains.place)
	}
	return across, r.backToBack(r.shape(Spread), parts)
}

// acrossBuffer lays out the parts that one rank holds. All ranks of a rail hold
// the same parts, and so choose the same shape.
func (r *reduction) acrossBuffer(held []part) *gatherBuffer {
	if !r.inner || !r.Link.Collectives {
		return r.backToBack(r.shape(Spread), held)
	}
	bytes, domains := totalBytes(held), len(r.holders)
	switch padding := domains*widest(held) - bytes; {
	case bytes == 0:
		return r.backToBack(Pairs, held)
	case padding > bytes/bytesPerPadding:
		return r.backToBack(Spread, held)
	}
	return r.inSlots(Gather, held, domains, r.Domains.Of)
}

// gatherBuffer says where a round that gathers leaves each rank's part. Places
// count from the start of the buffer.
type gatherBuffer struct {
	shape Shape
	parts []part
	at    []int // of each part
	own   Span  // this rank's part, or its whole slot
	bytes int
}

// backToBack lays parts out with no padding.
func (r *reduction) backToBack(shape Shape, parts []part) *gatherBuffer {
	g := &gatherBuffer{shape: shape, parts: parts, at: make([]int, len(parts))}
	for i, p := range parts {
		if g.at[i] = g.bytes; p.rank == r.Rank {
			g.own = Span{g.bytes, p.bytes}
		}
		g.bytes += p.bytes
	}
	return g
}

// inSlots gives each of so many ranks an equal slot, at its index in the communicator.
func (r *reduction) inSlots(shape Shape, parts []part, ranks int, index func(rank int) int) *gatherBuffer {
	slot := widest(parts)
	g := &gatherBuffer{shape: shape, parts: parts, at: make([]int, len(parts)), own: Span{index(r.Rank) * slot, slot}, bytes: ranks * slot}
	for i, p := range parts {
		g.at[i] = index(p.rank) * slot
	}
	return g
}

// sendsFrom returns where this rank's part must lie before the round, if the
// buffer starts at in. A Spread cannot work in place, and takes it from the outbox.
func (g *gatherBuffer) sendsFrom(in, outbox int) int {
	if g.shape == Spread {
		return outbox
	}
	return in + g.own.At
}

// gatherRound sends this rank's part from out to the peers, and fills the buffer at in.
func (r *reduction) gatherRound(g *gatherBuffer, level Level, peers []int, out, in int) *Round {
	round := &Round{Shape: g.shape, Level: level, Out: Span{out, g.own.Bytes}, In: Span{in, g.bytes}}
	travels := func(peer, bytes int) bool { return bytes > 0 && (peer != r.Rank || g.shape == Spread) }
	ownBytes := 0
	for i, p := range g.parts {
		if p.rank == r.Rank {
			ownBytes = p.bytes
		}
		if travels(p.rank, p.bytes) {
			round.Recv = append(round.Recv, Message{p.rank, Span{in + g.at[i], p.bytes}})
		}
	}
	for _, peer := range peers {
		if travels(peer, ownBytes) {
			round.Send = append(round.Send, Message{peer, Span{out, ownBytes}})
		}
	}
	return round
}

func widest(parts []part) (bytes int) {
	for i := range parts {
		bytes = max(bytes, parts[i].bytes)
	}
	return bytes
}
