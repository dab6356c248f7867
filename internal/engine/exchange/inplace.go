package exchange

import (
	"cmp"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/transport"
)

// Host kernels can reach the transport's messages, so where a plan allows it they
// encode into those and decode from them, and the bytes skip the workspace.
//
// The rest is still copied. The terms of a sum must lie at one stride. A gather
// sends the same bytes to several ranks, and the transport takes each message over.
// A long message travels in several payloads, which may divide a group.

const (
	// minInPlace is the least payload whose copy costs more than an op of its own.
	minInPlace = 16 << 10
	// valuesPerWorker is the least work that repays waking a core, as in package kernel.
	valuesPerWorker = 1 << 19
)

// heldMessage is a message of a plan whose bytes are in a transport's message, and not in the workspace.
type heldMessage struct {
	plan.Message
	buffer *transport.Message
}

// payload leaves out the header that a call's first message starts with.
func (h heldMessage) payload() []byte { return h.buffer.Data[len(h.buffer.Data)-h.Bytes:] }

func worthHolding(m plan.Message) bool { return minInPlace <= m.Bytes && m.Bytes <= maxPayload }

// onlyDecodes reports whether a step decodes what it awaits piece by piece, and leaves nothing for later steps.
func onlyDecodes(step *plan.Step) bool {
	return step.Start == nil && !slices.ContainsFunc(step.Ops, func(op plan.Op) bool { return !op.Decode || op.Terms > 1 })
}

// onlyEncodes reports whether a step encodes each message from the source, for its receiver alone.
func onlyEncodes(step *plan.Step) bool {
	return step.Start != nil && step.Start.Scatters && !slices.ContainsFunc(step.Ops, func(op plan.Op) bool { return op.Sum.Terms > 0 })
}

// runOnHost takes the steps of a plan whose link is Apart.
func (l *messageLink) runOnHost(p *plan.Plan, m *kernels.Memory) (err error) {
	for i := range p.Steps {
		step := &p.Steps[i]
		var in, out []heldMessage
		if step.Await != nil {
			if in, err = l.receiveRound(step.Await, onlyDecodes(step)); err != nil {
				return err
			}
		}
		if onlyEncodes(step) {
			out = l.newMessages(step.Start)
		}
		if err := l.runOps(step.Ops, m, slices.Concat(in, out)); err != nil {
			return err
		}
		for _, h := range in {
			h.buffer.Release()
		}
		if step.Start != nil {
			if err := l.startRound(step.Start, out); err != nil {
				return err
			}
		}
	}
	return nil
}

// newMessages returns empty buffers for the messages of the next round that are worth holding.
func (l *messageLink) newMessages(r *plan.Round) (held []heldMessage) {
	for _, m := range r.Send {
		if worthHolding(m) {
			held = append(held, heldMessage{m, l.newMessage(m.Peer, !l.started, m.Bytes)})
		}
	}
	return held
}

// runOps runs a step's ops. Pieces that belong to a held message use its buffer, and the others the workspace.
func (l *messageLink) runOps(ops []plan.Op, m *kernels.Memory, held []heldMessage) (err error) {
	slices.SortFunc(held, func(a, b heldMessage) int { return a.At - b.At })
	for i := 0; i < len(ops) && err == nil; i++ {
		if len(held) == 0 {
			err = m.OnHost(&ops[i], l.workspace)
		} else {
			err = runParts(splitOp(&ops[i], held, l.workspace), m)
		}
	}
	return err
}

// opPart is some pieces of an op, whose offsets count from the start of memory.
type opPart struct {
	op     plan.Op
	memory []byte
}

// splitOp divides an op into runs of pieces that lie in one held message, or in the workspace.
func splitOp(op *plan.Op, held []heldMessage, workspace []byte) (parts []opPart) {
	const inWorkspace = -1
	offsets, at, first, last := make([]int, len(op.Pieces)), op.Encoded.At, 0, inWorkspace
	for i, piece := range op.Pieces {
		if op.Offsets != nil {
			at = op.Encoded.At + op.Offsets[i]
		}
		// The first message that ends after the piece's start is the only one that can hold it.
		holder, _ := slices.BinarySearchFunc(held, at, func(h heldMessage, at int) int { return cmp.Compare(h.At+h.Bytes-1, at) })
		memory, start := workspace, 0
		if holder < len(held) && held[holder].At <= at {
			memory, start = held[holder].payload(), held[holder].At
		} else {
			holder = inWorkspace
		}
		if i == 0 || holder != last {
			parts, first, last = append(parts, opPart{*op, memory}), i, holder
		}
		offsets[i] = at - start
		part := &parts[len(parts)-1].op
		part.Pieces, part.Offsets, part.Encoded = op.Pieces[first:i+1], offsets[first:i+1], plan.Span{Bytes: len(memory)}
		at += op.Codec.Size(piece.Rows, piece.Cols)
	}
	return parts
}

// runParts gives the parts of an op as many cores as the kernels would have given the whole.
func runParts(parts []opPart, m *kernels.Memory) error {
	values := 0
	for i := range parts {
		for _, piece := range parts[i].op.Pieces {
			values += piece.Rows * piece.Cols
		}
	}
	errs := make([]error, len(parts))
	var taken atomic.Int64
	work := func() {
		for i := int(taken.Add(1)) - 1; i < len(parts); i = int(taken.Add(1)) - 1 {
			errs[i] = m.OnHost(&parts[i].op, parts[i].memory)
		}
	}
	var helpers sync.WaitGroup
	for range min(values/valuesPerWorker, len(parts), runtime.GOMAXPROCS(0)) - 1 {
		helpers.Go(work)
	}
	work()
	helpers.Wait()
	return cmp.Or(errs...)
}
