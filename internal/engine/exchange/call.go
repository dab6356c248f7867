package exchange

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"log/slog"
	"time"

	"github.com/mxcomm/mxcomm/internal/engine/peer/shm"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/transport"
)

// knownTexts bounds the texts that a group remembers.
const knownTexts = 64

// subject is what all ranks must agree on in a call.
type subject struct {
	name string
	// text starts with the name, and digest stands for it.
	text   string
	digest uint64
	// calls is how many call numbers it takes: two for an all-reduce, one for each rounding.
	calls int
	// splits is set where only the two ends of a leg know its size.
	splits *plan.Plan
}

// newSubject puts terms, if any, after the name in the text.
func newSubject(name, terms string) subject {
	text := name
	if terms != "" {
		text += " (" + terms + ")"
	}
	digest := fnv.New64a()
	digest.Write([]byte(text))
	return subject{name: name, text: text, digest: digest.Sum64(), calls: 1}
}

// Call is one collective in progress. In it every rank sends every other at
// least one message, and the first has a header; so a call succeeds on a rank
// only if all ranks made the same one.
type Call struct {
	g       *Group
	ctx     context.Context // ends at the call's deadline
	op      *subject
	start   time.Time
	first   header
	balance uint64 // the sum over the peers' headers seen so far
	memory  *shm.Call
}

// run makes op the group's next call. Any error ends the group.
func (g *Group) run(ctx context.Context, op *subject, body func(*Call) error) error {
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
	g.seq += uint64(op.calls - 1)
	return nil
}

// announce prepares the call's header. Every earlier call was agreed, so all
// ranks know the same texts, and a text travels only when it is new to them.
func (c *Call) announce() {
	g, op := c.g, c.op
	g.seq++
	g.link.Enter(transport.Call{Seq: g.seq, Name: op.name})
	c.first = header{Header: shm.Header{Seq: g.seq, Digest: op.digest}}
	if len(g.known) > knownTexts {
		clear(g.known)
	}
	if _, ok := g.known[op.digest]; !ok {
		g.known[op.digest], c.first.text = op.text, op.text
	}
}

// Context ends at the call's deadline.
func (c *Call) Context() context.Context { return c.ctx }

// Name is the operation, such as "pooled forward".
func (c *Call) Name() string { return c.op.name }

func (c *Call) headerFor(peer int) header {
	h := c.first
	if c.op.splits != nil {
		h.Values = uint64(c.op.splits.Send.Count(peer))
	}
	return h
}

// Digest stands for all that the ranks must agree on, their splits apart.
func (c *Call) Digest() uint64 { return c.op.digest }

// send copies a payload for peer, after the call's header if it is the first.
func (c *Call) send(peer int, first bool, payload []byte) error {
	var msg *transport.Message
	if first {
		h := c.headerFor(peer)
		msg = transport.NewMessage(headerSize + len(h.text) + len(payload))
		h.appendTo(msg.Data[:0])
	} else {
		msg = transport.NewMessage(len(payload))
	}
	copy(msg.Data[len(msg.Data)-len(payload):], payload)
	return c.waited(c.g.link.Send(c.ctx, peer, msg), peer, shm.ToSend)
}

// anySize lets receive accept a payload of any length.
const anySize = -1

// receive hands peer's next payload, of size bytes, to use.
func (c *Call) receive(peer int, first bool, size int, use func(payload []byte)) error {
	msg, err := c.g.link.Recv(c.ctx, peer)
	if err != nil {
		if first {
			return c.waited(err, peer, shm.ToStart)
		}
		return c.waited(err, peer, shm.ToReceive)
	}
	defer msg.Release()
	payload := msg.Data
	if first {
		var h header
		if h, payload, err = parseHeader(payload); err != nil {
			return c.g.fail(transport.Corrupt, peer, c.op.name+": it sent "+err.Error())
		}
		if err := c.checkHeader(peer, h); err != nil {
			return err
		}
	}
	if size != anySize && len(payload) != size {
		return c.g.fail(transport.Corrupt, peer, fmt.Sprintf("%s: a chunk has %d bytes, expected %d", c.op.name, len(payload), size))
	}
	use(payload)
	return nil
}

func (c *Call) checkHeader(peer int, h header) error {
	g, op := c.g, c.op
	if h.Seq != g.seq || h.Digest != op.digest {
		if h.text == "" {
			h.text = g.known[h.Digest]
		}
		ours, theirs := contrast(op.text, h.text)
		return g.fail(transport.Mismatch, peer, fmt.Sprintf("call #%d of rank %d is %s, but call #%d of rank %d is %s",
			g.seq, g.rank, ours, h.Seq, peer, theirs))
	}
	if op.splits != nil && h.Values != uint64(op.splits.Recv.Count(peer)) {
		return g.fail(transport.Mismatch, peer, fmt.Sprintf("%s: rank %d sends %d values to rank %d, which expects %d",
			op.name, peer, h.Values, g.rank, op.splits.Recv.Count(peer)))
	}
	c.balance += h.Balance
	return nil
}

// checkBalance runs once all headers are in. Only a receiver knows that a
// split is not what it expects, but every rank can tell that one is not, and
// waits for that receiver's word.
func (c *Call) checkBalance() error {
	if c.balance+c.first.Balance == 0 {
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
func (c *Call) Agree() error { return c.swap(nil, nil) }

// swap sends data to every peer, and hands each peer's to use; with no use, it
// sends only headers. Those that take shared memory do so ahead of any data. The
// order of peers turns with the rank, so that no rank is everyone's first.
func (c *Call) swap(data []byte, use func(peer int, payload []byte)) error {
	rank, ranks, shared, size := c.g.rank, c.g.size, c.g.shared, anySize
	if shared != nil {
		if err := c.inMemory(func() error { return c.memory.Greet() }); err != nil {
			return err
		}
	}
	if use == nil {
		size, use = 0, func(int, []byte) {}
	}
	for step := 1; step < ranks; step++ {
		if peer := (rank + step) % ranks; size != 0 || !shared.Has(peer) {
			if err := c.send(peer, !shared.Has(peer), data); err != nil {
				return err
			}
		}
	}
	for step := 1; step < ranks; step++ {
		if peer := (rank + ranks - step) % ranks; size != 0 || !shared.Has(peer) {
			if err := c.receive(peer, !shared.Has(peer), size, func(payload []byte) { use(peer, payload) }); err != nil {
				return err
			}
		}
	}
	return c.checkBalance()
}
