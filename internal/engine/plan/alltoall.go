package plan

import (
	"slices"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// Exchange plans an all-to-all in which a rank knows only its own splits. It
// cannot know how many rounds the others need, and a collective hangs unless all
// ranks make it. So only the first round involves everyone; the rest are between
// the pairs that have more.
func Exchange(c Params, send, recv Layout) *Plan {
	return exchange(c, send, recv, limit{bytes: max(c.Link.chunk(c.Ranks), c.Link.PairChunk)}, 1)
}

// Pooled plans the all-to-all of a matrix in which rank r has dims[r] columns on
// one side, and batch[r] rows on the other. Every rank knows all of it, and so
// how many rounds there are. They take the same rows of every piece, so that the
// kernels pass once over columns that lie side by side.
func Pooled(c Params, send, recv Layout, batch, dims []int) *Plan {
	l, rounds := limit{bytes: c.Link.chunk(c.Ranks)}, 1
	if rows, cols := slices.Max(batch), slices.Max(dims); rows > 0 && cols > 0 {
		codec := c.codec(0, Everyone, rows*cols, cols)
		if l.rows = fit(rows, l.bytes/codec.Size(1, cols)); l.rows > 0 {
			rounds = ceilDiv(rows, l.rows)
		}
	}
	return exchange(c, send, recv, l, rounds)
}

// exchange plans an all-to-all. All ranks take part in its first rounds, whose number is shared.
func exchange(c Params, send, recv Layout, l limit, shared int) *Plan {
	b := &builder{Params: c, plan: c.newAllToAll(send, recv)}
	outs, ins := cut(&b.plan.Send, l), cut(&b.plan.Recv, l)
	defer partPool.put(outs.parts[0])
	defer partPool.put(ins.parts[0])
	b.chunks = max(len(outs.parts), len(ins.parts))
	if c.Link.Collectives {
		b.chunks = max(b.chunks, shared)
	}
	// A rank may send itself more than it expects. The balance reveals that only after
	// the first encode, which must then not write into the smaller place among the arrivals.
	ownAgrees := digest(send.Of(c.Rank)) == digest(recv.Of(c.Rank))
	outbox, inbox := b.outbox(outs.peak(totalBytes)), b.inbox(ins.peak(totalBytes), 1)
	return b.schedule(func(k int) ([]Op, *Round) {
		arrivals, own := ins.at(k), notExpected
		r := &Round{In: Span{At: inbox.at(k)}, Send: b.messages(k, len(outs.at(k))), Recv: b.messages(k, len(arrivals))}
		if k < shared {
			r.Shape = b.shape(AllToAll)
		}
		for i := range arrivals {
			if at := b.expect(r, arrivals[i].rank, arrivals[i].bytes); arrivals[i].rank == c.Rank && ownAgrees {
				own = at
			}
		}
		ops := b.opsByCodec(outs, Op{Feedback: c.Feedback, Rescale: true})
		b.send(r, outs.at(k), outbox.at(k), own, ops.add)
		return ops.done(), r
	}, func(k int) ([]Op, *Round) {
		ops, at, arrivals := b.opsByCodec(ins, Op{Decode: true, Terms: 1, Factor: c.Factor}), inbox.at(k), ins.at(k)
		for i := range arrivals {
			ops.add(&arrivals[i], at)
			at += arrivals[i].bytes
		}
		return ops.done(), nil
	})
}

// newAllToAll starts the plan of an all-to-all with its legs, its balance and its statistics.
func (c *Params) newAllToAll(send, recv Layout) *Plan {
	p := &Plan{Send: c.side(send, true), Recv: c.side(recv, false)}
	largest, most := c.Rank, 0
	for peer := range c.Ranks {
		out := send.Of(peer)
		p.Balance += c.hashLeg(c.Rank, peer, digest(out)) - c.hashLeg(peer, c.Rank, digest(recv.Of(peer)))
		if values := count(out); peer != c.Rank {
			if c.Domains.Of(peer) != c.Domains.Of(c.Rank) {
				p.StockBetween += values
			}
			if p.Values += values; values > most {
				largest, most = peer, values
			}
		}
	}
	p.Codec = c.Exact
	if pieces := send.Of(largest); len(pieces) > 0 && (largest != c.Rank || c.Ranks == 1) {
		p.Codec, p.Encodes = p.Send.Codec(largest), c.chosen(c.Rank, largest, count(pieces), pieces[0].Cols).Kind() != format.None
	}
	return p
}

// Verbatim plans an all-to-all of values that no kernel reads, each of so many
// bytes. Its one round goes straight from the source to the destination, where
// each rank's pieces must lie together, in rank order. It includes the rank's own.
func Verbatim(c Params, send, recv Layout, valueBytes int) *Plan {
	c.Policy = Fixed{}
	b := &builder{Params: c, plan: c.newAllToAll(send, recv), chunks: 1}
	r := &Round{Shape: b.shape(AllToAll)}
	messagesOf := func(l Layout, whole *Span) (messages []Message) {
		for peer := range c.Ranks {
			if bytes := valueBytes * l.Count(peer); bytes > 0 {
				messages = append(messages, Message{peer, Span{whole.Bytes, bytes}})
				whole.Bytes += bytes
			}
		}
		return messages
	}
	r.Send, r.Recv = messagesOf(send, &r.Out), messagesOf(recv, &r.In)
	return b.schedule(func(int) ([]Op, *Round) { return nil, r }, func(int) ([]Op, *Round) { return nil, nil })
}
