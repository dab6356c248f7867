package ongpu

import (
	"context"
	"errors"
	"fmt"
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
// and the last decoded.
type direct struct {
	*Group
	library *nccl.Library
	comm    *nccl.Comm
	stream  driver.Stream
	watch   *watchdog
	// beforeAbort, if any, runs before the watchdog aborts the communicator.
	beforeAbort func()

	encoded driver.Event
	// flying follows each round that has not been awaited, oldest first.
	flying, spare []driver.Event
	send, recv    []nccl.Span // by rank
}

func (d *direct) open(ctx context.Context) (err error) {
	defer func() {
		if err != nil {
			if d.comm != nil {
				err = errors.Join(err, d.comm.Abort())
			}
			err = errors.Join(err, d.free())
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

// connect forms the communicator around an id that rank 0 shares with the group.
func (d *direct) connect(ctx context.Context) (err error) {
	link := d.core.Link()
	ctx, cancel := context.WithTimeout(ctx, d.core.Timeout())
	defer cancel()
	if err := d.core.Barrier(ctx, "connecting over "+d.name()); err != nil {
		return err
	}
	var id nccl.ID
	if link.Rank() == 0 {
		if id, err = d.library.NewID(); err != nil {
			return err
		}
	}
	ids, err := d.core.Share(ctx, id[:])
	if err != nil {
		return err
	}
	if len(ids[0]) != len(id) {
		return fmt.Errorf("rank 0 shared %d bytes as the id, not %d", len(ids[0]), len(id))
	}
	if d.comm, err = d.library.Join(d.context, nccl.ID(ids[0]), link.Rank(), link.Size()); err != nil {
		return err
	}
	if err := poll(ctx, link, d.comm.Idle); err != nil {
		return d.core.Settle("connecting over "+d.name(), err)
	}
	return nil
}

func (d *direct) name() string { return d.library.Name }
func (d *direct) check() error { return d.core.Link().Err() }
func (*direct) replays() bool  { return false }

func (d *direct) link() plan.Link {
	return plan.Link{RoundBytes: RoundBytes, MaxChunk: RoundBytes, Lag: 1}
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
	return d.watch.over(c, w.stream, func() error {
		if err := r.Start(first.Start); err != nil {
			return err
		}
		return rest.Run(r)
	})
}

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
	sent := r.address(d.send, round.Send)
	r.address(d.recv, round.Recv)
	if err = d.comm.Exchange(d.stream, d.send, d.recv); err == nil {
		err = poll(r.ctx, d.core.Link(), d.comm.Idle)
	}
	if err != nil {
		return d.explain(r.ctx, err)
	}
	d.core.CountWire(sent)
	var arrived driver.Event
	if len(d.spare) > 0 {
		arrived, d.spare = d.spare[0], d.spare[1:]
	} else if arrived, err = gpu.NewEvent(); err != nil {
		return err
	}
	d.flying = append(d.flying, arrived)
	return gpu.Record(d.stream, arrived)
}

// address fills spans with the messages' places on the device, and counts their bytes.
func (r directRunner) address(spans []nccl.Span, messages []plan.Message) (bytes int) {
	clear(spans)
	for _, m := range messages {
		spans[m.Peer] = nccl.Span{Addr: r.workspace.addr + uintptr(m.At), Bytes: m.Bytes}
		bytes += m.Bytes
	}
	return bytes
}

func (r directRunner) Await(*plan.Round) error {
	d, arrived := r.d, r.d.flying[0]
	d.flying, d.spare = d.flying[1:], append(d.spare, arrived)
	return r.context.StreamWait(r.stream, arrived)
}

func (d *direct) stop() error {
	d.watch.stop()
	if d.core.Link().Err() != nil {
		return d.comm.Abort()
	}
	// A send is over for this GPU before its last bytes have left the host.
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	if d.comm.Finalize() != nil || poll(ctx, nil, d.comm.Idle) != nil {
		return d.comm.Abort() // a peer that is gone or still busy cannot hold us
	}
	return d.comm.Destroy()
}

func (d *direct) free() error {
	var errs []error
	for _, e := range slices.Concat(d.flying, d.spare, []driver.Event{d.encoded}) {
		if e != 0 {
			errs = append(errs, d.context.DestroyEvent(e))
		}
	}
	if d.stream != 0 {
		errs = append(errs, d.context.DestroyStream(d.stream))
	}
	return errors.Join(errs...)
}
