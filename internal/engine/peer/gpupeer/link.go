// Package gpupeer is peer memory on GPUs: CUDA or HIP IPC within a host, and fabric
// handles across an NVLink clique. Its calls only enqueue, and a graph can replay them.
//
// Ranks signal and wait with a small kernel, the gate of gpukernel's src/peer. The
// alternative, a stream's own memory operations, costs a microsecond for each peer,
// and nothing can be relied on to end such a wait once its peer has died.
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
	"github.com/mxcomm/mxcomm/internal/engine/peer/shm"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// Tuning is changed only by tests.
var Tuning = struct {
	// RoundBytes is what a slot holds for all members together, so a window is
	// four times that in a group of any size.
	RoundBytes int
	// SelfTest bounds the self-test's waits. It can be short, because the ranks have just met.
	SelfTest time.Duration
	// UnmapTimeout bounds the wait, on closing, for peers to unmap this rank's window.
	UnmapTimeout time.Duration
	// Host is added to the host's identity.
	Host string
	// Spin makes ranks that share a GPU spin in their gates, as ranks with their own GPUs do.
	Spin bool
}{RoundBytes: 64 << 20, SelfTest: 20 * time.Second, UnmapTimeout: 2 * time.Second}

// controlBytes hold a rank's gpukernel.Control. They precede its window, in the same allocation.
const controlBytes = 64 << 10

var _ [controlBytes - unsafe.Sizeof(gpukernel.Control{})]byte

// Link is one rank's part in the peer memory of its domain. One call at a time may be enqueued.
type Link struct {
	*peer.Link
	device  *gpucodec.Device
	context *driver.Context
	// members are the ranks of the domain. This rank is members[own], and the group has so many ranks.
	members    []int
	own, ranks int
	// loopback is set if the rank has no peers, and receives what it sends.
	loopback bool

	code                   *driver.Module
	gateKernel, copyKernel driver.Function
	stream                 driver.Stream    // for the link's own work
	windows                []*driver.Shared // by member
	// segment is host memory that members on one host share. It holds the wake flags, and
	// its locks say which members have windows mapped.
	segment *shm.Segment
	wake    *wakeFlags // nil unless members share a GPU
	host    *hostMemory
	watch   *watchdog
	medium  Medium
	closing sync.Once
}

// hostMemory is the link's pinned memory.
type hostMemory struct {
	status gpukernel.Status
	// control is a staging buffer for copies to and from the device.
	control gpukernel.Control
}

func newLink(d *gpucodec.Device, members []int, own, ranks int) *Link {
	return &Link{device: d, context: d.Context(), members: members, own: own, ranks: ranks, windows: make([]*driver.Shared, len(members))}
}

// geometry makes a cell large enough for one chunk of a plan that follows Rounds.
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

// Rounds describes the link to the planner. It is the same on all ranks of the
// group, whatever the size of their domains.
func (l *Link) Rounds() plan.Link {
	return plan.Link{RoundBytes: Tuning.RoundBytes, MaxChunk: Tuning.RoundBytes, Lag: l.Lag, Apart: true}
}

// allocate makes everything that needs no peer, and returns the handle of this rank's window.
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
	l.windows[l.own], h, err = l.context.Export(l.size(), fabric)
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
	if l.gateKernel, err = l.context.Function(l.code, gpukernel.GateKernel); err != nil {
		return err
	}
	l.copyKernel, err = l.context.Function(l.code, gpukernel.CopyKernel)
	return err
}

// start initializes this rank's Control, given the addresses of each member's Control and
// window, and starts the watchdog. No peer may write to this rank before it returns.
func (l *Link) start(find func(member int) (control, window uintptr)) error {
	windows := make([]uintptr, len(l.members))
	for member := range windows {
		control, window := find(member)
		windows[member] = window
		l.host.control.RemoteMailboxes[member] = uint64(control) + uint64(l.own)*mailboxBytes
	}
	l.Link = peer.NewLink(l.members[l.own], l.members, windows, l.geometry())
	l.watch = startWatchdog(l)
	return errors.Join(l.context.Upload(l.stream, l.control(), bytesOf(&l.host.control)), l.context.Synchronize(l.stream))
}

const mailboxBytes = uint64(unsafe.Sizeof(gpukernel.Mailbox{}))

func (l *Link) control() uintptr { return l.windows[l.own].Addr }

func bytesOf[T any](v *T) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(v)), unsafe.Sizeof(*v)) }

// Loopback returns a link for a dry run, on which a rank receives from each peer
// what it sent there. The GPU does all of one rank's work, and waits for no other.
func Loopback(d *gpucodec.Device, rank, ranks int) (*Link, error) {
	l := newLink(d, Members(nil, rank, ranks), rank, ranks)
	l.loopback = true
	err := l.context.BesideCapture(func() error {
		if _, err := l.allocate(false); err != nil {
			return err
		}
		return l.start(func(member int) (control, window uintptr) {
			away := member - rank
			return l.control() + uintptr(away*int(mailboxBytes)), l.control() + controlBytes + uintptr(away*l.geometry().Cell)
		})
	})
	if err != nil {
		return nil, errors.Join(err, l.free())
	}
	return l, nil
}

// LoadKernels loads the kernels of a plan's ops. The driver may wait for running kernels
// while it loads code, so this must precede the call's first gate, which waits for peers.
func (l *Link) LoadKernels(p *plan.Plan) error {
	for _, step := range p.Steps {
		for i := range step.Ops {
			if err := errors.Join(l.device.Prepare(step.Ops[i].Codec), l.device.Prepare(step.Ops[i].Sum.Spec)); err != nil {
				return err
			}
		}
	}
	return nil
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

// toAll lists a cell of one slot for every peer.
func (l *Link) toAll(slot, bytes int) (mail []peer.Mail) {
	for member, rank := range l.members {
		if member != l.own {
			mail = append(mail, peer.Mail{Peer: rank, Member: member, Slot: slot, Bytes: bytes})
		}
	}
	return mail
}
