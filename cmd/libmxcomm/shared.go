package main

/*
#include "engine.h"

typedef const char const_shared_char;
typedef const mxcomm_memory const_shared_memory;
*/
import "C"

import (
	"context"
	"errors"
	"time"

	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/internal/engine/peer/shm"
	"github.com/mxcomm/mxcomm/internal/engine/survey"
)

// hostPeers is a process group's shared memory, and the shm.Caller of its current call.
type hostPeers struct {
	shm.Watch
	header  shm.Header
	balance uint64 // the sum so far
	differs bool
	script  *peer.Script
}

var errMismatch = errors.New("ranks disagree")

func (p *hostPeers) Header(int) shm.Header { return p.header }

// Check leaves the decision to Agreed, which all ranks reach at the same point.
func (p *hostPeers) Check(_ int, h shm.Header) error {
	p.balance, p.differs = p.balance+h.Balance, p.differs || h.Digest != p.header.Digest
	return nil
}

// Agreed has nothing to add in a group that spans hosts, whose ranks have agreed over gloo.
func (p *hostPeers) Agreed() error {
	if p.Link.Whole && (p.balance != 0 || p.differs) {
		return errMismatch
	}
	return nil
}

//export mxcomm_shared
func mxcomm_shared(route *C.const_shared_char, rank, ranks, lag, threads C.int32_t, ask C.mxcomm_ask, answer *C.mxcomm_shared_answer, members *C.int64_t) *C.char {
	return guard(func() error {
		r := &callerRanks{rank: int(rank), size: int(ranks), callback: ask}
		link, err := shm.Connect(shm.Config{
			Rank: r.rank, Choice: peer.Choice(C.GoString(route)), Host: survey.HostID(""), OuterLag: int(lag), Threads: int(threads),
			Share: func(data []byte) ([][]byte, error) { return r.Share(context.Background(), data, nil) },
			Warn:  func(err error) { r.logger().Warn("ranks of one host use the network", "error", err) },
		})
		if link == nil {
			return err
		}
		*answer = C.mxcomm_shared_answer{shared: newHandle(&hostPeers{Watch: shm.Watch{Link: link}}), cell: C.int64_t(link.Cell), lag: C.int64_t(link.Lag)}
		for rank, flags := 0, words(members, C.int64_t(ranks)); rank < r.size; rank++ {
			flags[rank] = flag(link.Has(rank))
		}
		return nil
	})
}

//export mxcomm_shared_do
func mxcomm_shared_do(shared, handle C.uint64_t, action C.int32_t, step C.int64_t, memory *C.const_shared_memory, state *C.mxcomm_shared_state) *C.char {
	return guard(func() error {
		p := value[*hostPeers](shared)
		c, err := p.Link.Begin(p)
		if err != nil {
			return err
		}
		defer c.End()
		p.Timeout = time.Duration(min(float64(state.seconds), 1e9) * float64(time.Second))
		switch err = p.do(c, value[*planned](handle), action, int(step), memory, state); {
		case err == nil:
			state.outcome = C.MXCOMM_DONE
		case errors.Is(err, errMismatch):
			state.outcome = C.MXCOMM_MISMATCH
		}
		if lost, is := errors.AsType[*shm.LostError](err); is {
			state.outcome, state.peer = C.MXCOMM_LOST, C.int64_t(lost.Peer)
		}
		if corrupt, is := errors.AsType[*shm.CorruptError](err); is {
			state.outcome, state.peer = C.MXCOMM_CORRUPT, C.int64_t(corrupt.Peer)
		}
		return err
	})
}

func (p *hostPeers) do(c *shm.Medium, call *planned, action C.int32_t, step int, memory *C.mxcomm_memory, state *C.mxcomm_shared_state) error {
	if memory != nil {
		m, _, err := call.memory(memory)
		if err != nil {
			return err
		}
		c.Memory = &m
	}
	// The digest tells an agreement alone from one that comes with data.
	p.header, p.balance, p.differs = shm.Header{Digest: uint64(flag(action == C.MXCOMM_AGREE)), Balance: call.Balance}, call.Balance, false
	workspace := peer.Workspace{Out: uintptr(state.outgoing), In: uintptr(state.incoming), InPlace: state.in_place != 0}
	switch action {
	case C.MXCOMM_AGREE:
		return c.ExchangeHeaders()
	case C.MXCOMM_RUN:
		return c.Bind(call.Plan, workspace).Run(c, nil)
	case C.MXCOMM_BIND:
		p.script = c.Bind(call.Plan, workspace)
		return nil
	case C.MXCOMM_ARRIVE:
		return p.script.Steps[step].Arrive(c)
	case C.MXCOMM_COMPUTE:
		return p.script.Steps[step].Compute(c)
	}
	return p.script.Steps[step].Depart(c)
}

//export mxcomm_shared_hang_up
func mxcomm_shared_hang_up(shared C.uint64_t) { value[*hostPeers](shared).Link.HangUp() }
