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

// Params describe one call.
type Params struct {
	// Stream must already wait for the link's earlier calls.
	Stream driver.Stream
	Memory *kernels.Memory
	// All ranks must have the same Digest, and their Balances must add up to zero.
	Digest, Balance uint64
	// Timeout bounds each wait on the GPU.
	Timeout time.Duration
	// Fatal, unless nil, should end the process. If the call fails, its stream is held,
	// so that no later work sees the result, and the watchdog passes the fault to Fatal.
	// Only Stop lets such a stream go on. All calls on a link must give the same function.
	Fatal func(*Fault)
}

// Medium is the peer.Medium of one call. It collects signals and waits in a pending
// gate, so as to launch few: a wait must be enqueued before the next kernel, but a
// signal only before the next wait.
type Medium struct {
	*Link
	Params
	gate   gpukernel.Gate
	copies gpukernel.Copies
	// hasSignals and hasWaits say what the pending gate holds.
	hasSignals, hasWaits bool
	// rotated is reused by Run, so that it allocates nothing.
	rotated plan.Op
}

// Begin starts a call, which lasts until Enqueue returns.
func (l *Link) Begin(p Params) *Medium {
	m := &l.medium
	m.Link, m.Params, m.hasSignals, m.hasWaits = l, p, false, false
	m.gate = gpukernel.Gate{
		Control: uint64(l.control()), Status: uint64(uintptr(unsafe.Pointer(&l.host.status))),
		Digest: p.Digest, Balance: p.Balance, Members: uint32(len(l.members)), Me: uint32(l.own),
		Flags: gpukernel.BeginsCall, TimeoutMillis: uint32(min(max(p.Timeout.Milliseconds(), 1), math.MaxUint32)),
	}
	if l.wake != nil {
		m.gate.WakeFlags = uint64(l.wake.address)
	}
	if p.Fatal != nil {
		l.watch.fatal.Store(p.Fatal)
	}
	return m
}

// Enqueue puts a script on the stream and ends the call. The outer link moves the
// messages that leave the domain, which lie in the workspace.
func (m *Medium) Enqueue(s *peer.Script, outer peer.Outer, workspace uintptr) error {
	err := s.Run(m, gatedOuter{m, outer, workspace})
	if err != nil {
		m.Stop()
	}
	return cmp.Or(err, m.end())
}

// end enqueues the call's last gate, which keeps a failed call's result from passing for a right one.
func (m *Medium) end() error {
	m.gate.Flags |= gpukernel.EndsCall
	return m.fillWithNaNIfFailed(m.Memory.Dst.Addr, m.Memory.Dst.Len*m.Memory.Dst.DType.Size())
}

// fillWithNaNIfFailed enqueues the pending gate, which overwrites the bytes if the link has failed by then.
func (m *Medium) fillWithNaNIfFailed(address uintptr, bytes int) error {
	m.gate.Result, m.gate.ResultBytes, m.hasSignals = uint64(address), uint64(bytes), true
	return m.flush()
}

// Acquire implements peer.Medium.
func (m *Medium) Acquire(mail []peer.Mail) error {
	for _, cell := range mail {
		m.gate.Actions[cell.Member].Acquire |= 1 << cell.Slot
		m.hasWaits = true
	}
	return nil
}

// Post implements peer.Medium.
func (m *Medium) Post(mail []peer.Mail, first bool) error {
	if m.loopback { // Await posts instead.
		m.hasSignals = true
		return nil
	}
	return m.post(mail, first)
}

func (m *Medium) post(mail []peer.Mail, first bool) error {
	// A gate posts before it waits, and posts once to each peer.
	taken := func(cell peer.Mail) bool { return m.gate.Actions[cell.Member].Post != 0 }
	if err := m.flushIf(m.hasWaits || slices.ContainsFunc(mail, taken)); err != nil {
		return err
	}
	for _, cell := range mail {
		a := &m.gate.Actions[cell.Member]
		a.Post, a.PostBytes, m.hasSignals = uint8(cell.Slot+1), uint32(cell.Bytes), true
	}
	if first {
		m.gate.Flags |= gpukernel.PostsHeader
	}
	return nil
}

// Await implements peer.Medium.
func (m *Medium) Await(mail []peer.Mail, first bool) error {
	if m.loopback { // The rank posts to itself what it awaits, which need not be what it sends.
		if err := m.post(mail, first); err != nil {
			return err
		}
	}
	taken := func(cell peer.Mail) bool { return m.gate.Actions[cell.Member].Await != 0 }
	if err := m.flushIf(slices.ContainsFunc(mail, taken)); err != nil {
		return err
	}
	for _, cell := range mail {
		a := &m.gate.Actions[cell.Member]
		a.Await, a.AwaitBytes, m.hasWaits = uint8(cell.Slot+1), uint32(cell.Bytes), true
	}
	if first {
		m.gate.Flags |= gpukernel.AwaitsHeader
	}
	if first && m.Whole() && !m.loopback {
		m.gate.Flags |= gpukernel.ChecksBalance
	}
	return nil
}

// Release implements peer.Medium.
func (m *Medium) Release(mail []peer.Mail) error {
	if err := m.flushIf(m.hasWaits); err != nil {
		return err
	}
	for _, cell := range mail {
		m.gate.Actions[cell.Member].Release |= 1 << cell.Slot
		m.hasSignals = true
	}
	return nil
}

// Copy implements peer.Medium.
func (m *Medium) Copy(copies []peer.Copy) error {
	if err := m.flushIf(m.hasWaits); err != nil {
		return err
	}
	const blockBytes = 4 * 16 * gpukernel.Threads
	longest, first := 0, m.firstItem(len(copies))
	for i := range copies {
		from, to := &copies[(first+i)%len(copies)], &m.copies.List[i]
		to.To, to.From, to.Bytes, longest = uint64(from.To), uint64(from.From), uint64(from.Bytes), max(longest, from.Bytes)
	}
	m.copies.Blocks = uint64(longest/blockBytes + 1)
	return m.context.Launch(m.Stream, m.copyKernel, int(m.copies.Blocks), len(copies), gpukernel.Threads, unsafe.Pointer(&m.copies))
}

// Run implements peer.Medium.
func (m *Medium) Run(op *plan.Op) error {
	if err := m.flushIf(m.hasWaits); err != nil {
		return err
	}
	if !op.Decode && op.Sum.Terms == 0 && op.Offsets != nil {
		r, first := &m.rotated, m.firstItem(len(op.Pieces))
		pieces, offsets := r.Pieces[:0], r.Offsets[:0]
		*r = *op
		r.Pieces, r.Offsets, op = rotate(pieces, op.Pieces, first), rotate(offsets, op.Offsets, first), r
	}
	return m.Memory.OnGPU(op, m.device, uintptr(m.Stream), 0)
}

// firstItem is where this rank starts on a list that is in the order of the members. A kernel
// works through its list, and if all ranks began alike they would all write to one GPU at a time.
func (m *Medium) firstItem(items int) int { return items * m.own / len(m.members) }

func rotate[T any](to, from []T, first int) []T {
	return append(append(to, from[first:]...), from[:first]...)
}

func (m *Medium) flushIf(needed bool) error {
	if needed {
		return m.flush()
	}
	return nil
}

// flush enqueues the pending gate, if it has anything to do.
func (m *Medium) flush() (err error) {
	if !m.hasSignals && !m.hasWaits {
		return nil
	}
	if !m.Whole() {
		m.gate.Flags |= gpukernel.ChecksStop
	}
	if m.wake != nil && m.hasWaits {
		err = m.waitOnStream()
	}
	if err == nil {
		err = m.launch(&m.gate)
	}
	clear(m.gate.Actions[:len(m.members)])
	m.gate.Flags, m.gate.ResultBytes, m.hasSignals, m.hasWaits = 0, 0, false, false
	return err
}

func (m *Medium) launch(g *gpukernel.Gate) error {
	if m.Fatal != nil {
		g.Flags |= gpukernel.HoldsOnFailure
	}
	return m.context.Launch(m.Stream, m.gateKernel, 1, 1, gpukernel.Threads, unsafe.Pointer(g))
}
