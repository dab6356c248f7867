// Package gpupeer is peer memory on GPUs: CUDA or HIP IPC within a host, and fabric
// handles across an NVLink clique. Its calls only enqueue, and a graph can replay them.
//
// Ranks signal with a small kernel, the gate of gpukernel's src/peer. A stream's own
// memory operations cost a microsecond for each peer, and nothing can be relied on
// to end such a wait once its peer has died.
package gpupeer

import (
	"errors"
	"fmt"
	"sync"
	"time"
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/codec/gpucodec"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// Tuning is changed only by tests.
var Tuning = struct {
	// RoundBytes is what a slot holds for all members together, so a window is
	// four times that in a group of any size.
	RoundBytes int
	// SelfTest bounds that test's waits. It can be short, because the ranks have just met.
	SelfTest time.Duration
	// Host stands in for the host's identity. Spin has ranks that share a GPU wait as if they did not.
	Host string
	Spin bool
}{RoundBytes: 64 << 20, SelfTest: 20 * time.Second}

// controlBytes precede a window, in the same allocation.
const controlBytes = 64 << 10

var _ [controlBytes - unsafe.Sizeof(gpukernel.Control{})]byte

// farewell bounds the wait, on closing, for peers to read what they were sent.
const farewell = 5 * time.Second

// Link is one rank's part in the peer memory of its domain. One call at a time may be enqueued.
type Link struct {
	*peer.Link
	device  *gpucodec.Device
	context *driver.Context
	// members are ranks of the group, of which there are ranks. This one is members[own].
	members    []int
	own, ranks int
	// hollow is set if no rank is at the other end.
	hollow bool

	code       *driver.Module
	gate, copy driver.Function
	stream     driver.Stream // for the link's own work
	memory     []*driver.Shared
	bells      *bells
	host       *hostMemory
	watch      *watchdog
	call       Call
	closing    sync.Once
}

// hostMemory is pinned.
type hostMemory struct {
	status gpukernel.Status
	// control is on its way to the device, or from it.
	control gpukernel.Control
}

func newLink(d *gpucodec.Device, members []int, own, ranks int) *Link {
	return &Link{device: d, context: d.Context(), members: members, own: own, ranks: ranks, memory: make([]*driver.Shared, len(members))}
}

// geometry gives a cell room for a chunk of Rounds.
func (l *Link) geometry() peer.Geometry {
	const grain = 256
	return peer.Geometry{Members: len(l.members), Cell: (Tuning.RoundBytes/len(l.members) + grain - 1) / grain * grain, Lag: 1}
}

func (l *Link) size() int {
	if len(l.members) == 1 {
		return controlBytes
	}
	return controlBytes + l.geometry().Window()
}

// Whole reports whether every rank of the group is a member.
func (l *Link) Whole() bool { return len(l.members) == l.ranks }

// Rounds is the same on all ranks of the group, whatever the size of their domains.
func (l *Link) Rounds() plan.Link {
	return plan.Link{RoundBytes: Tuning.RoundBytes, MaxChunk: Tuning.RoundBytes, Lag: l.Lag, Apart: true}
}

// allocate makes all that needs no peer.
func (l *Link) allocate(fabric bool) (h driver.Handle, err error) {
	if len(l.members) > gpukernel.MaxMembers {
		return h, fmt.Errorf("its domain has %d ranks, and the most is %d: MXCOMM_DOMAIN states smaller ones", len(l.members), gpukernel.MaxMembers)
	}
	if err := l.load(); err != nil {
		return h, fmt.Errorf("load the kernels on %s: %w", l.device.Kernel(), err)
	}
	if l.stream, err = l.context.NewStream(); err != nil {
		return h, err
	}
	pinned, err := l.context.AllocCoherent(int(unsafe.Sizeof(hostMemory{})))
	if err != nil {
		return h, err
	}
	clear(pinned)
	l.host = (*hostMemory)(unsafe.Pointer(&pinned[0]))
	l.memory[l.own], h, err = l.context.Export(l.size(), fabric)
	return h, err
}

func (l *Link) load() error {
	target, err := gpukernel.Peer.TargetOf(l.context.Arch)
	if err != nil {
		return err
	}
	image, err := gpukernel.Peer.Image(target)
	if err != nil {
		return err
	}
	if l.code, err = l.context.LoadModule(image); err != nil {
		return err
	}
	if l.gate, err = l.context.Function(l.code, gpukernel.GateKernel); err != nil {
		return err
	}
	l.copy, err = l.context.Function(l.code, gpukernel.CopyKernel)
	return err
}

// start takes where each member's Control and window lie. No peer may write before it returns.
func (l *Link) start(find func(member int) (control, window uintptr)) error {
	windows := make([]uintptr, len(l.members))
	for member := range windows {
		control, window := find(member)
		windows[member] = window
		l.host.control.Theirs[member] = uint64(control) + uint64(l.own)*boxBytes
	}
	l.Link = peer.NewLink(l.members[l.own], l.members, windows, l.geometry())
	l.watch = startWatchdog(l)
	return errors.Join(l.context.Upload(l.stream, l.control(), bytesOf(&l.host.control)), l.context.Synchronize(l.stream))
}

const boxBytes = uint64(unsafe.Sizeof(gpukernel.Box{}))

func (l *Link) control() uintptr { return l.memory[l.own].Addr }

func bytesOf[T any](v *T) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(v)), unsafe.Sizeof(*v)) }

// Hollow returns a link for a dry run, on which a rank receives from each peer
// what it sent there. The GPU does all of one rank's work, and waits for no other.
func Hollow(d *gpucodec.Device, rank, ranks int) (*Link, error) {
	l := newLink(d, Members(nil, rank, ranks), rank, ranks)
	l.hollow = true
	err := l.context.BesideCapture(func() error {
		if _, err := l.allocate(false); err != nil {
			return err
		}
		return l.start(func(member int) (control, window uintptr) {
			away := member - rank
			return l.control() + uintptr(away*int(boxBytes)), l.control() + controlBytes + uintptr(away*l.geometry().Cell)
		})
	})
	if err != nil {
		return nil, errors.Join(err, l.free())
	}
	return l, nil
}

// Members lists the ranks that share a rank's domain.
func Members(domains *plan.Domains, rank, ranks int) (members []int) {
	for other := range ranks {
		if domains.Of(other) == domains.Of(rank) {
			members = append(members, other)
		}
	}
	return members
}

// Close frees the link. Its calls must have ended, or be stopped.
func (l *Link) Close() (err error) {
	l.closing.Do(func() {
		l.watch.retire()
		err = l.context.BesideCapture(func() error { return errors.Join(l.settle(), l.free()) })
	})
	return err
}

// settle waits until no peer has anything left to write here.
func (l *Link) settle() error {
	c := l.Begin(Terms{Stream: l.stream, Patience: farewell})
	c.gate.Flags = 0
	for slot := range l.Slots() {
		if err := c.Acquire(l.toAll(slot, 0)); err != nil {
			return err
		}
	}
	return errors.Join(c.flush(), l.context.Synchronize(l.stream))
}

func (l *Link) toAll(slot, bytes int) (mail []peer.Mail) {
	for member, rank := range l.members {
		if member != l.own {
			mail = append(mail, peer.Mail{Peer: rank, Member: member, Slot: slot, Bytes: bytes})
		}
	}
	return mail
}

// free undoes as much as was done.
func (l *Link) free() error {
	var errs []error
	if l.host != nil {
		l.Stop()
	}
	for _, memory := range l.memory {
		if memory != nil {
			errs = append(errs, memory.Close())
		}
	}
	// That waited for the device, which may have needed the watchdog to wake it.
	if l.watch != nil {
		l.watch.stop()
	}
	if l.bells != nil {
		errs = append(errs, l.bells.close(l.context))
	}
	if l.host != nil {
		errs = append(errs, l.context.FreeHost(bytesOf(l.host)))
	}
	if l.stream != 0 {
		errs = append(errs, l.context.DestroyStream(l.stream))
	}
	if l.code != nil {
		errs = append(errs, l.context.UnloadModule(l.code))
	}
	l.host = nil
	return errors.Join(errs...)
}
