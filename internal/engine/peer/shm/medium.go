package shm

import (
	"errors"
	"fmt"

	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// Beside the data, Written counts each post's step and length, and each header.
const mailBytes, headerBytes = 8, 32

// Caller is the group that makes a call. It checks the headers, and decides how long a wait may last.
type Caller interface {
	// Header returns this rank's header for a peer.
	Header(peer int) Header
	// Check is given each peer's header, and Agreed is called after the last.
	Check(peer int, h Header) error
	Agreed() error
	// BeforeWait is called before each wait for a post. An error ends the call.
	BeforeWait(peer int, w Wait) error
	// Sleep returns when the peer has called Wake for this rank, or with the error that ends the call.
	Sleep(peer int, w Wait) error
	Wake(peer int) error
}

// CorruptError is a step count or a length from a peer that differs from what this rank expects.
type CorruptError struct {
	Peer   int
	Detail string
}

func (e *CorruptError) Error() string { return e.Detail }

// Medium is the peer.Medium of one call.
type Medium struct {
	*Link
	// Memory is what ops work on.
	Memory *kernels.Memory
	// Written counts the bytes that were posted.
	Written int

	caller Caller
}

// Begin starts a call. The caller must call End.
func (l *Link) Begin(p Caller) (*Medium, error) {
	l.mu.Lock()
	if l.memory == nil {
		l.mu.Unlock()
		return nil, errors.New("the group is closed")
	}
	return &Medium{Link: l, caller: p}, nil
}

// End lets the next call begin.
func (m *Medium) End() {
	if len(m.workspace) > keptWorkspace {
		_ = m.dropWorkspace() // which fails only for memory that is not mapped
	}
	m.mu.Unlock()
}

// Workspace returns memory outside Go's heap, which is valid until End.
func (m *Medium) Workspace(bytes int) (_ []byte, err error) {
	if bytes > len(m.workspace) {
		if err = m.dropWorkspace(); err == nil {
			m.workspace, err = mapPrivate(2 * bytes)
		}
	}
	return m.workspace, err
}

// Describe publishes the text behind a digest, so that a peer that disagrees can quote it.
// It must precede the first Post.
func (m *Medium) Describe(digest uint64, text string) {
	if d := &m.states[m.own]; digest != m.digest {
		d.length.Store(uint32(copy(d.text[:], text)))
		m.digest = digest
	}
}

// Description returns the text of a peer whose header has arrived.
func (m *Medium) Description(rank int) string {
	member, _ := m.Member(rank)
	d := &m.states[member]
	return string(d.text[:min(d.length.Load(), maxText)])
}

// Bind returns this call's script, from a cache if it can. Calls start in alternating
// slots, so that a small call need not wait for the peers to finish the previous one.
func (m *Medium) Bind(p *plan.Plan, w peer.Workspace) *peer.Script {
	w.Turn = m.turn
	for _, b := range m.bound {
		if b.plan == p && b.workspace == w {
			return b.script
		}
	}
	copy(m.bound[1:], m.bound[:])
	m.bound[0] = binding{p, w, m.Link.Bind(p, w)}
	return m.bound[0].script
}

// binding is a cached script.
type binding struct {
	plan      *plan.Plan
	workspace peer.Workspace
	script    *peer.Script
}

// ExchangeHeaders exchanges the headers alone.
func (m *Medium) ExchangeHeaders() error { return m.Bind(peer.Nothing, peer.Workspace{}).Run(m, nil) }

// Acquire implements peer.Medium.
func (m *Medium) Acquire(mail []peer.Mail) error {
	for _, cell := range mail {
		if err := m.awaitCount(&m.mailbox(m.own, cell.Member).released[cell.Slot], m.pairs[cell.Member].sent[cell.Slot], cell, ToSend); err != nil {
			return err
		}
	}
	return nil
}

// Post implements peer.Medium.
func (m *Medium) Post(mail []peer.Mail, first bool) error {
	for _, cell := range mail {
		slot, sent := &m.mailbox(m.own, cell.Member).slots[cell.Slot], &m.pairs[cell.Member].sent[cell.Slot]
		if m.Written += mailBytes + cell.Bytes; first {
			slot.header, m.Written = m.caller.Header(cell.Peer), m.Written+headerBytes
		}
		*sent++
		slot.bytes.Store(uint32(cell.Bytes))
		slot.posted.Store(*sent)
	}
	if first {
		m.turn = 1 - mail[0].Slot
	}
	return m.wake(mail)
}

// Await implements peer.Medium. If Agreed fails, it releases the cells, so the link stays usable.
func (m *Medium) Await(mail []peer.Mail, first bool) error {
	w := ToReceive
	if first {
		w = ToStart
	}
	if err := m.caller.BeforeWait(mail[0].Peer, w); err != nil {
		return err
	}
	for _, cell := range mail {
		slot, taken := &m.mailbox(cell.Member, m.own).slots[cell.Slot], &m.pairs[cell.Member].taken[cell.Slot]
		*taken++
		err := m.awaitCount(&slot.posted, *taken, cell, w)
		if err == nil && first {
			err = m.caller.Check(cell.Peer, slot.header)
		}
		if err != nil {
			return err
		}
	}
	if first {
		if err := m.caller.Agreed(); err != nil {
			_ = m.Release(mail) // The disagreement matters more than a peer that cannot be woken.
			return err
		}
	}
	for _, cell := range mail {
		if bytes := m.mailbox(cell.Member, m.own).slots[cell.Slot].bytes.Load(); int(bytes) != cell.Bytes {
			return &CorruptError{cell.Peer, fmt.Sprintf("a chunk has %d bytes, expected %d", bytes, cell.Bytes)}
		}
	}
	return nil
}

// Release implements peer.Medium.
func (m *Medium) Release(mail []peer.Mail) error {
	for _, cell := range mail {
		m.mailbox(cell.Member, m.own).released[cell.Slot].Store(m.pairs[cell.Member].taken[cell.Slot])
	}
	return m.wake(mail)
}

// Copy implements peer.Medium.
func (m *Medium) Copy(copies []peer.Copy) error {
	for _, x := range copies {
		from := raw.At(x.From, x.Bytes)
		if x.Varies {
			if from = delta.Trim(from); x.Sends {
				m.Written -= x.Bytes - len(from) // Post counts all the room.
			}
		}
		copy(raw.At(x.To, x.Bytes), from)
	}
	return nil
}

// Run implements peer.Medium.
func (m *Medium) Run(op *plan.Op) error { return m.Memory.OnMapped(op) }
