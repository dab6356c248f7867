package shm

import (
	"errors"
	"fmt"

	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// What Written counts beside the data: a mail's count and length, and a header.
const mailBytes, headerBytes = 8, 32

// Party is the group that makes a call. It judges the headers, and ends long waits.
type Party interface {
	// Header is this rank's, for a peer.
	Header(peer int) Header
	// Check takes each peer's header, and Agreed follows the last.
	Check(peer int, h Header) error
	Agreed() error
	// Busy precedes each wait for mail, and returns an error to end the call.
	Busy(peer int, w Wait) error
	// Sleep returns when the peer has called Wake for this rank, or with the error that ends the call.
	Sleep(peer int, w Wait) error
	Wake(peer int) error
}

// CorruptError is a peer's count or length that this rank's own belie.
type CorruptError struct {
	Peer   int
	Detail string
}

func (e *CorruptError) Error() string { return e.Detail }

// Call is the peer.Medium of one call.
type Call struct {
	*Link
	// Memory is what ops work on.
	Memory *kernels.Memory
	// Written counts the bytes that were posted.
	Written int

	party Party
}

// Begin starts a call, which must End.
func (l *Link) Begin(p Party) (*Call, error) {
	l.mu.Lock()
	if l.memory == nil {
		l.mu.Unlock()
		return nil, errors.New("the group is closed")
	}
	return &Call{Link: l, party: p}, nil
}

// End lets the next call begin.
func (c *Call) End() {
	if len(c.workspace) > keptWorkspace {
		_ = c.dropWorkspace() // which fails only for memory that is not mapped
	}
	c.mu.Unlock()
}

// Workspace returns memory outside Go's heap, which is good until End.
func (c *Call) Workspace(bytes int) (_ []byte, err error) {
	if bytes > len(c.workspace) {
		if err = c.dropWorkspace(); err == nil {
			c.workspace, err = mapPrivate(2 * bytes)
		}
	}
	return c.workspace, err
}

// Describe shows the text behind a digest, for a peer that disagrees. It precedes the first Post.
func (c *Call) Describe(digest uint64, text string) {
	if d := &c.desks[c.own]; digest != c.digest {
		d.length.Store(uint32(copy(d.text[:], text)))
		c.digest = digest
	}
}

// Description returns the text of a peer whose header has arrived.
func (c *Call) Description(rank int) string {
	member, _ := c.Member(rank)
	d := &c.desks[member]
	return string(d.text[:min(d.length.Load(), maxText)])
}

// Bind is peer.Link's, for the one script of this call. Calls take turns with the
// slots, so that a small one need not wait for the peers to end the last.
func (c *Call) Bind(p *plan.Plan, w peer.Workspace) *peer.Script {
	w.Turn = c.turn
	for _, b := range c.bound {
		if b.plan == p && b.workspace == w {
			return b.script
		}
	}
	copy(c.bound[1:], c.bound[:])
	c.bound[0] = binding{p, w, c.Link.Bind(p, w)}
	return c.bound[0].script
}

// binding spares a call that comes again the making of its script.
type binding struct {
	plan      *plan.Plan
	workspace peer.Workspace
	script    *peer.Script
}

// Greet exchanges the headers alone.
func (c *Call) Greet() error { return c.Bind(peer.Nothing, peer.Workspace{}).Run(c, nil) }

// Acquire implements peer.Medium.
func (c *Call) Acquire(mail []peer.Mail) error {
	for _, m := range mail {
		if err := c.reach(&c.box(c.own, m.Member).released[m.Slot], c.pairs[m.Member].sent[m.Slot], m, ToSend); err != nil {
			return err
		}
	}
	return nil
}

// Post implements peer.Medium.
func (c *Call) Post(mail []peer.Mail, first bool) error {
	for _, m := range mail {
		slot, sent := &c.box(c.own, m.Member).slots[m.Slot], &c.pairs[m.Member].sent[m.Slot]
		if c.Written += mailBytes + m.Bytes; first {
			slot.header, c.Written = c.party.Header(m.Peer), c.Written+headerBytes
		}
		*sent++
		slot.bytes.Store(uint32(m.Bytes))
		slot.posted.Store(*sent)
	}
	if first {
		c.turn = 1 - mail[0].Slot
	}
	return c.wake(mail)
}

// Await implements peer.Medium. After an error of Agreed the call has left nothing behind.
func (c *Call) Await(mail []peer.Mail, first bool) error {
	w := ToReceive
	if first {
		w = ToStart
	}
	if err := c.party.Busy(mail[0].Peer, w); err != nil {
		return err
	}
	for _, m := range mail {
		slot, taken := &c.box(m.Member, c.own).slots[m.Slot], &c.pairs[m.Member].taken[m.Slot]
		*taken++
		err := c.reach(&slot.posted, *taken, m, w)
		if err == nil && first {
			err = c.party.Check(m.Peer, slot.header)
		}
		if err != nil {
			return err
		}
	}
	if first {
		if err := c.party.Agreed(); err != nil {
			_ = c.Release(mail) // a peer that cannot be woken matters less
			return err
		}
	}
	for _, m := range mail {
		if bytes := c.box(m.Member, c.own).slots[m.Slot].bytes.Load(); int(bytes) != m.Bytes {
			return &CorruptError{m.Peer, fmt.Sprintf("a chunk has %d bytes, expected %d", bytes, m.Bytes)}
		}
	}
	return nil
}

// Release implements peer.Medium.
func (c *Call) Release(mail []peer.Mail) error {
	for _, m := range mail {
		c.box(m.Member, c.own).released[m.Slot].Store(c.pairs[m.Member].taken[m.Slot])
	}
	return c.wake(mail)
}

// Copy implements peer.Medium.
func (c *Call) Copy(copies []peer.Copy) error {
	for _, x := range copies {
		copy(raw.At(x.To, x.Bytes), raw.At(x.From, x.Bytes))
	}
	return nil
}

// Run implements peer.Medium.
func (c *Call) Run(op *plan.Op) error { return c.Memory.OnMapped(op) }
