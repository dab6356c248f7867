package exchange

import (
	"runtime"
	"slices"

	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/raw"
	"github.com/mxcomm/mxcomm/transport"
)

// A payload of this size, with a header, fills a pooled message at which gRPC does well.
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
		return c.overTransport(p, workspace, func(w peer.Outer) error { return body(&Wire{w}) })
	}
	return c.inMemory(func() error {
		at := raw.Address(workspace)
		steps := c.memory.Bind(p, peer.Workspace{Out: at, In: at}).Steps
		return c.overTransport(p, workspace, func(w peer.Outer) error { return body(&Wire{&copier{c.memory, w, steps, steps}}) })
	})
}

// courier moves rounds through the group's transport. The first round has a message
// for every peer that shares no memory with this rank, which starts with the call's header.
//
// Both sides take payloads by round, then by their number in it, then by the
// distance between the ranks, and starting a round never waits. So both ends of
// the earliest payload not yet delivered are working on it, and bounded links
// cannot deadlock.
type courier struct {
	*Call
	workspace []byte
	// A goroutine sends the rounds in queue, and reports on each in sent.
	// Without one, Start sends.
	queue            chan *plan.Round
	sent             chan error
	started, awaited bool
}

// overTransport runs body with a courier, or with nil if all ranks share memory.
func (c *Call) overTransport(p *plan.Plan, workspace []byte, body func(peer.Outer) error) error {
	if c.g.shared != nil && c.g.shared.Whole {
		return body(nil)
	}
	w := &courier{Call: c, workspace: workspace}
	if sendsAtOnce(p) {
		return body(w)
	}
	w.queue, w.sent = make(chan *plan.Round, len(p.Steps)), make(chan error, len(p.Steps))
	go func() {
		defer close(w.sent)
		for r := range w.queue {
			err := w.sendRound(r)
			if w.sent <- err; err != nil {
				return
			}
		}
	}()
	err := body(w)
	if err != nil {
		err = c.settle(err) // which stops the goroutine, if it waits
	}
	close(w.queue)
	for range w.sent { // It reads the workspace until it ends.
	}
	return err
}

// sendsAtOnce reports whether no send has to wait for its receiver, since a link
// holds one payload. A goroutine would then cost more than it gains.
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
func (w *courier) Start(r *plan.Round) error {
	if w.queue == nil {
		return w.sendRound(r)
	}
	w.queue <- r
	// With few cores the codecs hold them all, and the link would stand idle
	// while the sender waits for one.
	runtime.Gosched()
	return nil
}

func (w *courier) sendRound(r *plan.Round) error {
	first := !w.started
	w.started = true
	return w.eachPayload(r.Send, first, 1, w.send)
}

// Await implements peer.Outer.
func (w *courier) Await(r *plan.Round) error {
	first := !w.awaited
	w.awaited = true
	err := w.eachPayload(r.Recv, first, -1, func(peer int, header bool, data []byte) error {
		return w.receive(peer, header, len(data), func(payload []byte) { copy(data, payload) })
	})
	if err == nil && first {
		err = w.checkBalance()
	}
	if err == nil && w.queue != nil {
		err = <-w.sent
	}
	return err
}

// eachPayload visits the payloads of a round's messages, with peers in rising
// order from this rank on, or in falling order for a direction of -1.
func (w *courier) eachPayload(messages []plan.Message, first bool, direction int, visit func(peer int, header bool, data []byte) error) error {
	rank, size := w.g.rank, w.g.size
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
		left = slices.DeleteFunc(left, func(m plan.Message) bool { return w.g.shared.Has(m.Peer) })
	} else {
		left = slices.Clone(messages)
		slices.SortFunc(left, func(a, b plan.Message) int { return distance(a.Peer) - distance(b.Peer) })
	}
	for ; len(left) > 0; first = false {
		for i := range left {
			m := &left[i]
			bytes := min(m.Bytes, maxPayload)
			if err := visit(m.Peer, first, w.workspace[m.At:][:bytes]); err != nil {
				return err
			}
			m.At, m.Bytes = m.At+bytes, m.Bytes-bytes
		}
		left = slices.DeleteFunc(left, func(m plan.Message) bool { return m.Bytes == 0 })
	}
	return nil
}
