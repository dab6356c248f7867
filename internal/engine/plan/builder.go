package plan

// slotAlign keeps every slot on a boundary that suits any kernel or link.
const slotAlign = 256

// builder lays out a plan's workspace and orders its steps.
//
// Every chunk passes through the same stages, with a round between each two.
// A stage runs Link.Lag chunks behind the one before it, so that the kernels
// have work while a round travels.
type builder struct {
	Params
	plan   *Plan
	chunks int
}

// A stage returns the ops that chunk k needs after the previous stage's round, and
// the round that follows them. The last stage has no round.
type stage func(k int) ([]Op, *Round)

// schedule interleaves the stages of all chunks into the steps of the plan.
func (b *builder) schedule(stages ...stage) *Plan {
	p, lag := b.plan, b.Link.Lag
	p.Steps = make([]Step, 0, len(stages)*b.chunks)
	inFlight := make([]*Round, 0, (len(stages)-1)*b.chunks)
	for tick := range b.chunks + lag*(len(stages)-1) {
		for s, stage := range stages {
			k := tick - s*lag
			if k < 0 || k >= b.chunks {
				continue
			}
			var step Step
			if s > 0 {
				step.Await, inFlight = inFlight[0], inFlight[1:]
			}
			if step.Ops, step.Start = stage(k); step.Start != nil {
				step.Start.Stage, step.Start.Chunk = s, k
				inFlight = append(inFlight, step.Start)
				b.tally(step.Start)
			}
			p.Steps = append(p.Steps, step)
		}
	}
	return p
}

// tally adds a round's bytes to the plan's. A Gather sends a whole slot to every
// other rank, however little of it the message fills.
func (b *builder) tally(r *Round) {
	if r.Varies {
		return
	}
	if r.Shape == Gather {
		b.plan.Bytes += r.In.Bytes - r.Out.Bytes
		b.plan.Between += r.Out.Bytes * b.Domains.remotePeers(r.Level, b.Rank)
		return
	}
	home := b.Domains.Of(b.Rank)
	for i := range r.Send {
		m := &r.Send[i]
		if m.Peer != b.Rank {
			b.plan.Bytes += m.Bytes
		}
		if b.Domains.Of(m.Peer) != home {
			b.plan.Between += m.Bytes
		}
	}
}

// ring is a ring buffer in the workspace. It has a slot for each of the chunks that
// use it at one time.
type ring struct{ start, size, slots int }

func (r ring) at(k int) int { return r.start + k%r.slots*r.size }

// ring reserves so many slots of so many bytes.
func (b *builder) ring(bytes, slots int) ring {
	r := ring{b.plan.Workspace, roundUp(bytes, slotAlign), min(slots, b.chunks)}
	b.plan.Workspace += r.size * r.slots
	return r
}

// outbox reserves a ring for what a round sends.
func (b *builder) outbox(bytes int) ring { return b.ring(bytes, b.Link.Lag+1) }

// inbox reserves a ring for what a round receives. The bytes stay until so many of
// their chunk's rounds have ended, counting the one that brings them.
func (b *builder) inbox(bytes, rounds int) ring {
	return b.ring(bytes, rounds*b.Link.Lag+1+b.Link.Ahead)
}

// shape returns s where the link has collectives, and otherwise Pairs.
func (b *builder) shape(s Shape) Shape {
	if b.Link.Collectives {
		return s
	}
	return Pairs
}

// messages returns an empty list for the messages of chunk k. Most calls have only
// the first chunk, so its lists come from a pool.
func (b *builder) messages(k, count int) []Message {
	if k == 0 {
		return messagePool.get(b.Ranks)
	}
	return make([]Message, 0, count)
}

// notExpected stands for the place of the rank's own part, if it is not among the arrivals.
const notExpected = -1

// send adds a message for each part, back to back from out, and tells encode where
// each goes. Where no collective would copy it, the rank's own part goes straight
// to own, which is its place among the arrivals.
func (b *builder) send(r *Round, parts []part, out, own int, encode func(p *part, at int)) {
	r.Out.At, r.Scatters = out, true
	for i := range parts {
		p := &parts[i]
		if p.rank == b.Rank && r.Shape == Pairs && own != notExpected {
			encode(p, own)
			continue
		}
		at := out + r.Out.Bytes
		encode(p, at)
		r.Send = append(r.Send, Message{p.rank, Span{at, p.bytes}})
		r.Out.Bytes += p.bytes
	}
}

// expect adds a message that follows the round's earlier arrivals, and returns its place.
func (b *builder) expect(r *Round, peer, bytes int) int {
	at := r.In.At + r.In.Bytes
	if bytes > 0 && (peer != b.Rank || r.Shape != Pairs) {
		r.Recv = append(r.Recv, Message{peer, Span{at, bytes}})
	}
	r.In.Bytes += bytes
	return at
}
