// Package transport defines how the ranks of a group move bytes, and has an
// in-process implementation for tests and single-process jobs. The networked
// one is in package grpcnet.
package transport

import "context"

// MaxRanks is the size of the largest group.
const MaxRanks = 4096

// Transport is one rank's ordered, reliable links to every other rank of a
// fixed group. It never gains a method.
//
// Calls for different peers, and a Send and a Recv for one peer, may run at
// the same time; two Sends or two Recvs for one peer may not. A rank does not
// send to itself. Once the group has failed, every Send and Recv, waiting or
// new, returns Err.
type Transport interface {
	// Rank is this rank's number, from 0.
	Rank() int
	// Size is the number of ranks.
	Size() int

	// Enter records the collective that this rank now starts, so that an
	// error on any rank can say where this one was.
	Enter(call Call)

	// Send queues msg for peer and takes it over, even when it fails. A link
	// holds at least one message that peer has not asked for yet, and a bounded
	// number; past that, Send waits. When ctx ends first it returns ctx's error,
	// and the caller must Fail the group.
	Send(ctx context.Context, peer int, msg *Message) error
	// Recv returns peer's next message, which the caller releases. Messages
	// that peer sent before it closed still arrive; waiting for more fails the
	// group. When ctx ends first it returns ctx's error, and the caller must
	// Fail the group.
	Recv(ctx context.Context, peer int) (*Message, error)

	// Fail ends the group, tells every peer why, and returns Err: an earlier
	// failure if there was one. It may complete cause with what it knows, such
	// as the host, and put the blame for a Timeout on the rank that caused it.
	Fail(cause Error) error
	// Done is closed when the group has failed or this rank has closed.
	Done() <-chan struct{}
	// Err is nil until Done is closed, and from then on one *Error.
	Err() error

	// WireBytes counts the bytes written to the data links, framing included.
	// It may lag behind Send until the peer has the message.
	WireBytes() int64

	// Close delivers what Send has queued, for a bounded time, then frees all
	// that the transport holds. It needs no peer to call Close too.
	Close() error
}

// Call identifies a collective.
type Call struct {
	// Seq counts a group's collectives from 1.
	Seq uint64
	// Name is the operation, such as "pooled forward".
	Name string
}
