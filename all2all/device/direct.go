package device

import (
	"context"
	"errors"
	"fmt"

	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
	"github.com/mxcomm/mxcomm/internal/gpu/nccl"
)

// slotBytes is what a round may send, and what it may receive. On NVLink that is
// about 50 us of transfer, well above the cost of launching it. Only tests change it.
var slotBytes = 32 << 20

// direct is the route through NCCL. A call is cut into rounds of one chunk a
// rank. Kernels run on the caller's stream and transfers on the route's own,
// and with two slots round k travels while k+1 is encoded and k-1 decoded.
type direct struct {
	*Group
	library *nccl.Library
	comm    *nccl.Comm
	stream  driver.Stream
	memory  block
	slots   [2]slot
	watch   *watchdog
}

type slot struct {
	out, in          round
	encoded, arrived driver.Event
}

func newDirect(ctx context.Context, g *Group) (_ *direct, err error) {
	d := &direct{Group: g}
	defer func() {
		if err != nil {
			if d.comm != nil {
				err = errors.Join(err, d.comm.Abort())
			}
			err = errors.Join(err, d.free())
		}
	}()
	if d.library, err = nccl.Load(g.context.Platform); err != nil {
		return nil, err
	}
	if err := d.allocate(); err != nil {
		return nil, err
	}
	if err := d.connect(ctx); err != nil {
		return nil, err
	}
	d.watch = startWatchdog(d)
	return d, nil
}

func (d *direct) allocate() (err error) {
	if d.stream, err = d.context.NewStream(); err != nil {
		return err
	}
	if err := d.memory.grow(d.context, 2*len(d.slots)*slotBytes); err != nil {
		return err
	}
	for i := range d.slots {
		s := &d.slots[i]
		s.out.base = d.memory.addr + uintptr(2*i*slotBytes)
		s.in.base = s.out.base + uintptr(slotBytes)
		if s.encoded, err = d.context.NewEvent(); err != nil {
			return err
		}
		if s.arrived, err = d.context.NewEvent(); err != nil {
			return err
		}
	}
	return nil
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

func (d *direct) move(c *exchange.Call, w work) error {
	link := d.core.Link()
	budget := slotBytes / link.Size()
	out, outRounds := exchange.Cut(w.Send, budget)
	in, inRounds := exchange.Cut(w.Recv, budget)
	for peer := range out {
		// Loading a codec's kernels may wait for the device, so it must come before
		// transfers that wait for other ranks.
		err := errors.Join(exchange.CheckRow(out[peer], budget), exchange.CheckRow(in[peer], budget),
			d.device.Prepare(w.Send[peer].Codec), d.device.Prepare(w.Recv[peer].Codec))
		if err != nil {
			return err
		}
	}
	rounds := max(outRounds, inRounds)
	// The first round is encoded while the ranks agree. Nothing is sent before
	// they have, since NCCL hangs or corrupts when sizes differ.
	if err := d.encode(w, out, 0); err != nil {
		return err
	}
	if err := c.Agree(); err != nil {
		return err
	}
	return d.watch.over(c, w, func() error {
		for k := range rounds {
			if k+1 < rounds {
				if err := d.encode(w, out, k+1); err != nil {
					return err
				}
			}
			if err := d.transferAndDecode(c, w, in, k); err != nil {
				return err
			}
		}
		return nil
	})
}

// encode fills round k's slot. The stream has decoded round k-2 before, and so
// has waited for the last transfer that used the slot.
func (d *direct) encode(w work, out []exchange.Chunks, k int) error {
	s := &d.slots[k%len(d.slots)]
	s.out.lay(out, k, w.Pattern == exchange.Spread)
	if err := s.out.encode(w); err != nil {
		return err
	}
	return d.context.Record(driver.Stream(w.stream), s.encoded)
}

func (d *direct) transferAndDecode(c *exchange.Call, w work, in []exchange.Chunks, k int) error {
	s, link := &d.slots[k%len(d.slots)], d.core.Link()
	s.in.lay(in, k, false)
	if err := d.context.StreamWait(d.stream, s.encoded); err != nil {
		return err
	}
	err := d.comm.Exchange(d.stream, s.out.spans, s.in.spans)
	if err == nil {
		err = poll(c.Context(), link, d.comm.Idle)
	}
	if err != nil {
		return d.explain(c.Context(), err)
	}
	sent := -s.out.spans[link.Rank()].Bytes
	for _, span := range s.out.spans {
		sent += span.Bytes
	}
	d.core.CountWire(sent)
	if err := errors.Join(d.context.Record(d.stream, s.arrived), d.context.StreamWait(driver.Stream(w.stream), s.arrived)); err != nil {
		return err
	}
	return s.in.decode(w)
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
	errs := []error{d.memory.free(d.context)}
	for _, s := range d.slots {
		for _, e := range []driver.Event{s.encoded, s.arrived} {
			if e != 0 {
				errs = append(errs, d.context.DestroyEvent(e))
			}
		}
	}
	if d.stream != 0 {
		errs = append(errs, d.context.DestroyStream(d.stream))
	}
	return errors.Join(errs...)
}
