package peer

import (
	"cmp"
	"slices"

	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// Workspace says where a plan's spans lie.
type Workspace struct {
	// Out and In are the same, except in a verbatim plan, where they are its two tensors.
	Out, In uintptr
	// InPlace is set if the kernels can reach the windows. If not, every message
	// is copied, and the caller may run the plan's own ops in place of Compute.
	InPlace bool
	// Turn is added to every slot, alike on all members. A script that is replayed has 0.
	Turn int
}

// Bind makes the script of a plan whose link has the geometry's Lag, is Apart,
// and has no Collectives.
//
// All ranks take a plan's steps in one order, and each wait in a script is for
// something that a peer does earlier in that order. So scripts cannot deadlock.
func (l *Link) Bind(p *plan.Plan, w Workspace) *Script {
	b := binder{Link: l, Workspace: w, script: &Script{Steps: make([]Step, len(p.Steps))}, depth: l.Slots()}
	var readers [][]plan.Op // of each round, in the order in which they start
	for i := range p.Steps {
		step := &p.Steps[i]
		if step.Await != nil {
			readers = append(readers, step.Ops)
		}
		if step.Start != nil && step.Start.Stage > 0 {
			b.depth = l.Lag + 1
		}
	}
	var flying []*flight
	for i := range p.Steps {
		from, to := &p.Steps[i], &b.script.Steps[i]
		in, out := &grounded, &grounded
		if from.Await != nil {
			in, flying = flying[0], flying[1:]
			to.Await = in.outer
			b.arrive(&to.arrive, in)
		}
		if from.Start != nil {
			out, readers = b.flight(from.Start, readers[0], i == 0), readers[1:]
			to.Start, flying = out.outer, append(flying, out)
			b.depart(&to.depart, out)
		}
		b.compute(&to.compute, from.Ops, in, out)
	}
	return b.script
}

// Nothing is the plan of a call that has only its headers to send.
var Nothing = &plan.Plan{Steps: []plan.Step{{Start: new(plan.Round)}, {Await: new(plan.Round)}}}

// Greeting is the script of Nothing.
func (l *Link) Greeting() *Script { return l.Bind(Nothing, Workspace{}) }

type binder struct {
	*Link
	Workspace
	script *Script
	// depth is the slots of a stage. A plan of one stage has them all.
	depth int
}

// leg is a message between members, which may be empty in a call's first round.
type leg struct {
	member int
	plan.Span
}

// place says that a span of the workspace lies elsewhere.
type place struct {
	plan.Span
	addr uintptr
}

// flight is a round, as the members see it.
type flight struct {
	outer      *plan.Round
	slot       int
	first      bool
	send, recv []leg
	// own is set if the plan leaves the rank's own bytes to the link.
	own []Copy
	// written are the spans that ops encode into cells, and read those that they decode there.
	written, read []place
	// terms is where the first term of a sum lies, if all are in cells.
	terms uintptr
}

// grounded stands for no round.
var grounded flight

func (b *binder) flight(r *plan.Round, readers []plan.Op, first bool) *flight {
	f := &flight{outer: &plan.Round{Stage: r.Stage, Chunk: r.Chunk}, slot: (r.Stage%2*b.depth + r.Chunk%b.depth + b.Turn) % b.Slots(), first: first}
	var from, to plan.Span
	f.send, f.outer.Send, from = b.divide(r.Send, first)
	f.recv, f.outer.Recv, to = b.divide(r.Recv, first)
	if from.Bytes > 0 && from.Bytes == to.Bytes {
		f.own = []Copy{{b.In + uintptr(to.At), b.Out + uintptr(from.At), to.Bytes}}
	}
	if !b.InPlace {
		return f
	}
	if r.Scatters {
		f.written = b.places(f.send, func(member int) uintptr { return b.cell(b.own, member, f.slot) })
	}
	// What the step that awaits a round has no op for, later steps read.
	if len(readers) > 0 {
		if terms := max(readers[0].Terms, readers[0].Sum.Terms); terms == 1 && readers[0].Decode {
			f.read = b.places(f.recv, func(member int) uintptr { return b.cell(member, b.own, f.slot) })
		} else {
			b.placeTerms(f, r, terms)
		}
	}
	slices.SortFunc(f.written, byStart)
	slices.SortFunc(f.read, byStart)
	return f
}

// divide sorts messages into those of other members, those of the outer link, and this rank's own.
func (b *binder) divide(messages []plan.Message, first bool) (legs []leg, outer []plan.Message, own plan.Span) {
	legs = make([]leg, b.Members)
	for _, m := range messages {
		if member, is := b.Member(m.Peer); is {
			legs[member].Span = m.Span
		} else {
			outer = append(outer, m)
		}
	}
	own = legs[b.own].Span
	for member := range legs {
		legs[member].member = member
	}
	return slices.DeleteFunc(legs, func(l leg) bool { return l.member == b.own || l.Bytes == 0 && !first }), outer, own
}

// places puts each leg that fits a cell in one.
func (b *binder) places(legs []leg, cell func(member int) uintptr) []place {
	places := make([]place, 0, len(legs)+1)
	for _, l := range legs {
		if 0 < l.Bytes && l.Bytes <= b.Cell {
			places = append(places, place{l.Span, cell(l.member)})
		}
	}
	return places
}

// placeTerms leaves the terms of a sum in their cells, if they come from members
// that follow one another. This rank's own is then encoded into its cell too.
func (b *binder) placeTerms(f *flight, r *plan.Round, terms int) {
	bytes := r.In.Bytes / terms
	places := b.places(f.recv, func(member int) uintptr { return b.cell(member, b.own, f.slot) })
	if len(places) == 0 || len(places) != terms-1 {
		return
	}
	start := places[0].addr - uintptr((places[0].At-r.In.At)/bytes*b.Cell)
	own := place{plan.Span{At: r.In.At, Bytes: bytes}, b.cell(b.own, b.own, f.slot)}
	for slices.ContainsFunc(places, func(p place) bool { return p.At == own.At }) {
		own.At += bytes
	}
	for _, p := range append(places, own) {
		if p.addr != start+uintptr((p.At-r.In.At)/bytes*b.Cell) {
			return
		}
	}
	f.terms, f.read, f.written = start, places, append(f.written, own)
}

func byStart(a, b place) int { return cmp.Compare(a.At, b.At) }

// find returns the address of a byte of the workspace, if one of the places has it.
func find(places []place, at int) (uintptr, bool) {
	i, exact := slices.BinarySearchFunc(places, at, func(p place, at int) int { return cmp.Compare(p.At, at) })
	if !exact {
		i--
	}
	if i < 0 || at >= places[i].At+places[i].Bytes {
		return 0, false
	}
	return places[i].addr + uintptr(at-places[i].At), true
}

// compute lists a step's ops, at the addresses of their bytes.
func (b *binder) compute(list *actions, ops []plan.Op, in, out *flight) {
	if len(out.written) > 0 {
		list.signal(acquire, b.mail(out.send, out.slot, 0), false)
	}
	ops = slices.Clone(ops)
	for i := range ops {
		op := &ops[i]
		op.Scratch.At += int(b.In)
		op.Summands.At += int(b.In)
		switch {
		case in.terms != 0 && op.Decode:
			op.Encoded = plan.Span{At: int(in.terms), Bytes: op.Terms * b.Cell}
		case op.Terms > 1:
			op.Encoded.At += int(b.In)
		case op.Decode:
			b.relocate(op, in.read)
		default:
			if b.relocate(op, out.written); in.terms != 0 {
				op.Summands = plan.Span{At: int(in.terms), Bytes: op.Sum.Terms * b.Cell}
			}
		}
		*list = append(*list, action{verb: run, op: op})
	}
	if len(in.read) > 0 {
		list.signal(release, b.mail(b.short(in.recv), in.slot, 0), false)
	}
}

// relocate gives each piece of an op its address.
func (b *binder) relocate(op *plan.Op, places []place) {
	offsets, at, end := make([]int, len(op.Pieces)), op.Encoded.At, 0
	for i, piece := range op.Pieces {
		if op.Offsets != nil {
			at = op.Encoded.At + op.Offsets[i]
		}
		addr, moved := find(places, at)
		if !moved {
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

// depart sends a round. A leg that is longer than a cell passes through it in
// fragments, which its receiver takes at once: no later action would make room.
func (b *binder) depart(list *actions, f *flight) {
	long := slices.DeleteFunc(slices.Clone(f.recv), func(l leg) bool { return l.Bytes <= b.Cell })
	for done := 0; ; done += b.Cell {
		out, in, opens := b.mail(f.send, f.slot, done), b.mail(long, f.slot, done), f.first && done == 0
		if len(out)+len(in) == 0 {
			return
		}
		if done > 0 || len(f.written) == 0 {
			list.signal(acquire, out, false)
		}
		var copies []Copy
		for _, l := range f.send {
			if _, there := find(f.written, l.At); l.Bytes > done && !there {
				copies = append(copies, Copy{b.cell(b.own, l.member, f.slot), b.Out + uintptr(l.At+done), min(b.Cell, l.Bytes-done)})
			}
		}
		list.copy(copies)
		list.signal(post, out, opens)
		for _, m := range out {
			b.script.Bytes += m.Bytes
		}
		if opens {
			list.signal(await, b.mail(f.recv, f.slot, 0), true)
		} else {
			list.signal(await, in, false)
		}
		b.unpack(list, long, f.slot, done)
	}
}

// arrive takes the legs that fit a cell.
func (b *binder) arrive(list *actions, f *flight) {
	short := b.short(f.recv)
	if !f.first {
		list.signal(await, b.mail(short, f.slot, 0), false)
	}
	if list.copy(f.own); len(f.read) == 0 {
		b.unpack(list, short, f.slot, 0)
	}
}

// unpack copies a fragment of each leg to the workspace, and releases the cells.
func (b *binder) unpack(list *actions, legs []leg, slot, done int) {
	var copies []Copy
	for _, l := range legs {
		if l.Bytes > done {
			copies = append(copies, Copy{b.In + uintptr(l.At+done), b.cell(l.member, b.own, slot), min(b.Cell, l.Bytes-done)})
		}
	}
	list.copy(copies)
	list.signal(release, b.mail(legs, slot, done), false)
}

func (b *binder) short(legs []leg) []leg {
	return slices.DeleteFunc(slices.Clone(legs), func(l leg) bool { return l.Bytes > b.Cell })
}

// mail lists the fragments that follow so many bytes of each leg.
func (b *binder) mail(legs []leg, slot, done int) []Mail {
	mail := make([]Mail, 0, len(legs))
	for _, l := range legs {
		if l.Bytes > done || done == 0 {
			mail = append(mail, Mail{b.members[l.member], l.member, slot, min(b.Cell, l.Bytes-done)})
		}
	}
	return mail
}
