package ongpu

import (
	"context"
	"errors"
	"slices"

	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
	"github.com/mxcomm/mxcomm/internal/gpu/nccl"
)

// RoundBytes is what a round may send, and what it may receive. On NVLink that is
// about 50 us of transfer, well above the cost of launching it. Only tests change it.
var RoundBytes = 32 << 20

// direct is the route through NCCL. Kernels run on the caller's stream and
// transfers on the route's own, so one round travels while the next is encoded
// and the last decoded. All communicators share that stream, so every rank
// runs their kernels in the plan's order, and they cannot deadlock.
type direct struct {
	*Group
	// betweenDomains is set if peer memory carries all messages inside a domain.
	betweenDomains bool
	// beforeAbort, if any, runs before the watchdog aborts the communicators.
	beforeAbort func()

	library *nccl.Library
	comms   communicators
	stream  driver.Stream
	watch   *watchdog

	encoded driver.Event
	// inFlight has an event behind each round that has not been awaited, oldest first.
	inFlight, spare []driver.Event
	send, recv      []nccl.Span // by rank of the round's communicator
}

func (d *direct) open(ctx context.Context) (err error) {
	defer func() {
		if err != nil {
			err = errors.Join(err, d.comms.abort(), d.free())
		}
	}()
	if d.library, err = nccl.Load(d.context.Platform); err != nil {
		return err
	}
	if err := d.allocate(); err != nil {
		return err
	}
	if err := d.connect(ctx); err != nil {
		return err
	}
	d.watch = startWatchdog(d)
	return nil
}

func (d *direct) allocate() (err error) {
	ranks := d.core.Link().Size()
	d.send, d.recv = make([]nccl.Span, ranks), make([]nccl.Span, ranks)
	if d.stream, err = d.context.NewStream(); err != nil {
		return err
	}
	if d.encoded, err = d.context.NewEvent(); err != nil {
		return err
	}
	// Enlarging the workspace waits for the device, so start with what an all-reduce needs.
	return d.workspace.grow(d.context, 6*RoundBytes)
}

// connect finds the domains, and forms the communicators that suit them.
func (d *direct) connect(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, d.core.Timeout())
	defer cancel()
	if err := d.core.Barrier(ctx, "connecting over "+d.name()); err != nil {
		return err
	}
	// NVLink may join ranks that the group's sockets do not, so each route has its own domains.
	engine := d.Engine(0)
	if err := d.core.Locate(ctx, engine); err != nil {
		return err
	}
	levels := []plan.Level{plan.Whole}
	if domains := d.core.Domains(engine.Route()); domains.Nested() && domains.Equal() {
		d.comms.domains, levels = domains, append(levels, plan.Rail)
		if !d.betweenDomains {
			levels = append(levels, plan.Domain)
		}
	}
	return d.join(ctx, levels)
}

func (d *direct) name() string   { return d.library.Name }
func (d *direct) check() error   { return d.core.Link().Err() }
func (*direct) capturable() bool { return false }

// hasInner reports whether reductions use communicators other than the whole group's.
func (d *direct) hasInner() bool { return d.comms.domains != nil }

func (d *direct) link() plan.Link {
	return plan.Link{RoundBytes: RoundBytes, MaxChunk: RoundBytes, Lag: 1, Inner: d.hasInner(), Collectives: d.hasInner()}
}

func (d *direct) run(c *exchange.Call, p *plan.Plan, w work) error {
	// The first round is encoded while the ranks agree. Nothing is sent before
	// they have, since NCCL hangs or corrupts when sizes differ.
	first, rest := p.Steps[0], plan.Plan{Steps: p.Steps[1:]}
	for i := range first.Ops {
		if err := w.Run(&first.Ops[i]); err != nil {
			return err
		}
	}
	if err := c.Agree(); err != nil {
		return err
	}
	r := directRunner{w, d, c.Context()}
	return d.watch.enqueue(c, w.stream, func() error {
		if err := r.Start(first.Start); err != nil {
			return err
		}
		return rest.Run(r)
	})
}

// directRunner is the plan.Runner of one call through NCCL.
type directRunner struct {
	work
	d   *direct
	ctx context.Context
}

func (r directRunner) Start(round *plan.Round) (err error) {
	d, gpu := r.d, r.context
	if err := errors.Join(gpu.Record(r.stream, d.encoded), gpu.StreamWait(d.stream, d.encoded)); err != nil {
		return err
	}
	if err := r.transfer(round); err != nil {
		return d.explain(r.ctx, err)
	}
	var arrived driver.Event
	if len(d.spare) > 0 {
		arrived, d.spare = d.spare[0], d.spare[1:]
	} else if arrived, err = gpu.NewEvent(); err != nil {
		return err
	}
	d.inFlight = append(d.inFlight, arrived)
	return gpu.Record(d.stream, arrived)
}

// transfer enqueues a round on the communicator of its level. It returns only once NCCL has
// launched it, so that the kernels of several communicators reach the stream in order.
func (r directRunner) transfer(round *plan.Round) (err error) {
	d, comm, out := r.d, r.d.comms.byLevel[round.Level], r.workspace.addr
	if round.FromSource {
		out = r.memory.Src.Addr
	}
	var sent int
	if round.Shape == plan.Gather {
		sent = round.In.Bytes - round.Out.Bytes
		own := nccl.Span{Addr: out + uintptr(round.Out.At), Bytes: round.Out.Bytes}
		err = comm.AllGather(d.stream, own, r.workspace.addr+uintptr(round.In.At))
	} else {
		sent = d.locate(d.send, round.Level, round.Send, out)
		d.locate(d.recv, round.Level, round.Recv, r.workspace.addr)
		err = comm.Exchange(d.stream, d.send, d.recv)
	}
	if err == nil {
		err = poll(r.ctx, d.core.Link(), comm.Idle)
	}
	if err == nil {
		d.core.CountWire(sent)
	}
	return err
}

// locate fills spans with the device addresses of messages that count from base.
// It returns the bytes of those whose peer is another rank.
func (d *direct) locate(spans []nccl.Span, level plan.Level, messages []plan.Message, base uintptr) (bytes int) {
	link := d.core.Link()
	clear(spans)
	for _, m := range messages {
		index, _ := d.comms.place(level, m.Peer, link.Size())
		spans[index] = nccl.Span{Addr: base + uintptr(m.At), Bytes: m.Bytes}
		if m.Peer != link.Rank() {
			bytes += m.Bytes
		}
	}
	return bytes
}

func (r directRunner) Await(*plan.Round) error {
	d, arrived := r.d, r.d.inFlight[0]
	d.inFlight, d.spare = d.inFlight[1:], append(d.spare, arrived)
	return r.context.StreamWait(r.stream, arrived)
}

func (d *direct) stop() error {
	d.watch.stop()
	if d.core.Link().Err() != nil {
		return d.comms.abort()
	}
	return d.comms.destroy()
}

func (d *direct) free() error {
	var errs []error
	for _, e := range slices.Concat(d.inFlight, d.spare, []driver.Event{d.encoded}) {
		if e != 0 {
			errs = append(errs, d.context.DestroyEvent(e))
		}
	}
	if d.stream != 0 {
		errs = append(errs, d.context.DestroyStream(d.stream))
	}
	return errors.Join(errs...)
}
