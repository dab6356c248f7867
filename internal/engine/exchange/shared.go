package exchange

import (
	"context"
	"time"

	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/internal/engine/peer/shm"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/transport"
)

// ShareMemory lets the ranks of each host use shared memory in place of the
// transport. All ranks call it together, before any other use of the group.
func (g *Group) ShareMemory(ctx context.Context, host string, choice peer.Choice) error {
	var shared *shm.Link
	err := g.Uncounted("sharing memory", func() (err error) {
		shared, err = shm.Connect(shm.Config{
			Rank: g.rank, Choice: choice, Host: host, OuterLag: TransportLink.Lag,
			Share: func(data []byte) ([][]byte, error) { return g.Share(ctx, data) },
			Warn:  func(err error) { g.log.WarnContext(ctx, "ranks of one host use the network", "error", err) },
		})
		return err
	})
	g.shared = shared
	return err
}

// Route names the way that host buffers take, or is empty in a group of one.
func (g *Group) Route() string {
	if g.size == 1 {
		return ""
	}
	return g.shared.Route()
}

// Waited is the time spent waiting for a peer outside the transport.
func (g *Group) Waited(peer int) (send, receive time.Duration) { return g.shared.Waited(peer) }

// adaptRounds fits the transport's rounds to shared memory, if the group uses any.
func (g *Group) adaptRounds(l plan.Link) plan.Link {
	if g.shared != nil && g.shared.Whole {
		return g.shared.Geometry.Link()
	}
	l.Apart = l.Apart || g.shared != nil
	return l
}

// withSharedMemory runs body with c.medium set.
func (c *Call) withSharedMemory(body func() error) (err error) {
	if c.medium, err = c.g.shared.Begin(sharedCaller{c}); err != nil {
		return err
	}
	defer c.medium.End()
	c.medium.Describe(c.signature.digest, c.signature.text)
	err = body()
	c.g.CountWire(c.medium.Written)
	return err
}

// sharedCaller is a call's shm.Caller. A rank that waits long sleeps in the transport, and
// its peer wakes it with an empty message. So the transport knows who waits for
// whom, and ends the wait as it does any other.
type sharedCaller struct{ *Call }

func (p sharedCaller) Header(peer int) shm.Header { return p.headerFor(peer).Header }

func (p sharedCaller) Check(peer int, h shm.Header) error {
	theirs := header{Header: h}
	if h.Digest != p.signature.digest {
		theirs.text = p.medium.Description(peer)
	}
	return p.checkHeader(peer, theirs)
}

func (p sharedCaller) Agreed() error {
	if !p.g.shared.Whole {
		return nil
	}
	return p.checkBalance()
}

func (p sharedCaller) BeforeWait(peer int, w shm.Wait) error {
	if err := p.g.link.Err(); err != nil {
		return err
	}
	return p.blameIfLate(p.ctx.Err(), peer, w)
}

func (p sharedCaller) Sleep(peer int, w shm.Wait) error {
	msg, err := p.g.link.Recv(p.ctx, peer)
	if err == nil {
		msg.Release()
	}
	return p.blameIfLate(err, peer, w)
}

func (p sharedCaller) Wake(peer int) error {
	return p.blameIfLate(p.g.link.Send(p.ctx, peer, transport.NewMessage(0)), peer, shm.ToSend)
}

// copyingLink moves the rounds of a call whose kernels cannot reach shared memory, by copying
// between the workspace and the cells.
type copyingLink struct {
	medium *shm.Medium
	outer  peer.Outer
	// starts and awaits are the steps that Start and Await have not passed yet.
	starts, awaits []peer.Step
}

func (c *copyingLink) Start(*plan.Round) error {
	for c.starts[0].Start == nil {
		c.starts = c.starts[1:]
	}
	step := &c.starts[0]
	if c.starts = c.starts[1:]; c.outer != nil {
		if err := c.outer.Start(step.Start); err != nil {
			return err
		}
	}
	return step.Depart(c.medium)
}

func (c *copyingLink) Await(*plan.Round) error {
	for c.awaits[0].Await == nil {
		c.awaits = c.awaits[1:]
	}
	step := &c.awaits[0]
	if c.awaits = c.awaits[1:]; c.outer != nil {
		if err := c.outer.Await(step.Await); err != nil {
			return err
		}
	}
	return step.Arrive(c.medium)
}
