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

var errBusy = errors.New("another goroutine has a call running on this group, so ranks cannot agree on their order")

// signature is what all ranks must agree on in a call.
type signature struct {
	name string
	// text describes the call, starting with its name, and digest is a hash of the text.
	text   string
	digest uint64
	// calls is how many call numbers it takes: two for an all-reduce, one for each rounding.
	calls int
	// splits is the plan of an all-to-all in which only the sender and the receiver know a split's size.
	splits *plan.Plan
}

// newSignature puts the details, if any, after the name in the text.
func newSignature(name, details string) signature {
	text := name
	if details != "" {
		text += " (" + details + ")"
	}
	digest := fnv.New64a()
	digest.Write([]byte(text))
	return signature{name: name, text: text, digest: digest.Sum64(), calls: 1}
}

// Call is one collective in progress. In it every rank sends every other at
// least one message, and the first has a header; so a call succeeds on a rank
// only if all ranks made the same one.
type Call struct {
	g         *Group
	ctx       context.Context // ends at the call's deadline
	signature *signature
	start     time.Time
	header    header      // this rank's, less what differs by peer
	balance   uint64      // the sum over the peers' headers seen so far
	medium    *shm.Medium // set during withSharedMemory
}

// run makes op the group's next call. Any error ends the group.
func (g *Group) run(ctx context.Context, op *signature, body func(*Call) error) error {
	if err := g.link.Err(); err != nil {
		return err
	}
	if !g.busy.CompareAndSwap(false, true) {
		return g.Abort(op.name, errBusy)
	}
	defer g.busy.Store(false)
	c := &Call{g: g, signature: op, start: time.Now()}
	var cancel context.CancelFunc
	c.ctx, cancel = context.WithTimeout(ctx, g.timeout)
	defer cancel()
	c.announce()
	if err := ctx.Err(); err != nil {
		return c.abort(err)
	}
	if err := body(c); err != nil {
		return c.abort(err)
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
	g, op := c.g, c.signature
	g.seq++
	g.link.Enter(transport.Call{Seq: g.seq, Name: op.name})
	c.header = header{Header: shm.Header{Seq: g.seq, Digest: op.digest}}
	if len(g.known) > knownTexts {
		clear(g.known)
	}
	if _, ok := g.known[op.digest]; !ok {
		g.known[op.digest], c.header.text = op.text, op.text
	}
}

// Context ends at the call's deadline.
func (c *Call) Context() context.Context { return c.ctx }

// Name is the operation, such as "pooled forward".
func (c *Call) Name() string { return c.signature.name }

func (c *Call) headerFor(peer int) header {
	h := c.header
	if c.signature.splits != nil {
		h.Values = uint64(c.signature.splits.Send.Count(peer))
	}
	return h
}

// Digest is a hash of all that the ranks must agree on, except for their splits.
func (c *Call) Digest() uint64 { return c.signature.digest }

// newMessage returns a message that ends in room for a payload of so many bytes. The
// first message to a peer starts with the call's header.
func (c *Call) newMessage(peer int, first bool, bytes int) *transport.Message {
	if !first {
		return transport.NewMessage(bytes)
	}
	h := c.headerFor(peer)
	msg := transport.NewMessage(headerSize + len(h.text) + bytes)
	h.appendTo(msg.Data[:0])
	return msg
}

// send hands a message over to the transport.
func (c *Call) send(peer int, msg *transport.Message) error {
	return c.blameIfLate(c.g.link.Send(c.ctx, peer, msg), peer, shm.ToSend)
}

// sendCopy sends a copy of a payload.
func (c *Call) sendCopy(peer int, first bool, payload []byte) error {
	msg := c.newMessage(peer, first, len(payload))
	copy(msg.Data[len(msg.Data)-len(payload):], payload)
	return c.send(peer, msg)
}

// anySize lets receive accept a payload of any length.
const anySize = -1

// receive returns peer's next message, which the caller releases, and the payload in it, of size bytes.
func (c *Call) receive(peer int, first bool, size int) (*transport.Message, []byte, error) {
	msg, err := c.g.link.Recv(c.ctx, peer)
	if err != nil && first {
		return nil, nil, c.blameIfLate(err, peer, shm.ToStart)
	} else if err != nil {
		return nil, nil, c.blameIfLate(err, peer, shm.ToReceive)
	}
	payload, err := c.checkMessage(peer, first, size, msg.Data)
	if err != nil {
		msg.Release()
		return nil, nil, err
	}
	return msg, payload, nil
}

// checkMessage checks a message's header, if it is the peer's first, and returns its payload.
func (c *Call) checkMessage(peer int, first bool, size int, data []byte) (payload []byte, err error) {
	if payload = data; first {
		var h header
		if h, payload, err = parseHeader(data); err != nil {
			return nil, c.g.fail(transport.Corrupt, peer, c.signature.name+": it sent "+err.Error())
		}
		if err := c.checkHeader(peer, h); err != nil {
			return nil, err
		}
	}
	if size != anySize && len(payload) != size {
		return nil, c.g.fail(transport.Corrupt, peer, fmt.Sprintf("%s: a chunk has %d bytes, expected %d", c.signature.name, len(payload), size))
	}
	return payload, nil
}

func (c *Call) checkHeader(peer int, h header) error {
	g, op := c.g, c.signature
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

// checkBalance runs once all headers are in. The balances tell every rank that some split
// is not what its receiver expects, but only that receiver knows which. So the other
// ranks wait for it to fail the group with the details.
func (c *Call) checkBalance() error {
	if c.balance+c.header.Balance == 0 {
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
func (c *Call) Agree() error { return c.exchangeWithAll(nil, 0, func(int, []byte) {}) }

// exchangeWithAll sends data to every peer, and passes each peer's data, of a size or of anySize, to use.
// With a size of 0 it exchanges only headers. Ranks that share memory exchange their headers there
// first. Each rank starts with the peer after it, so that no rank is everyone's first.
func (c *Call) exchangeWithAll(data []byte, size int, use func(peer int, payload []byte)) error {
	rank, ranks, shared := c.g.rank, c.g.size, c.g.shared
	if shared != nil {
		if err := c.withSharedMemory(func() error { return c.medium.ExchangeHeaders() }); err != nil {
			return err
		}
	}
	for step := 1; step < ranks; step++ {
		if peer := (rank + step) % ranks; size != 0 || !shared.Has(peer) {
			if err := c.sendCopy(peer, !shared.Has(peer), data); err != nil {
				return err
			}
		}
	}
	for step := 1; step < ranks; step++ {
		if peer := (rank + ranks - step) % ranks; size != 0 || !shared.Has(peer) {
			msg, payload, err := c.receive(peer, !shared.Has(peer), size)
			if err != nil {
				return err
			}
			use(peer, payload)
			msg.Release()
		}
	}
	return c.checkBalance()
}
