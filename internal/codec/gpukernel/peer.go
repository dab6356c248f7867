package gpukernel

import "sync/atomic"

// Peer is the module of peer memory. It serves no codec, and is not among the ModuleCount.
const Peer = ModuleCount

// The kernels of Peer. The first takes a Gate and runs as one block; the second takes Copies.
const (
	GateKernel = "peer_gate"
	CopyKernel = "peer_copy"
)

// The rest of this file mirrors the structures in src/peer and src/copy.h, which describe their fields.

// The limits of those kernels.
const (
	MaxMembers = Threads
	Slots      = 4
	MaxCopies  = 128
)

// Mailbox holds the signals that one peer writes to a rank.
type Mailbox struct {
	Posted          [Slots]uint64
	Digest, Balance uint64
	Released        [Slots]uint32
	Notice          uint32
	_               [60]byte
}

// Control is a rank's state in device memory.
type Control struct {
	Mailboxes             [MaxMembers]Mailbox
	RemoteMailboxes       [MaxMembers]uint64
	Sent, Received        [MaxMembers][Slots]uint32
	Failed, InCall, Waits uint32
}

// Cause is why a gate failed. A greater value says more about the fault.
type Cause uint32

// The causes.
const (
	GaveUp Cause = iota + 1
	Stopped
	Unread
	Unsent
	Unbalanced
	BadLength
	BadStep
	OtherCall
	Overlapped
)

// Finding is what a failed gate found wrong with one member.
type Finding struct {
	Cause           Cause
	Expected, Found uint32
}

// Status is the host memory through which the gates and the watchdog talk.
type Status struct {
	Waiting                    atomic.Uint64
	Stop, Failed, Held, Resume atomic.Uint32
	Findings                   [MaxMembers]Finding
	Notices                    [MaxMembers]atomic.Uint32
}

// WakeFlags are the words on which one rank's stream waits for one peer that shares its GPU.
type WakeFlags struct{ Posted, Free [Slots]atomic.Uint32 }

// PeerActions are what a gate does for one peer.
type PeerActions struct {
	PostBytes, AwaitBytes         uint32
	Release, Post, Await, Acquire uint8
}

// The Flags of a Gate.
const (
	BeginsCall = 1 << iota
	EndsCall
	PostsHeader
	AwaitsHeader
	ChecksBalance
	ChecksStop
	PrecedesStreamWait
	HoldsOnFailure
)

// Gate is the parameter of GateKernel.
type Gate struct {
	Control, Status, WakeFlags        uint64
	Digest, Balance                   uint64
	Result, ResultBytes               uint64
	Members, Me, Flags, TimeoutMillis uint32
	Actions                           [MaxMembers]PeerActions
}

// Copy is one copy between device addresses, which need no alignment.
type Copy struct{ To, From, Bytes uint64 }

// Copies is the parameter of CopyKernel, whose grid has so many Blocks for each copy.
type Copies struct {
	List   [MaxCopies]Copy
	Blocks uint64
}
