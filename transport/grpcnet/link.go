package grpcnet

import (
	"context"
	"fmt"
	"math/bits"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/status"

	"github.com/mxcomm/mxcomm/transport"
)

// Flow control is by credit, above HTTP/2's. So a link's reader never waits for
// the caller, and no heartbeat or notice is stuck behind data that nobody takes.
const (
	// windowBudget is shared out among a rank's peers, within these limits.
	windowBudget = 16 << 20
	minWindow    = 64 << 10
	maxWindow    = 4 << 20
	minCost      = 2 << 10
)

// cost is the memory that a message occupies: the size of its pooled buffer.
func cost(msg *transport.Message) uint64 {
	return max(minCost, uint64(1)<<bits.Len(uint(len(msg.Data)+transport.Spare-1)))
}

func window(size int) uint64 {
	return uint64(min(max(windowBudget/max(1, size-1), minWindow), maxWindow))
}

// stream is either end of a gRPC stream.
type stream interface {
	SendMsg(any) error
	RecvMsg(any) error
}

// link is this rank's end of the stream to one peer. It has one goroutine that
// reads and one that writes.
type link struct {
	t      *Transport
	peer   int
	window uint64

	claimed atomic.Bool
	socket  *socket       // set before up is closed
	up      chan struct{} // closed when the stream has started
	ready   chan struct{} // closed when the peer has all its streams
	left    chan struct{} // closed at the peer's goodbye, as is inbox
	ended   chan struct{} // closed when nothing more will be read

	inbox, outbox chan *transport.Message // never full: credit sees to that
	controls      chan control

	// Totals of cost. A message may start while sent-granted is under the window.
	sent     uint64        // by Send
	granted  atomic.Uint64 // as the peer last reported taken
	credited chan struct{} // wakes Send
	taken    atomic.Uint64 // by Recv
	reported atomic.Uint64 // taken, as last told to the peer

	// A wait that its context ends leaves these set, as evidence.
	sending, receiving atomic.Bool

	wrote   atomic.Bool  // since the last heartbeat was due
	quiet   atomic.Int64 // ticks since a byte arrived
	process atomic.Pointer[process]

	mu   sync.Mutex
	call transport.Call // the peer's
}

func newLink(t *Transport, peer int) *link {
	w := window(t.Size())
	return &link{
		t: t, peer: peer, window: w,
		up: make(chan struct{}), ready: make(chan struct{}), left: make(chan struct{}), ended: make(chan struct{}),
		inbox: make(chan *transport.Message, w/minCost+1), outbox: make(chan *transport.Message, w/minCost+1),
		controls: make(chan control, 32), credited: make(chan struct{}, 1),
	}
}

func (l *link) send(ctx context.Context, msg *transport.Message) error {
	for !closed(l.left) {
		if l.sent < l.granted.Load()+l.window && len(l.outbox) < cap(l.outbox) {
			l.sending.Store(false)
			l.sent += cost(msg)
			l.outbox <- msg
			return nil
		}
		l.sending.Store(true)
		select {
		case <-l.credited:
		case <-l.left:
		case <-l.t.settled:
			return l.t.outcome()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return l.t.Fail(l.leftEarly())
}

func (l *link) recv(ctx context.Context) (*transport.Message, error) {
	var msg *transport.Message
	select {
	case msg = <-l.inbox:
	default:
		l.receiving.Store(true)
		select {
		case msg = <-l.inbox:
			l.receiving.Store(false)
		case <-l.t.settled:
			return nil, l.t.outcome()
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	if msg == nil {
		return nil, l.t.Fail(l.leftEarly())
	}
	// Any frame carries credit; one is sent for it only when much is owed.
	if reported := l.reported.Load(); l.taken.Add(cost(msg))-reported >= l.window/4 && len(l.controls) == 0 {
		l.tell(control{})
	}
	return msg, nil
}

// tell queues c ahead of data. It is dropped if the link has long been stuck.
func (l *link) tell(c control) {
	select {
	case l.controls <- c:
	default:
	}
}

func (l *link) blame(kind transport.Kind, format string, args ...any) transport.Error {
	return transport.Error{Kind: kind, Rank: l.peer, Reporter: l.t.Rank(), Detail: fmt.Sprintf(format, args...)}
}

func (l *link) leftEarly() transport.Error {
	return l.blame(transport.Closed, "it closed its group while others still had a call to make")
}

func (l *link) lastCall() transport.Call {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.call
}

func (l *link) undelivered() bool { return l.socket.unsent() }

// run serves the stream until it ends.
func (l *link) run(s stream, sock *socket) {
	l.socket = sock
	close(l.up)
	var writer sync.WaitGroup
	writer.Go(func() { l.write(s) })
	err := l.read(s)
	close(l.ended)
	switch lost := sock.lost(); {
	case err == nil:
		sock.hangUp()
	case lost != nil:
		l.t.decide(l.blame(transport.Lost, "its connection ended: %v", lost))
	default:
		// Neither side ends a stream and keeps its socket, unless gRPC or TLS
		// has met bytes that make no sense.
		err = fmt.Errorf("gRPC ended the stream: %s", status.Convert(err).Message())
		if damage := sock.damage.Load(); damage != nil {
			err = *damage
		}
		l.t.settle(l.corrupt(err), false)
	}
	writer.Wait()
}

func (l *link) corrupt(err error) transport.Error {
	return l.blame(transport.Corrupt, "bytes were damaged on the link between ranks %d and %d: %v", l.t.Rank(), l.peer, err)
}

func (l *link) write(s stream) {
	var f frame
	var n uint32
	put := func(kind frameKind, msg *transport.Message) bool {
		f = frame{msg: msg, kind: kind, credit: l.taken.Load(), call: *l.t.call.Load()}
		l.reported.Store(f.credit)
		l.wrote.Store(true)
		f.seal(n)
		n++
		return s.SendMsg(&f) == nil // the reader meets any error too
	}
	for ok := true; ok; {
		if len(l.controls) > 0 {
			ok = put(controlFrame, (<-l.controls).message())
			continue
		}
		select {
		case msg := <-l.outbox:
			ok = put(dataFrame, msg)
		case c := <-l.controls:
			ok = put(controlFrame, c.message())
		case <-l.ended:
			return
		case <-l.t.settled:
			if !l.t.leaving {
				put(controlFrame, control{Failure: l.t.verdict}.message())
				return
			}
			if len(l.outbox) == 0 && len(l.controls) == 0 {
				put(controlFrame, control{Goodbye: true}.message())
				return
			}
		}
	}
}

// read returns nil after the peer's last frame.
func (l *link) read(s stream) error {
	var f frame
	var received uint64
	for n := uint32(0); ; n++ {
		if err := s.RecvMsg(&f); err != nil {
			return err
		}
		last, err := l.accept(&f, n, &received)
		if last {
			return nil
		}
		if err != nil {
			// Reading goes on, to see the peer confirm the notice.
			l.t.settle(l.corrupt(err), false)
		}
	}
}

// accept checks frame number n and acts on it. received is the total cost of
// the data so far.
func (l *link) accept(f *frame, n uint32, received *uint64) (last bool, err error) {
	if err := f.open(n); err != nil {
		return false, err
	}
	l.mu.Lock()
	l.call = f.call
	l.mu.Unlock()
	if l.granted.Swap(f.credit) != f.credit {
		select {
		case l.credited <- struct{}{}:
		default:
		}
	}
	if f.kind == controlFrame {
		defer f.msg.Release()
		c, err := parseControl(f.msg.Data, l.t.Size())
		return err == nil && l.obey(c), err
	}
	if closed(l.t.settled) { // above all, nothing that follows a damaged frame
		f.msg.Release()
		return false, nil
	}
	if held := *received - l.taken.Load(); held >= l.window {
		return false, fmt.Errorf("a message came with %d bytes waiting and a window of %d", held, l.window)
	}
	*received += cost(f.msg)
	l.inbox <- f.msg
	return false, nil
}

func (l *link) obey(c control) (last bool) {
	switch {
	case c.Ready != nil && !closed(l.ready):
		l.process.Store(watch(c.Ready.Process))
		close(l.ready)
	case c.Probe != nil:
		l.t.handleProbe(*c.Probe)
	case c.Failure != nil:
		l.t.settle(*c.Failure, false)
		return true
	case c.Goodbye:
		close(l.left)
		close(l.inbox)
		return true
	}
	return false
}
