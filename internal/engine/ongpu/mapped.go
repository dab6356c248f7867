package ongpu

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/mxcomm/mxcomm/internal/codec/gpucodec"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/internal/engine/peer/gpupeer"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/transport"
)

// mapped is the route through peer memory, and through NCCL between domains.
type mapped struct {
	*Group
	peers *gpupeer.Link
	// outer is nil if the group is one domain.
	outer *direct
	// relay passes a failure from the transport to the gates, or the other way, until stopping is closed.
	stopping chan struct{}
	relay    sync.WaitGroup
}

func (*mapped) name() string { return "peer memory" }

func (m *mapped) link() plan.Link {
	l := m.peers.Rounds()
	l.Inner = m.outer != nil && m.outer.hasInner()
	return l
}

func (m *mapped) open(ctx context.Context) error {
	if err := m.core.Locate(ctx, m.Engine(0)); err != nil {
		return err
	}
	// Stochastic draws depend on a call's number. Connecting takes none, so that they match those of host buffers.
	return m.core.Uncounted("preparing the GPU", func() error { return m.connect(ctx) })
}

func (m *mapped) connect(ctx context.Context) (err error) {
	link := m.core.Link()
	m.peers, err = gpupeer.Connect((*gpucodec.Device)(m.device), gpupeer.Group{
		Rank: link.Rank(), Ranks: link.Size(), Domains: m.core.Domains(m.name()),
		Share: func(data []byte) ([][]byte, error) { return m.core.Share(ctx, data) },
	})
	if err != nil {
		return err
	}
	if !m.peers.Whole() {
		// The gates must know of an aborted transfer before the stream runs on.
		m.outer = &direct{Group: m.Group, betweenDomains: true, beforeAbort: m.peers.Stop}
		if err := m.outer.open(ctx); err != nil {
			return errors.Join(err, m.peers.Close())
		}
	}
	m.stopping = make(chan struct{})
	m.relay.Go(func() {
		select {
		case <-m.stopping:
		case <-link.Done():
			m.peers.Stop()
		case <-m.peers.Failed():
			_ = m.check() // Wait and later calls report it
		}
	})
	return nil
}

// check ends the group if a gate has failed.
func (m *mapped) check() error {
	link := m.core.Link()
	if err := link.Err(); err != nil {
		return err
	}
	if f, failed := errors.AsType[*gpupeer.Fault](m.peers.Err()); failed {
		return link.Fail(transport.Error{Kind: transport.Kind(f.Kind), Rank: f.Rank, Reporter: link.Rank(), Detail: "over peer memory: " + f.Detail})
	}
	return nil
}

func (m *mapped) run(c *exchange.Call, p *plan.Plan, w work) error {
	if err := m.check(); err != nil {
		return err
	}
	deadline, _ := c.Context().Deadline()
	script := m.peers.Bind(p, peer.Workspace{Out: m.workspace.addr, In: m.workspace.addr, InPlace: true})
	medium := m.peers.Begin(gpupeer.Params{Stream: w.stream, Memory: w.memory, Digest: c.Digest(), Balance: p.Balance, Timeout: time.Until(deadline)})
	m.core.CountWire(script.Bytes)
	if m.outer == nil {
		return medium.Enqueue(script, nil, 0)
	}
	if err := c.Agree(); err != nil {
		return err
	}
	for i, step := range p.Steps {
		if step.Start != nil {
			script.Steps[i].Start.Level = step.Start.Level // What leaves the domain keeps its round's communicator.
		}
	}
	return m.outer.watch.enqueue(c, w.stream, func() error {
		return medium.Enqueue(script, directRunner{w, m.outer, c.Context()}, m.workspace.addr)
	})
}

func (m *mapped) capturable() bool { return m.outer == nil }

func (m *mapped) stop() error {
	close(m.stopping)
	m.relay.Wait()
	if m.core.Link().Err() != nil {
		m.peers.Stop()
	}
	if m.outer == nil {
		return nil
	}
	return m.outer.stop()
}

func (m *mapped) free() error {
	if m.outer == nil {
		return m.peers.Close()
	}
	return errors.Join(m.peers.Close(), m.outer.free())
}
