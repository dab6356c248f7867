package exchange

import (
	"runtime"
	"slices"

	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/engine/bases"
	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/raw"
	"github.com/mxcomm/mxcomm/transport"
)

// A payload of maxPayload bytes and a header fill a pooled buffer of 256 KiB, a size at which gRPC does well.
const (
	overhead   = transport.Spare + headerSize
	maxPayload = 256<<10 - overhead
)

// TransportLink describes the rounds that suit a transport.
var TransportLink = plan.Link{RoundBytes: 8<<20 - 256*overhead, MinChunk: 32<<10 - overhead, MaxChunk: maxPayload, Lag: 2}

// Wire moves a plan's rounds between workspaces in host memory.
type Wire struct{ peer.Outer }

// Transport runs body with a Wire for the rounds of p, which lie in workspace,
// outside Go's heap.
func (c *Call) Transport(p *plan.Plan, workspace []byte, body func(*Wire) error) error {
	if c.g.shared == nil {
		return c.overTransport(p, workspace, func(l *messageLink) error { return body(&Wire{l}) })
	}
	return c.withSharedMemory(func() error {
		at := raw.Address(workspace)
		steps := c.medium.Bind(p, peer.Workspace{Out: at, In: at}).Steps
		return c.overTransport(p, workspace, func(l *messageLink) error {
			return body(&Wire{&copyingLink{c.medium, l.asOuter(), steps, steps}})
		})
	})
}

// messageLink moves rounds through the group's transport. The first round has a message
// for every peer that shares no memory with this rank, which starts with the call's header.
//
// Both sides take payloads by round, then by their number in it, then by the
// distance between the ranks, and starting a round never waits. So both ends of
// the earliest payload not yet delivered are working on it, and bounded links
// cannot deadlock.
type messageLink struct {
	*Call
	workspace []byte
	// A goroutine sends the rounds in queue, and reports on each in sent.
	// If queue is nil there is no goroutine, and startRound sends.
	queue chan outgoingRound
	sent  chan error
	// started and awaited are set once the first round has been.
	started, awaited bool
}

// outgoingRound is a round that has been encoded, into the workspace or into held messages.
type outgoingRound struct {
	*plan.Round
	held  []heldMessage
	first bool
}

// overTransport runs body with a messageLink, or with nil if all ranks share memory.
func (c *Call) overTransport(p *plan.Plan, workspace []byte, body func(*messageLink) error) error {
	if c.g.shared != nil && c.g.shared.Whole {
		return body(nil)
	}
	l := &messageLink{Call: c, workspace: workspace}
	if sendsAtOnce(p) {
		return body(l)
	}
	l.queue, l.sent = make(chan outgoingRound, len(p.Steps)), make(chan error, len(p.Steps))
	go func() {
		defer close(l.sent)
		for r := range l.queue {
			err := l.sendRound(r)
			if l.sent <- err; err != nil {
				return
			}
		}
	}()
	err := body(l)
	if err != nil {
		err = c.abort(err) // This also ends any wait of the goroutine.
	}
	close(l.queue)
	for range l.sent { // The goroutine reads the workspace until it ends.
	}
	return err
}

// asOuter turns a nil link into a nil interface.
func (l *messageLink) asOuter() peer.Outer {
	if l == nil {
		return nil
	}
	return l
}

// sendsAtOnce reports whether a plan has at most one payload in flight to each peer. A transport
// takes that without waiting for the receiver, so a goroutine would cost more than it gains.
func sendsAtOnce(p *plan.Plan) bool {
	for i, step := range p.Steps {
		if i > 0 && step.Await == nil {
			return false
		}
		if step.Start != nil && slices.ContainsFunc(step.Start.Send, func(m plan.Message) bool { return m.Bytes > maxPayload }) {
			return false
		}
	}
	return true
}

// Start implements peer.Outer.
func (l *messageLink) Start(r *plan.Round) error { return l.startRound(r, nil) }

// startRound sends the held messages as they are, and copies the round's others from the workspace.
func (l *messageLink) startRound(r *plan.Round, held []heldMessage) error {
	round := outgoingRound{r, held, !l.started}
	if l.started = true; l.queue == nil {
		return l.sendRound(round)
	}
	l.queue <- round
	// With few cores the codecs hold them all, and the link would stand idle
	// while the sender waits for one.
	runtime.Gosched()
	return nil
}

func (l *messageLink) sendRound(r outgoingRound) error {
	slices.SortFunc(r.held, func(a, b heldMessage) int { return a.Peer - b.Peer })
	return l.eachPayload(r.Send, r.first, 1, func(p payload) error {
		if i, found := slices.BinarySearchFunc(r.held, p.Peer, func(h heldMessage, peer int) int { return h.Peer - peer }); found {
			return l.send(p.Peer, r.held[i].buffer)
		}
		data := l.workspace[p.At:][:p.Bytes]
		if r.Varies && p.Bytes > 0 {
			data = delta.Trim(data)
		}
		return l.sendCopy(p.Peer, p.first, data)
	})
}

// Await implements peer.Outer.
func (l *messageLink) Await(r *plan.Round) error {
	_, err := l.receiveRound(r, false)
	return err
}

// receiveRound waits until a round has arrived and its sends have left the workspace. It copies
// the payloads to the workspace, except that with hold set it returns those worth holding.
func (l *messageLink) receiveRound(r *plan.Round, hold bool) (held []heldMessage, err error) {
	firstRound := !l.awaited
	l.awaited = true
	err = l.eachPayload(r.Recv, firstRound, -1, func(p payload) error {
		if r.Varies && p.Bytes > 0 {
			return l.receiveUpTo(p)
		}
		msg, data, err := l.receive(p.Peer, p.first, p.Bytes)
		if err != nil {
			return err
		}
		if hold && p.whole && worthHolding(p.Message) {
			held = append(held, heldMessage{p.Message, msg})
		} else {
			copy(l.workspace[p.At:], data)
			msg.Release()
		}
		return nil
	})
	if err == nil && firstRound {
		err = l.checkBalance()
	}
	if err == nil && l.queue != nil {
		err = <-l.sent
	}
	return held, err
}

// receiveUpTo takes a message of a round that varies. The link's chunks make that one payload.
func (l *messageLink) receiveUpTo(p payload) error {
	msg, data, err := l.receive(p.Peer, p.first, anySize)
	if err != nil {
		return err
	}
	defer msg.Release()
	if len(data) < delta.LengthBytes || len(data) > p.Bytes || delta.Length(data) != len(data) {
		return &bases.DecodeError{Rank: p.Peer, Cause: delta.ErrDamaged}
	}
	copy(l.workspace[p.At:], data)
	return nil
}

// payload is the part of a plan's message that one message of the transport carries.
type payload struct {
	plan.Message
	// first is set if it follows the call's header, and whole if it is the only part.
	first, whole bool
}

// eachPayload visits the payloads of a round's messages, with peers in rising
// order from this rank on, or in falling order for a direction of -1.
func (l *messageLink) eachPayload(messages []plan.Message, first bool, direction int, visit func(payload) error) error {
	rank, size := l.g.rank, l.g.size
	distance := func(peer int) int { return (direction*(peer-rank) + size) % size }
	var left []plan.Message
	if first {
		left = make([]plan.Message, size-1)
		for i := range left {
			left[i].Peer = (rank + direction*(i+1) + size) % size
		}
		for _, m := range messages {
			left[distance(m.Peer)-1] = m
		}
		left = slices.DeleteFunc(left, func(m plan.Message) bool { return l.g.shared.Has(m.Peer) })
	} else {
		left = slices.Clone(messages)
		slices.SortFunc(left, func(a, b plan.Message) int { return distance(a.Peer) - distance(b.Peer) })
	}
	for pass := 0; len(left) > 0; pass++ {
		for i := range left {
			m := &left[i]
			bytes := min(m.Bytes, maxPayload)
			part := plan.Message{Peer: m.Peer, Span: plan.Span{At: m.At, Bytes: bytes}}
			if err := visit(payload{part, first && pass == 0, pass == 0 && bytes == m.Bytes}); err != nil {
				return err
			}
			m.At, m.Bytes = m.At+bytes, m.Bytes-bytes
		}
		left = slices.DeleteFunc(left, func(m plan.Message) bool { return m.Bytes == 0 })
	}
	return nil
}
