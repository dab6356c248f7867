package gpukernel

import "sync/atomic"

// Peer is the module of peer memory. It serves no codec, and is not among the ModuleCount.
const Peer = ModuleCount

// Its kernels. The first takes a Gate and runs as one block; the second takes Copies.
const (
	GateKernel = "peer_gate"
	CopyKernel = "peer_copy"
)

// The rest mirrors src/peer, which describes the fields.

// The limits of those kernels.
const (
	MaxMembers = Threads
	Slots      = 4
	MaxCopies  = 128
)

// Box is what one peer writes to a rank.
type Box struct {
	Letters         [Slots]uint64
	Digest, Balance uint64
	Released        [Slots]uint32
	Notice          uint32
	_               [60]byte
}

// Control is a rank's state in device memory.
type Control struct {
	Boxes                 [MaxMembers]Box
	Theirs                [MaxMembers]uint64
	Sent, Received        [MaxMembers][Slots]uint32
	Failed, InCall, Waits uint32
}

// Cause is why a gate failed. Later ones say more.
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

// Finding is what a failed gate has to say of one member.
type Finding struct {
	Cause           Cause
	Expected, Found uint32
}

// Status is what gates and the host tell each other.
type Status struct {
	Waiting      atomic.Uint64
	Stop, Failed atomic.Uint32
	Findings     [MaxMembers]Finding
}

// Bells wake one rank's stream for one peer.
type Bells struct{ Posted, Free [Slots]atomic.Uint32 }

// Errand is what a gate does for one peer.
type Errand struct {
	PostBytes, AwaitBytes         uint32
	Release, Post, Await, Acquire uint8
}

// The Flags of a Gate.
const (
	Begins = 1 << iota
	Ends
	PostsHeader
	AwaitsHeader
	Sums
	Wary
	Dozes
)

// Gate is the parameter of GateKernel.
type Gate struct {
	Control, Status, Bells       uint64
	Digest, Balance              uint64
	Result, ResultBytes          uint64
	Members, Me, Flags, Patience uint32
	Errands                      [MaxMembers]Errand
}

// Copies is the parameter of CopyKernel, whose grid is Blocks by the copies.
type Copies struct {
	List   [MaxCopies]struct{ To, From, Bytes uint64 }
	Blocks uint64
}
