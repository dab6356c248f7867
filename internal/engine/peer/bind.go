package peer

import (
	"cmp"
	"slices"

	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// Workspace says where a plan's spans lie.
type Workspace struct {
	// Out and In are the address of the workspace. In a verbatim plan they are
	// those of the source and the destination.
	Out, In uintptr
	// InPlace is set if the kernels can reach the windows. If not, every message
	// is copied, and the caller may run the plan's own ops in place of Compute.
	InPlace bool
	// Turn is added to every slot number, so that consecutive calls can start in different
	// slots. It must be the same on all members, and 0 in a script that is replayed.
	Turn int
}

// Bind makes the script of a plan whose link has the geometry's Lag, is Apart,
// and has no Collectives.
//
// All ranks take a plan's steps in one order, and each wait in a script is for
// something that a peer does earlier in that order. So scripts cannot deadlock.
func (l *Link) Bind(p *plan.Plan, w Workspace) *Script {
	b := binder{Link: l, Workspace: w, script: &Script{Steps: make([]Step, len(p.Steps))}, stageSlots: l.Slots()}
	// For each round, in the order in which they start, the ops of the step that awaits it.
	var readers [][]plan.Op
	for i := range p.Steps {
		step := &p.Steps[i]
		if step.Await != nil {
			readers = append(readers, step.Ops)
		}
		if step.Start != nil && step.Start.Stage > 0 {
			b.stageSlots = l.Lag + 1
		}
	}
	var inFlight []*boundRound
	for i := range p.Steps {
		from, to := &p.Steps[i], &b.script.Steps[i]
		awaited, started := &noRound, &noRound
		if from.Await != nil {
			awaited, inFlight = inFlight[0], inFlight[1:]
			to.Await = awaited.outer
			b.arrive(&to.arrive, awaited)
		}
		if from.Start != nil {
			started, readers = b.bindRound(from.Start, readers[0], i == 0), readers[1:]
			to.Start, inFlight = started.outer, append(inFlight, started)
			b.depart(&to.depart, started)
		}
		b.compute(&to.compute, from.Ops, awaited, started)
	}
	return b.script
}

// Nothing is the plan of a call that has only its headers to send.
var Nothing = &plan.Plan{Steps: []plan.Step{{Start: new(plan.Round)}, {Await: new(plan.Round)}}}

// Greeting is the script of Nothing: the members exchange their headers and no more.
func (l *Link) Greeting() *Script { return l.Bind(Nothing, Workspace{}) }

// binder is the state of one call of Bind.
type binder struct {
	*Link
	Workspace
	script *Script
	// stageSlots is how many slots the rounds of one stage take in turn. Odd and even
	// stages each have half of the slots, unless the plan has only one stage of rounds.
	stageSlots int
}

// message is a plan's message between this rank and another member. It is empty
// only in a call's first round, which carries a header to every member.
type message struct {
	member int
	plan.Span
}

// relocation says that the bytes of a span lie in a cell, and not in the workspace.
type relocation struct {
	plan.Span
	addr uintptr
}

// boundRound is a plan's round, divided between the members and the outer link.
type boundRound struct {
	// outer has the messages of the ranks that are not members.
	outer *plan.Round
	slot  int
	// first is set in a call's first round.
	first      bool
	varies     bool
	send, recv []message
	// own copies the rank's message to itself, if the round has one.
	own []Copy
	// written lists the spans that ops encode straight into cells, and read those
	// that ops take straight from cells. Both are sorted by their place in the workspace.
	written, read []relocation
	// terms is the address of a sum's first term if all its terms stay in cells, and otherwise 0.
	terms uintptr
}

// noRound stands in for the round of a step that awaits none, or starts none.
var noRound boundRound

// bindRound decides which of a round's messages need no copy. Readers are the ops
// of the step that awaits the round.
func (b *binder) bindRound(r *plan.Round, readers []plan.Op, first bool) *boundRound {
	slot := (r.Stage%2*b.stageSlots + r.Chunk%b.stageSlots + b.Turn) % b.Slots()
	bound := &boundRound{outer: &plan.Round{Stage: r.Stage, Chunk: r.Chunk, Varies: r.Varies}, slot: slot, first: first, varies: r.Varies}
	var from, to plan.Span
	bound.send, bound.outer.Send, from = b.divide(r.Send, first)
	bound.recv, bound.outer.Recv, to = b.divide(r.Recv, first)
	if from.Bytes > 0 && from.Bytes == to.Bytes {
		bound.own = []Copy{{To: b.In + uintptr(to.At), From: b.Out + uintptr(from.At), Bytes: to.Bytes}}
	}
	if !b.InPlace {
		return bound
	}
	if r.Scatters {
		bound.written = b.inCells(bound.send, func(member int) uintptr { return b.cell(b.own, member, slot) })
	}
	// A step without ops passes the round's bytes on in a later round. They must then
	// be copied to the workspace, because the step releases their cells.
	if len(readers) > 0 {
		arrivals := b.inCells(bound.recv, func(member int) uintptr { return b.cell(member, b.own, slot) })
		// All ops of a step read the same number of terms.
		if terms := max(readers[0].Terms, readers[0].Sum.Terms); terms == 1 && readers[0].Decode {
			bound.read = arrivals
		} else {
			b.keepTermsInCells(bound, arrivals, r.In, terms)
		}
	}
	slices.SortFunc(bound.written, byStart)
	slices.SortFunc(bound.read, byStart)
	return bound
}

// divide sorts a round's messages into those of other members, those of the outer link, and this rank's own.
func (b *binder) divide(all []plan.Message, first bool) (members []message, outer []plan.Message, own plan.Span) {
	members = make([]message, b.Members)
	for _, m := range all {
		if member, is := b.Member(m.Peer); is {
			members[member].Span = m.Span
		} else {
			outer = append(outer, m)
		}
	}
	own = members[b.own].Span
	for member := range members {
		members[member].member = member
	}
	return slices.DeleteFunc(members, func(m message) bool { return m.member == b.own || m.Bytes == 0 && !first }), outer, own
}

// inCells relocates each message that fits a cell to its cell.
func (b *binder) inCells(messages []message, cell func(member int) uintptr) []relocation {
	moved := make([]relocation, 0, len(messages)+1)
	for _, m := range messages {
		if 0 < m.Bytes && m.Bytes <= b.Cell {
			moved = append(moved, relocation{m.Span, cell(m.member)})
		}
	}
	return moved
}

// keepTermsInCells lets a sum read its terms from the cells in which they arrive. A
// kernel needs them at one stride, so they must all come from members that follow one
// another. This rank's own term is then encoded into its own cell.
func (b *binder) keepTermsInCells(bound *boundRound, arrivals []relocation, in plan.Span, terms int) {
	if len(arrivals) == 0 || len(arrivals) != terms-1 {
		return
	}
	bytes := in.Bytes / terms
	fromFirst := func(term relocation) uintptr { return uintptr((term.At - in.At) / bytes * b.Cell) }
	first := arrivals[0].addr - fromFirst(arrivals[0])
	own := relocation{plan.Span{At: in.At, Bytes: bytes}, b.cell(b.own, b.own, bound.slot)}
	for slices.ContainsFunc(arrivals, func(term relocation) bool { return term.At == own.At }) {
		own.At += bytes
	}
	for _, term := range append(arrivals, own) {
		if term.addr != first+fromFirst(term) {
			return
		}
	}
	bound.terms, bound.read, bound.written = first, arrivals, append(bound.written, own)
}

func byStart(a, b relocation) int { return cmp.Compare(a.At, b.At) }

// find returns the address of a byte of the workspace, if it has been relocated.
func find(moved []relocation, at int) (uintptr, bool) {
	i, exact := slices.BinarySearchFunc(moved, at, func(r relocation, at int) int { return cmp.Compare(r.At, at) })
	if !exact {
		i--
	}
	if i < 0 || at >= moved[i].At+moved[i].Bytes {
		return 0, false
	}
	return moved[i].addr + uintptr(at-moved[i].At), true
}

// compute lists a step's ops, with addresses in place of their spans. It acquires the
// cells that the ops write, and afterwards releases those that they have read.
func (b *binder) compute(list *actions, ops []plan.Op, awaited, started *boundRound) {
	if len(started.written) > 0 {
		list.signal(acquire, b.fragments(started.send, started.slot, 0), false)
	}
	ops = slices.Clone(ops)
	for i := range ops {
		op := &ops[i]
		op.Scratch.At += int(b.In)
		op.Summands.At += int(b.In)
		switch {
		case awaited.terms != 0 && op.Decode:
			op.Encoded = plan.Span{At: int(awaited.terms), Bytes: op.Terms * b.Cell}
		case op.Terms > 1 || op.Changes != nil:
			op.Encoded.At += int(b.In)
		case op.Decode:
			b.relocate(op, awaited.read)
		default:
			if b.relocate(op, started.written); awaited.terms != 0 {
				op.Summands = plan.Span{At: int(awaited.terms), Bytes: op.Sum.Terms * b.Cell}
			}
		}
		*list = append(*list, action{kind: runOp, op: op})
	}
	if len(awaited.read) > 0 {
		list.signal(release, b.fragments(b.fitting(awaited.recv), awaited.slot, 0), false)
	}
}

// relocate gives each piece of an op its address, in a cell or in the workspace.
func (b *binder) relocate(op *plan.Op, moved []relocation) {
	offsets, at, end := make([]int, len(op.Pieces)), op.Encoded.At, 0
	for i, piece := range op.Pieces {
		if op.Offsets != nil {
			at = op.Encoded.At + op.Offsets[i]
		}
		addr, inCell := find(moved, at)
		if !inCell {
			addr = b.In + uintptr(at)
		}
		bytes := op.Codec.Size(piece.Rows, piece.Cols)
		offsets[i], at, end = int(addr), at+bytes, max(end, int(addr)+bytes)
	}
	start := slices.Min(offsets)
	for i := range offsets {
		offsets[i] -= start
	}
	if op.Encoded, op.Offsets = (plan.Span{At: start, Bytes: end - start}), offsets; len(offsets) == 1 {
		op.Offsets = nil
	}
}

// depart sends a round to the members. A message that is longer than a cell passes
// through its cell in fragments. The receiver copies those out here too, and not in the
// step that awaits the round, because the sender needs the cell for the next fragment.
func (b *binder) depart(list *actions, r *boundRound) {
	long := slices.DeleteFunc(slices.Clone(r.recv), func(m message) bool { return m.Bytes <= b.Cell })
	for done := 0; ; done += b.Cell {
		out, in, hasHeaders := b.fragments(r.send, r.slot, done), b.fragments(long, r.slot, done), r.first && done == 0
		if len(out)+len(in) == 0 {
			return
		}
		// If ops have written into the cells, compute has acquired them for the first fragment.
		if done > 0 || len(r.written) == 0 {
			list.signal(acquire, out, false)
		}
		var copies []Copy
		for _, m := range r.send {
			if _, inCell := find(r.written, m.At); m.Bytes > done && !inCell {
				copies = append(copies, Copy{b.cell(b.own, m.member, r.slot), b.Out + uintptr(m.At+done), min(b.Cell, m.Bytes-done), b.isWhole(r, m), true})
			}
		}
		list.copy(copies)
		list.signal(post, out, hasHeaders)
		for _, m := range out {
			b.script.Bytes += m.Bytes
		}
		if hasHeaders {
			list.signal(await, b.fragments(r.recv, r.slot, 0), true)
		} else {
			list.signal(await, in, false)
		}
		b.copyOut(list, long, r, done)
	}
}

// arrive receives the messages that fit a cell. Those of a call's first round have
// been awaited already, for their headers.
func (b *binder) arrive(list *actions, r *boundRound) {
	fitting := b.fitting(r.recv)
	if !r.first {
		list.signal(await, b.fragments(fitting, r.slot, 0), false)
	}
	if list.copy(r.own); len(r.read) == 0 {
		b.copyOut(list, fitting, r, 0)
	}
}

// copyOut copies the fragment that follows so many bytes of each message to the
// workspace, and releases the cells.
func (b *binder) copyOut(list *actions, messages []message, r *boundRound, done int) {
	var copies []Copy
	for _, m := range messages {
		if m.Bytes > done {
			copies = append(copies, Copy{b.In + uintptr(m.At+done), b.cell(m.member, b.own, r.slot), min(b.Cell, m.Bytes-done), b.isWhole(r, m), false})
		}
	}
	list.copy(copies)
	list.signal(release, b.fragments(messages, r.slot, done), false)
}

// isWhole reports whether a message varies and fits a cell, so that its one copy starts with its length.
func (b *binder) isWhole(r *boundRound, m message) bool { return r.varies && m.Bytes <= b.Cell }

// fitting returns the messages that fit a cell.
func (b *binder) fitting(messages []message) []message {
	return slices.DeleteFunc(slices.Clone(messages), func(m message) bool { return m.Bytes > b.Cell })
}

// fragments lists the fragment that follows so many bytes of each message. Every
// message has a first fragment, even an empty one.
func (b *binder) fragments(messages []message, slot, done int) []Mail {
	mail := make([]Mail, 0, len(messages))
	for _, m := range messages {
		if m.Bytes > done || done == 0 {
			mail = append(mail, Mail{b.members[m.member], m.member, slot, min(b.Cell, m.Bytes-done)})
		}
	}
	return mail
}
