package exchange

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/mxcomm/mxcomm/transport"
)

// knownTexts bounds the texts that a group remembers.
const knownTexts = 64

// Call is one collective in progress. In it every rank sends every other at
// least one message, and the first has a header; so a call succeeds on a rank
// only if all ranks made the same one.
type Call struct {
	g       *Group
	ctx     context.Context // ends at the call's deadline
	op      *Op
	start   time.Time
	first   header
	balance atomic.Uint64 // the sum over the headers seen so far
}

// run makes op the group's next call. Any error ends the group.
func (g *Group) run(ctx context.Context, op *Op, body func(*Call) error) error {
	if err := g.link.Err(); err != nil {
		return err
	}
	if !g.busy.CompareAndSwap(false, true) {
		return g.Abort(op.name, errors.New("another goroutine has a call running on this group, so ranks cannot agree on their order"))
	}
	defer g.busy.Store(false)
	c := &Call{g: g, op: op, start: time.Now()}
	var cancel context.CancelFunc
	c.ctx, cancel = context.WithTimeout(ctx, g.timeout)
	defer cancel()
	c.announce()
	if err := ctx.Err(); err != nil {
		return c.settle(err)
	}
	if err := body(c); err != nil {
		return c.settle(err)
	}
	if g.log.Enabled(ctx, slog.LevelDebug) {
		g.log.DebugContext(ctx, "call finished", "rank", g.rank, "seq", g.seq, "call", excerpt(op.text, 0), "time", time.Since(c.start))
	}
	return nil
}

// announce prepares the call's header. Every earlier call was agreed, so all
// ranks know the same texts, and a text travels only when it is new to them.
func (c *Call) announce() {
	g, op := c.g, c.op
	g.seq++
	g.link.Enter(transport.Call{Seq: g.seq, Name: op.name})
	c.first = header{seq: g.seq, digest: op.digest, balance: op.balance}
	c.balance.Store(op.balance)
	if len(g.known) > knownTexts {
		clear(g.known)
	}
	if _, ok := g.known[op.digest]; !ok {
		g.known[op.digest], c.first.text = op.text, op.text
	}
}

// Context ends at the call's deadline.
func (c *Call) Context() context.Context { return c.ctx }

// Step differs between calls and between ranks, for stochastic codecs.
func (c *Call) Step() uint64 { return c.first.seq*transport.MaxRanks + uint64(c.g.rank) }

// compose returns message k for peer, and the size bytes in it to fill.
func (c *Call) compose(peer, k, size int) (*transport.Message, []byte) {
	if k > 0 {
		msg := transport.NewMessage(size)
		return msg, msg.Data
	}
	h := c.first
	if c.op.Send != nil {
		h.values = uint64(c.op.Send[peer].values())
	}
	msg := transport.NewMessage(headerSize + len(h.text) + size)
	return msg, msg.Data[len(h.appendTo(msg.Data[:0])):]
}

func (c *Call) send(peer int, msg *transport.Message) error {
	return c.waited(c.g.link.Send(c.ctx, peer, msg), peer, toSend)
}

// anySize lets receive accept a payload of any length.
const anySize = -1

// receive hands the payload of peer's message k, of size bytes, to use.
func (c *Call) receive(peer, k, size int, use func(payload []byte) error) error {
	msg, err := c.g.link.Recv(c.ctx, peer)
	if err != nil {
		if k == 0 {
			return c.waited(err, peer, toStart)
		}
		return c.waited(err, peer, toReceive)
	}
	defer msg.Release()
	payload := msg.Data
	if k == 0 {
		if payload, err = c.checkHeader(peer, payload); err != nil {
			return err
		}
	}
	if size != anySize && len(payload) != size {
		return c.g.fail(transport.Corrupt, peer, fmt.Sprintf("%s: chunk %d has %d bytes, expected %d", c.op.name, k, len(payload), size))
	}
	return use(payload)
}

func (c *Call) checkHeader(peer int, message []byte) (payload []byte, err error) {
	g, op := c.g, c.op
	h, payload, err := parseHeader(message)
	if err != nil {
		return nil, g.fail(transport.Corrupt, peer, op.name+": it sent "+err.Error())
	}
	if h.seq != g.seq || h.digest != op.digest {
		if h.text == "" {
			h.text = g.known[h.digest]
		}
		ours, theirs := contrast(op.text, h.text)
		return nil, g.fail(transport.Mismatch, peer, fmt.Sprintf("call #%d of rank %d is %s, but call #%d of rank %d is %s",
			g.seq, g.rank, ours, h.seq, peer, theirs))
	}
	if op.Recv != nil && h.values != uint64(op.Recv[peer].values()) {
		return nil, g.fail(transport.Mismatch, peer, fmt.Sprintf("%s: rank %d sends %d values to rank %d, which expects %d",
			op.name, peer, h.values, g.rank, op.Recv[peer].values()))
	}
	c.balance.Add(h.balance)
	return payload, nil
}

// checkBalance runs once all headers are in. Only a receiver knows that a
// split is not what it expects, but every rank can tell that one is not, and
// waits for that receiver's word.
func (c *Call) checkBalance() error {
	if c.balance.Load() == 0 {
		return nil
	}
	select {
	case <-c.g.link.Done():
		return c.g.link.Err()
	case <-c.ctx.Done():
		return errors.New("two ranks disagree on a split, and neither has said which")
	}
}

// Agree exchanges the headers alone, for an engine that moves the data by
// other means.
func (c *Call) Agree() error {
	return c.swap(nil, 0, func(int, []byte) {})
}

// swap sends data to every peer, and hands each peer's to use.
func (c *Call) swap(data []byte, size int, use func(peer int, payload []byte)) error {
	for step := 1; step < c.g.size; step++ {
		msg, payload := c.compose(c.to(step), 0, len(data))
		copy(payload, data)
		if err := c.send(c.to(step), msg); err != nil {
			return err
		}
	}
	for step := 1; step < c.g.size; step++ {
		err := c.receive(c.from(step), 0, size, func(payload []byte) error {
			use(c.from(step), payload)
			return nil
		})
		if err != nil {
			return err
		}
	}
	return c.checkBalance()
}

// to and from rotate the order of peers by rank, so that no rank is everyone's
// first.
func (c *Call) to(step int) int   { return (c.g.rank + step) % c.g.size }
func (c *Call) from(step int) int { return (c.g.rank + c.g.size - step) % c.g.size }
