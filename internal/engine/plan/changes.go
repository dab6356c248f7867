package plan

import (
	"slices"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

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
	// inPlace is set if the values are handed round in the destination.
	inPlace bool

	outbox, inbox, heads, plain ring
	scratch                     Span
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
	if x.cut(); x.suitsInPlace() {
		x.inPlace = true
		x.cut()
	}
	if x.Batch = 1; x.hasHeads() { // The rank's messages of one batch take up to half a round.
		x.Batch = min(x.chunks, x.sharesRound()/2)
	}
	x.reserve()

	// The chunk's size is part of it, since the bases are laid out by chunks.
	digest := mix(mix(mix(mix(uint64(values))+uint64(root))+uint64(c.Source)) + uint64(x.Chunk))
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

// sharesRound is the number of shards whose chunks make up the largest round.
func (x *changes) sharesRound() int {
	if x.inPlace {
		return x.Held
	}
	return x.Senders
}

// cut chooses chunks of whole tiles, and of about one size, whose messages suit the link at their longest.
func (x *changes) cut() {
	link := x.Link
	if link.Collectives {
		// A GPU has room for the rounds' bases too. A call then takes up to six
		// and a half rounds of memory, which this keeps under 256 MiB.
		link.RoundBytes = link.RoundBytes / 16 * 13
	}
	tiles := ceilDiv(x.Values, format.DeltaTile)
	most := max(1, link.chunk(x.sharesRound())/format.DeltaBound(format.DeltaTile, x.Source))
	x.chunks = max(1, ceilDiv(tiles, most))
	x.Chunk = min(x.Values, ceilDiv(tiles, x.chunks)*format.DeltaTile)
}

// reserve lays out the workspace.
func (x *changes) reserve() {
	room := format.DeltaBound(x.Chunk, x.Source)
	if x.Arrivals() > 0 {
		x.inbox = x.builder.inbox(x.Held*room, 1)
	}
	if x.HoldsOwn() {
		x.outbox = x.ring(room, x.Batch+x.Lag)
		if x.ChangesScratch != nil {
			slot := x.ring(x.ChangesScratch(x.Chunk, x.Source), 1)
			x.scratch = Span{slot.start, slot.size}
		}
	}
	if x.hasHeads() {
		x.heads = x.ring(x.Held*x.Batch*x.headBytes(0), x.Lag+1)
	}
	if x.packs() {
		x.plain = x.builder.inbox(x.Senders*x.Chunk*x.Source.Size(), 1)
	}
}

// count is the number of each shard's values in chunk k.
func (x *changes) count(k int) int { return min(x.Chunk, x.Values-k*x.Chunk) }

func (x *changes) schedule() *Plan {
	stages := []stage{x.encode, x.decode}
	// Ranks that share memory must take the same steps, even if some have nobody to hand values to.
	if x.Domains.Nested() && !x.inPlace {
		stages = append(stages, x.unpack)
	}
	if x.builder.schedule(stages...); x.inPlace {
		x.gatherInPlace()
	}
	return x.plan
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

// parts lists what this rank encodes and decodes of chunk k.
func (x *changes) parts(k int) Changes {
	work := Changes{Chunk: k}
	if x.Held == 0 || x.count(k) == 0 {
		return work
	}
	if x.Arrivals() > 0 {
		work.Inbox = x.inbox.at(k)
	}
	for held, sender := range x.held[x.place] {
		if part := x.part(k, held); sender == x.Rank {
			work.Own = &part
		} else {
			work.Arrivals = append(work.Arrivals, part)
		}
	}
	return work
}

// part is chunk k of one of the shards that this rank holds.
func (x *changes) part(k, held int) Change {
	sender, room := x.held[x.place][held], format.DeltaBound(x.count(k), x.Source)
	part := Change{Rank: sender, Held: held, Offset: k * x.Chunk, Count: x.count(k)}
	if x.hasHeads() {
		part.Head = x.head(k, held)
	}
	if sender == x.Rank {
		part.Values, part.Message = x.inSource(k), Span{x.outbox.at(k), room}
		return part
	}
	if part.Values, part.Message = x.inDestination(k, sender), (Span{x.inbox.at(k) + held*room, room}); x.packs() {
		part.Values = x.inPlain(k, x.place, held)
	}
	return part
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
	if len(work.Arrivals) > 0 {
		round.In = Span{work.Inbox, x.Held * format.DeltaBound(x.count(k), x.Source)}
	}
	for _, part := range work.Arrivals {
		round.Recv = append(round.Recv, Message{part.Rank, part.Message})
	}
	if work.Own != nil {
		round.Out = work.Own.Message
		for _, peer := range x.receivers {
			round.Send = append(round.Send, Message{peer, round.Out})
		}
		round.Heads = x.beginBatch(&work)
	}
	round.Shape, round.Level = x.shapeOf(Rail, len(round.Send)+len(round.Recv) > 0)
	return x.op(work), round
}

func (x *changes) decode(k int) ([]Op, *Round) {
	work, size := x.parts(k), x.Source.Size()
	work.Ends, work.Checks = true, k == x.chunks-1 || x.packs()
	if _, first, end := x.batchOf(k); x.Sends && x.count(k) > 0 && k == end-1 {
		work.Copies = []Copy{{x.inDestination(first, x.Rank), x.inSource(first), ((k-first)*x.Chunk + x.count(k)) * size}}
	}
	if !x.Domains.Nested() || x.inPlace {
		return x.op(work), nil
	}
	if x.packs() && work.Own != nil {
		work.Copies = append(work.Copies, Copy{x.inPlain(k, x.place, work.Own.Held), x.inSource(k), x.count(k) * size})
	}
	return x.op(work), x.handRound(k)
}
