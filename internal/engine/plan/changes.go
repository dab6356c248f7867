package plan

import (
	"slices"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// Shards describes a call of the codec delta: equal shards, of which each has one sender.
// A rank holds a base for every shard that it encodes or decodes.
type Shards struct {
	// Values is the length of each, and Senders their number.
	Values, Senders int
	// Held is how many of them this rank holds a base for. Sends is set if it sends one.
	Held  int
	Sends bool
	// Chunk is the most values of a shard in one round, and Lag is the link's.
	Chunk, Lag int
	// Receivers counts the ranks that get this rank's encoded shard, and Remote those in other domains.
	Receivers, Remote int
}

// Area names the memory in which some values lie.
type Area uint8

// The areas.
const (
	InWorkspace Area = iota
	InSource
	InDestination
)

// Place is a byte of an area.
type Place struct {
	Area Area
	At   int
}

// Change is one chunk of one shard, which travels as its changes from a base.
type Change struct {
	// Rank sends the shard, and Held numbers its base among this rank's.
	Rank, Held int
	// Offset is where the chunk starts in the shard. Both count values.
	Offset, Count int
	Values        Place
	// Message is the room for the encoded bytes, in the workspace.
	Message Span
}

// Copy moves values with all their bits. It has nothing to do if its two places are the same memory.
type Copy struct {
	To, From Place
	Bytes    int
}

// Changes is the work of an op under the codec delta. A chunk has one that Begins it and one
// that Ends it, and each lists all of the chunk's parts, so that their bases can be moved early.
type Changes struct {
	Chunk        int
	Begins, Ends bool
	// Own, if this rank has it, is encoded at the beginning, with Scratch.
	Own *Change
	// Arrivals are decoded at the end. They are in the order of their round's messages.
	Arrivals []Change
	// Inbox is where that round's In starts.
	Inbox int
	// Copies come last.
	Copies []Copy
}

// changes is the state of planning a call of the codec delta.
//
// In two levels a shard is encoded for one holder in each domain, as in any gather. The
// holder decodes it and hands the values round, so a domain keeps each base once.
type changes struct {
	builder
	Shards
	// root is the one sender of a broadcast, or Everyone.
	root int
	// local lists the ranks among which values are handed round, and held[i] the senders
	// whose shards local[i] holds. In one level, local is this rank alone.
	local     []int
	held      [][]int
	place     int // of this rank in local
	receivers []int
	inner     bool

	outbox, inbox, plain ring
	scratch              Span
}

// GatherChanges plans to fill the destination with every rank's source, of so many values, under the codec delta.
func GatherChanges(c Params, values int) *Plan {
	p := newChanges(c, values, Everyone).schedule()
	p.Send, p.Recv = Side{Layout: oneRun(c, values)}, Side{Layout: Runs(slices.Repeat([]int{values}, c.Ranks))}
	p.Values, p.StockBetween = (c.Ranks-1)*values, c.Domains.stockBetween(c.Rank, c.Ranks*values)
	return p
}

// BroadcastChanges plans to fill every rank's destination with the root's source, under the codec delta.
func BroadcastChanges(c Params, values, root int) *Plan {
	p := newChanges(c, values, root).schedule()
	p.Send = Side{Layout: oneRun(c, values)}
	p.Recv = p.Send
	if c.Rank == root { // A stock chain sends the tensor once to each rank, and into each other domain once.
		p.Values, p.StockBetween = (c.Ranks-1)*values, c.Domains.remotePeers(Rail, root)*values
	}
	return p
}

func oneRun(c Params, values int) Layout {
	counts := make([]int, c.Ranks)
	counts[c.Rank] = values
	return Runs(counts)
}

func newChanges(c Params, values, root int) *changes {
	x := &changes{builder: builder{Params: c, plan: &Plan{Codec: c.Exact, Encodes: true}}, root: root}
	x.assign()
	x.Values, x.Lag, x.Receivers = values, c.Link.Lag, len(x.receivers)
	x.Held, x.Sends = len(x.held[x.place]), slices.Contains(x.held[x.place], c.Rank)
	if c.Ranks == 1 {
		x.Held = 0
	}
	for _, rank := range x.receivers {
		if c.Domains.Of(rank) != c.Domains.Of(c.Rank) {
			x.Remote++
		}
	}
	x.cut()

	room := format.DeltaBound(x.Chunk, c.Source)
	if x.inbox = x.builder.inbox(x.Held*room, 1); x.Sends && x.Held > 0 {
		x.outbox = x.builder.outbox(room)
		if c.ChangesScratch != nil {
			slot := x.ring(c.ChangesScratch(x.Chunk, c.Source), 1)
			x.scratch = Span{slot.start, slot.size}
		}
	}
	if x.handsRound() {
		x.plain = x.builder.inbox(x.Senders*x.Chunk*c.Source.Size(), 1)
	}

	digest := mix(mix(mix(uint64(values))+uint64(root)) + uint64(c.Source))
	if c.Domains.Nested() {
		digest += c.Domains.digest
	}
	x.plan.Shards, x.plan.Changes = digest, &x.Shards
	for peer := range c.Ranks {
		x.plan.Balance += x.hashLeg(c.Rank, peer, digest) - x.hashLeg(peer, c.Rank, digest)
	}
	return x
}

// assign finds who holds which shard, and who gets this rank's.
func (x *changes) assign() {
	d, senders := x.Domains, []int{x.root}
	everyone := make([]int, x.Ranks)
	for rank := range everyone {
		everyone[rank] = rank
	}
	if x.root == Everyone {
		senders = everyone
	}
	x.Senders = len(senders)
	holders := everyone
	if x.local, x.held = []int{x.Rank}, [][]int{senders}; d.Nested() {
		home := d.of[x.Rank]
		x.local, x.place, x.inner = d.members[home], d.place(x.Rank), x.Link.Inner && d.Equal()
		x.held, holders = make([][]int, len(x.local)), nil
		for _, sender := range slices.SortedStableFunc(slices.Values(senders), func(a, b int) int { return d.of[a] - d.of[b] }) {
			place := d.place(d.holder(home, sender))
			x.held[place] = append(x.held[place], sender)
		}
		for domain := range d.members {
			holders = append(holders, d.holder(domain, x.Rank))
		}
	}
	if slices.Contains(senders, x.Rank) {
		x.receivers = slices.DeleteFunc(slices.Clone(holders), func(rank int) bool { return rank == x.Rank })
	}
}

// cut chooses chunks of whole tiles, and of about one size, whose messages suit the link at their longest.
func (x *changes) cut() {
	link := x.Link
	if !x.Domains.Nested() && link.Collectives {
		// A GPU has room for a round's bases too, and in one level those are as large as the round.
		// Two ranks then take six and a half rounds of memory, which this keeps under 256 MiB.
		link.RoundBytes = link.RoundBytes / 16 * 13
	}
	tiles := ceilDiv(x.Values, format.DeltaTile)
	most := max(1, link.chunk(x.Senders)/format.DeltaBound(format.DeltaTile, x.Source))
	x.chunks = max(1, ceilDiv(tiles, most))
	x.Chunk = min(x.Values, ceilDiv(tiles, x.chunks)*format.DeltaTile)
}

func (x *changes) handsRound() bool { return len(x.local) > 1 }

// count is the number of each shard's values in chunk k.
func (x *changes) count(k int) int { return min(x.Chunk, x.Values-k*x.Chunk) }

func (x *changes) schedule() *Plan {
	stages := []stage{x.encode, x.decode}
	// Ranks that share memory must take the same steps, even if some have nobody to hand values to.
	if x.Domains.Nested() {
		stages = append(stages, x.unpack)
	}
	return x.builder.schedule(stages...)
}

// op wraps some work, whose places in the workspace count from its start.
func (x *changes) op(work Changes) []Op {
	return []Op{{Changes: &work, Encoded: Span{0, x.plan.Workspace}, Scratch: x.scratch}}
}

func (x *changes) inSource(k int) Place { return Place{InSource, k * x.Chunk * x.Source.Size()} }

func (x *changes) inDestination(k, sender int) Place {
	if x.root != Everyone {
		sender = 0
	}
	return Place{InDestination, (sender*x.Values + k*x.Chunk) * x.Source.Size()}
}

// inPlain is where the values of a local rank's shards lie while they are handed round.
func (x *changes) inPlain(k, place, held int) Place {
	for _, earlier := range x.held[:place] {
		held += len(earlier)
	}
	return Place{InWorkspace, x.plain.at(k) + held*x.count(k)*x.Source.Size()}
}

// parts lists what this rank encodes and decodes of chunk k.
func (x *changes) parts(k int) Changes {
	work, room := Changes{Chunk: k}, format.DeltaBound(x.count(k), x.Source)
	if x.Held == 0 || x.count(k) == 0 {
		return work
	}
	work.Inbox = x.inbox.at(k)
	for i, sender := range x.held[x.place] {
		part := Change{sender, i, k * x.Chunk, x.count(k), x.inDestination(k, sender), Span{work.Inbox + i*room, room}}
		if sender == x.Rank {
			part.Values, part.Message.At = x.inSource(k), x.outbox.at(k)
			work.Own = &part
			continue
		}
		if x.handsRound() {
			part.Values = x.inPlain(k, x.place, i)
		}
		work.Arrivals = append(work.Arrivals, part)
	}
	return work
}

// shapeOf returns the shape and level of a round among the ranks of a level, or of the whole group in one level.
func (x *changes) shapeOf(level Level, hasMessages bool) (Shape, Level) {
	nested := x.Domains.Nested()
	if !x.inner {
		level = Whole
	}
	switch {
	case !hasMessages || !x.Link.Collectives || nested && !x.inner:
		return Pairs, level
	case x.root == Everyone:
		return Gather, level
	}
	return Broadcast, level
}

func (x *changes) encode(k int) ([]Op, *Round) {
	work, round := x.parts(k), &Round{Varies: true, Root: x.root}
	work.Begins = true
	round.In = Span{work.Inbox, x.Held * format.DeltaBound(x.count(k), x.Source)}
	for _, part := range work.Arrivals {
		round.Recv = append(round.Recv, Message{part.Rank, part.Message})
	}
	if work.Own != nil {
		round.Out = work.Own.Message
		for _, peer := range x.receivers {
			round.Send = append(round.Send, Message{peer, round.Out})
		}
	}
	round.Shape, round.Level = x.shapeOf(Rail, len(round.Send)+len(round.Recv) > 0)
	return x.op(work), round
}

func (x *changes) decode(k int) ([]Op, *Round) {
	work, bytes := x.parts(k), x.count(k)*x.Source.Size()
	if work.Ends = true; x.Sends && bytes > 0 {
		work.Copies = []Copy{{x.inDestination(k, x.Rank), x.inSource(k), bytes}}
		if x.handsRound() {
			work.Copies = append(work.Copies, Copy{x.inPlain(k, x.place, work.Own.Held), x.inSource(k), bytes})
		}
	}
	if !x.Domains.Nested() {
		return x.op(work), nil
	}
	round := new(Round)
	if !x.handsRound() || bytes == 0 {
		return x.op(work), round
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
	return x.op(work), round
}

// unpack copies the values that have been handed round to the destination.
func (x *changes) unpack(k int) ([]Op, *Round) {
	work, bytes := Changes{Chunk: k}, x.count(k)*x.Source.Size()
	if !x.handsRound() || bytes == 0 {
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
