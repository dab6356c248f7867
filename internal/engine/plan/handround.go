package plan

// In two levels a holder decodes its shards of the codec delta, and hands their plain values round its
// domain. That has two forms. A chunk's values are packed side by side in the workspace, which suits any
// link and any domains. Or the domain gathers in place in the destination, once all chunks are decoded.

// callsPerChunk estimates how many calls that start as one cost the host as much as a packed chunk does.
const callsPerChunk = 8

// suitsInPlace reports whether to gather in the destination, in place of packing the chunks as they are cut.
// That spares a copy of the whole tensor and most of the rounds, but takes a call for each domain.
func (x *changes) suitsInPlace() bool {
	shape, level := x.shapeOf(Domain, true)
	return shape == Gather && level == Domain && x.Domains.consecutive() && x.chunks > 1 && x.Held <= callsPerChunk*x.chunks
}

// packs reports whether this rank hands values round through the workspace.
func (x *changes) packs() bool { return len(x.local) > 1 && !x.inPlace }

// gatherInPlace ends the plan with the round that fills the destination.
func (x *changes) gatherInPlace() {
	p, shard := x.plan, x.Values*x.Source.Size()
	round := &Round{Shape: InPlace, Level: Domain, Stage: 1, In: Span{0, len(x.local) * shard}, Out: Span{x.place * shard, shard}}
	p.Steps[len(p.Steps)-1].Start = round
	p.Steps = append(p.Steps, Step{Await: round})
	p.Bytes += x.Held * (round.In.Bytes - shard)
}

// inPlain is where the values of a local rank's shards lie while they are packed.
func (x *changes) inPlain(k, place, held int) Place {
	for _, earlier := range x.held[:place] {
		held += len(earlier)
	}
	return Place{InWorkspace, x.plain.at(k) + held*x.count(k)*x.Source.Size()}
}

// handRound returns the round that carries the packed values of chunk k.
func (x *changes) handRound(k int) *Round {
	round, bytes := new(Round), x.count(k)*x.Source.Size()
	if !x.packs() || bytes == 0 {
		return round
	}
	round.Shape, round.Level = x.shapeOf(Domain, true)
	round.In, round.Out = Span{x.plain.at(k), x.Senders * bytes}, Span{x.inPlain(k, x.place, 0).At, x.Held * bytes}
	for place, peer := range x.local {
		if len(x.held[place]) > 0 {
			round.Root = peer
		}
		if peer != x.Rank && x.Held > 0 {
			round.Send = append(round.Send, Message{peer, round.Out})
		}
		if peer != x.Rank && len(x.held[place]) > 0 {
			round.Recv = append(round.Recv, Message{peer, Span{x.inPlain(k, place, 0).At, len(x.held[place]) * bytes}})
		}
	}
	return round
}

// unpack copies the values that have been handed round to the destination.
func (x *changes) unpack(k int) ([]Op, *Round) {
	work, bytes := Changes{Chunk: k}, x.count(k)*x.Source.Size()
	if !x.packs() || bytes == 0 {
		return nil, nil
	}
	for place, senders := range x.held {
		first := x.inPlain(k, place, 0)
		for i, sender := range senders {
			if sender != x.Rank {
				work.Copies = append(work.Copies, Copy{x.inDestination(k, sender), Place{InWorkspace, first.At + i*bytes}, bytes})
			}
		}
	}
	return x.op(work), nil
}
