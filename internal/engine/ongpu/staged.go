package ongpu

import (
	"context"
	"errors"

	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// staged is the route through a copy of the workspace in pinned host memory. It
// runs the plans of host buffers, and so puts the same bytes on the wire.
type staged struct {
	*Group
	pinned []byte
	idle   driver.Event // follows the last copy to or from pinned
}

func (*staged) name() string               { return "" }
func (*staged) link() plan.Link            { return exchange.TransportLink }
func (*staged) stop() error                { return nil }
func (*staged) capturable() bool           { return false }
func (*staged) open(context.Context) error { return nil }
func (s *staged) check() error             { return s.core.Link().Err() }

func (s *staged) run(c *exchange.Call, p *plan.Plan, w work) (err error) {
	if s.idle == 0 {
		if s.idle, err = s.context.NewEvent(); err != nil {
			return err
		}
	}
	if len(s.pinned) < p.Workspace {
		if err := s.await(c.Context(), s.idle); err != nil {
			return err
		}
		small := s.pinned
		s.pinned = nil
		if err := s.context.FreeHost(small); err != nil {
			return err
		}
		if s.pinned, err = s.context.AllocHost(s.workspace.bytes); err != nil {
			return err
		}
	}
	return c.Transport(p, s.pinned, func(wire *exchange.Wire) error { return p.Run(stagedRunner{w, s, wire, c.Context()}) })
}

func (s *staged) free() error {
	err := s.context.FreeHost(s.pinned)
	if s.idle != 0 {
		err = errors.Join(err, s.context.DestroyEvent(s.idle))
	}
	return err
}

type stagedRunner struct {
	work
	s    *staged
	wire *exchange.Wire
	ctx  context.Context
}

func (r stagedRunner) Start(round *plan.Round) error {
	err := r.copy(round.Send, func(host []byte, device uintptr) error { return r.context.Download(r.stream, host, device) })
	if err != nil {
		return err
	}
	if err := r.await(r.ctx, r.s.idle); err != nil {
		return err
	}
	return r.wire.Start(round)
}

func (r stagedRunner) Await(round *plan.Round) error {
	// An earlier round may still be on its way up from the same slot.
	if err := r.await(r.ctx, r.s.idle); err != nil {
		return err
	}
	if err := r.wire.Await(round); err != nil {
		return err
	}
	return r.copy(round.Recv, func(host []byte, device uintptr) error { return r.context.Upload(r.stream, device, host) })
}

// copy enqueues one copy for each run of messages that touch or overlap.
func (r stagedRunner) copy(messages []plan.Message, enqueue func(host []byte, device uintptr) error) error {
	for i := 0; i < len(messages); {
		start, end := messages[i].At, messages[i].At
		for ; i < len(messages) && start <= messages[i].At && messages[i].At <= end; i++ {
			end = max(end, messages[i].At+messages[i].Bytes)
		}
		if err := enqueue(r.s.pinned[start:end], r.workspace.addr+uintptr(start)); err != nil {
			return err
		}
	}
	return r.context.Record(r.stream, r.s.idle)
}
