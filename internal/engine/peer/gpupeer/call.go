package gpupeer

import (
	"cmp"
	"math"
	"slices"
	"time"
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// Terms describe one call.
type Terms struct {
	// Stream must follow the link's earlier calls.
	Stream driver.Stream
	Memory *kernels.Memory
	// All ranks have one Digest, and their Balances add up to zero.
	Digest, Balance uint64
	// Patience bounds each wait on the GPU.
	Patience time.Duration
}

// Call is the peer.Medium of one call. It gathers signals and waits into few
// gates: a wait precedes the next kernel, and a signal only the next wait.
type Call struct {
	*Link
	Terms
	gate   gpukernel.Gate
	copies gpukernel.Copies
	// signals and waits say what the gate has been given.
	signals, waits bool
	turned         plan.Op
}

// Begin starts a call, which lasts until Play.
func (l *Link) Begin(t Terms) *Call {
	c := &l.call
	c.Link, c.Terms, c.signals, c.waits = l, t, false, false
	c.gate = gpukernel.Gate{
		Control: uint64(l.control()), Status: uint64(uintptr(unsafe.Pointer(&l.host.status))),
		Digest: t.Digest, Balance: t.Balance, Members: uint32(len(l.members)), Me: uint32(l.own),
		Flags: gpukernel.Begins, Patience: uint32(min(max(t.Patience.Milliseconds(), 1), math.MaxUint32)),
	}
	if l.bells != nil {
		c.gate.Bells = uint64(l.bells.address)
	}
	return c
}

// Play enqueues a script and ends the call. The outer link moves what leaves the
// domain, from and to a workspace.
func (c *Call) Play(s *peer.Script, outer peer.Outer, workspace uintptr) error {
	err := s.Run(c, between{c, outer, workspace})
	if err != nil {
		c.Stop()
	}
	return cmp.Or(err, c.end())
}

// end enqueues the last gate. If the link has failed by then, it fills the destination with NaN.
func (c *Call) end() error {
	c.gate.Flags |= gpukernel.Ends
	return c.vouch(c.Memory.Dst.Addr, c.Memory.Dst.Len*c.Memory.Dst.DType.Size())
}

func (c *Call) vouch(result uintptr, bytes int) error {
	c.gate.Result, c.gate.ResultBytes, c.signals = uint64(result), uint64(bytes), true
	return c.flush()
}

// Acquire implements peer.Medium.
func (c *Call) Acquire(mail []peer.Mail) error {
	for _, m := range mail {
		c.gate.Errands[m.Member].Acquire |= 1 << m.Slot
		c.waits = true
	}
	return nil
}

// Post implements peer.Medium.
func (c *Call) Post(mail []peer.Mail, first bool) error {
	if c.hollow {
		c.signals = true
		return nil
	}
	return c.post(mail, first)
}

func (c *Call) post(mail []peer.Mail, first bool) error {
	taken := func(m peer.Mail) bool { return c.gate.Errands[m.Member].Post != 0 }
	if err := c.flushIf(c.waits || slices.ContainsFunc(mail, taken)); err != nil {
		return err
	}
	for _, m := range mail {
		e := &c.gate.Errands[m.Member]
		e.Post, e.PostBytes, c.signals = uint8(m.Slot+1), uint32(m.Bytes), true
	}
	if first {
		c.gate.Flags |= gpukernel.PostsHeader
	}
	return nil
}

// Await implements peer.Medium.
func (c *Call) Await(mail []peer.Mail, first bool) error {
	if c.hollow { // The rank posts what it awaits, which need not be what it sends.
		if err := c.post(mail, first); err != nil {
			return err
		}
	}
	taken := func(m peer.Mail) bool { return c.gate.Errands[m.Member].Await != 0 }
	if err := c.flushIf(slices.ContainsFunc(mail, taken)); err != nil {
		return err
	}
	for _, m := range mail {
		e := &c.gate.Errands[m.Member]
		e.Await, e.AwaitBytes, c.waits = uint8(m.Slot+1), uint32(m.Bytes), true
	}
	if first {
		c.gate.Flags |= gpukernel.AwaitsHeader
	}
	if first && c.Whole() && !c.hollow {
		c.gate.Flags |= gpukernel.Sums
	}
	return nil
}

// Release implements peer.Medium.
func (c *Call) Release(mail []peer.Mail) error {
	if err := c.flushIf(c.waits); err != nil {
		return err
	}
	for _, m := range mail {
		c.gate.Errands[m.Member].Release |= 1 << m.Slot
		c.signals = true
	}
	return nil
}

// Copy implements peer.Medium.
func (c *Call) Copy(copies []peer.Copy) error {
	if err := c.flushIf(c.waits); err != nil {
		return err
	}
	const blockBytes = 4 * 16 * gpukernel.Threads
	longest, first := 0, c.first(len(copies))
	for i := range copies {
		from, to := &copies[(first+i)%len(copies)], &c.copies.List[i]
		to.To, to.From, to.Bytes, longest = uint64(from.To), uint64(from.From), uint64(from.Bytes), max(longest, from.Bytes)
	}
	c.copies.Blocks = uint64(longest/blockBytes + 1)
	return c.context.Launch(c.Stream, c.copy, int(c.copies.Blocks), len(copies), gpukernel.Threads, unsafe.Pointer(&c.copies))
}

// Run implements peer.Medium.
func (c *Call) Run(op *plan.Op) error {
	if err := c.flushIf(c.waits); err != nil {
		return err
	}
	if !op.Decode && op.Sum.Terms == 0 && op.Offsets != nil {
		t, first := &c.turned, c.first(len(op.Pieces))
		pieces, offsets := t.Pieces[:0], t.Offsets[:0]
		*t = *op
		t.Pieces, t.Offsets, op = turn(pieces, op.Pieces, first), turn(offsets, op.Offsets, first), t
	}
	return c.Memory.OnGPU(op, c.device, uintptr(c.Stream), 0)
}

// first is where this rank starts on a list in the order of the members. A kernel
// works through its list, and if all began alike they would all write to one GPU at a time.
func (c *Call) first(items int) int { return items * c.own / len(c.members) }

func turn[T any](to, from []T, first int) []T {
	return append(append(to, from[first:]...), from[:first]...)
}

func (c *Call) flushIf(needed bool) error {
	if needed {
		return c.flush()
	}
	return nil
}

// flush enqueues the gate, if it has anything to do.
func (c *Call) flush() (err error) {
	if !c.signals && !c.waits {
		return nil
	}
	if !c.Whole() {
		c.gate.Flags |= gpukernel.Wary
	}
	if c.bells != nil && c.waits {
		err = c.doze()
	}
	if err == nil {
		err = c.launch(&c.gate)
	}
	clear(c.gate.Errands[:len(c.members)])
	c.gate.Flags, c.gate.ResultBytes, c.signals, c.waits = 0, 0, false, false
	return err
}

func (c *Call) launch(g *gpukernel.Gate) error {
	return c.context.Launch(c.Stream, c.Link.gate, 1, 1, gpukernel.Threads, unsafe.Pointer(g))
}
