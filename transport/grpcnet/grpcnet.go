// Package grpcnet connects the ranks of a group with one gRPC stream a pair.
// It checks every message, bounds what a slow receiver makes others hold, and
// finds the rank or link behind a failure. Most programs call mxcomm.Join
// instead.
package grpcnet

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mxcomm/mxcomm/transport"
)

const (
	// ackWait is how long Close waits for peers to confirm its goodbye.
	ackWait = time.Second
	// deliveryWait is how long Close waits while bytes have yet to leave this
	// host, for a peer that is paused or a link that is slow.
	deliveryWait = 10 * time.Second
	// noticeWait is how long a failure is kept from the caller while peers have
	// not confirmed the notice. The caller may exit at once, and a peer that saw
	// only that would blame the wrong rank.
	noticeWait = 250 * time.Millisecond
)

// Config describes one rank of a group.
type Config struct {
	Rank int
	// Peers lists all ranks in order, this one included.
	Peers []Peer
	// Session is the same on all ranks, and differs from any other group's.
	Session string
	// Secret turns on mutual TLS with a key derived from it. Certificates, if
	// set, are used instead. With neither, data travel in the clear.
	Secret       []byte
	Certificates *Certificates
	// Timeout is how long a peer may stay silent: at least 2 s, and 5 minutes
	// if zero.
	Timeout time.Duration
	// Logger receives connections and failures. Nil logs nothing.
	Logger *slog.Logger
}

// Peer says where a rank is.
type Peer struct {
	// Addr is the host and port of the rank's listener.
	Addr string
	// Host names the rank's machine in errors.
	Host string
}

// Transport implements [transport.Transport].
type Transport struct {
	cfg   Config
	links []*link // nil for this rank
	pace  pace

	call      atomic.Pointer[transport.Call]
	wireBytes atomic.Int64
	pause     atomic.Pointer[pause] // this process's last long one

	// The first cause to arrive is investigated, and later ones wait for the
	// result. A peer's notice settles the matter without waiting.
	deciding sync.Once
	replies  chan probe
	settling sync.Once
	settled  chan struct{}    // closed once verdict and leaving are set
	verdict  *transport.Error // what Err returns once done is closed
	leaving  bool             // the verdict is this rank's own Close
	done     chan struct{}

	closing sync.Once
	life    context.Context // ends every socket
	end     context.CancelFunc
	wg      sync.WaitGroup
}

var _ transport.Transport = (*Transport)(nil)

// Connect returns when every pair of ranks has a working stream. It takes over
// listener, and closes it before it returns: a running group accepts no
// connection. Failures of a peer or link are a *transport.Error.
func Connect(ctx context.Context, listener net.Listener, cfg Config) (*Transport, error) {
	defer listener.Close()
	size := len(cfg.Peers)
	if size > transport.MaxRanks || cfg.Rank < 0 || cfg.Rank >= size {
		return nil, fmt.Errorf("rank %d of %d: a group has ranks from 0, and at most %d", cfg.Rank, size, transport.MaxRanks)
	}
	sec, err := newSecurity(cfg)
	if err != nil {
		return nil, err
	}
	t := newTransport(cfg)
	t.wg.Go(t.monitor)
	if err := t.mesh(ctx, listener, sec); err != nil {
		t.Close()
		return nil, err
	}
	t.wireBytes.Store(0)
	return t, nil
}

func newTransport(cfg Config) *Transport {
	size := len(cfg.Peers)
	cfg.Timeout = max(cmp.Or(cfg.Timeout, 5*time.Minute), 2*time.Second)
	cfg.Logger = cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))
	t := &Transport{
		cfg: cfg, links: make([]*link, size), pace: newPace(size, cfg.Timeout),
		replies: make(chan probe, 64), settled: make(chan struct{}), done: make(chan struct{}),
	}
	t.life, t.end = context.WithCancel(context.Background())
	t.call.Store(&transport.Call{})
	for peer := range t.links {
		if peer != t.cfg.Rank {
			t.links[peer] = newLink(t, peer)
		}
	}
	return t
}

// Rank is this rank's number.
func (t *Transport) Rank() int { return t.cfg.Rank }

// Size is the number of ranks.
func (t *Transport) Size() int { return len(t.links) }

// Enter records the collective that this rank starts. Peers learn of it with
// the next message or heartbeat.
func (t *Transport) Enter(call transport.Call) { t.call.Store(&call) }

// WireBytes counts all that was written to the sockets since Connect returned:
// gRPC and TLS framing and heartbeats too.
func (t *Transport) WireBytes() int64 { return t.wireBytes.Load() }

// Done is closed when the group has failed or this rank has closed.
func (t *Transport) Done() <-chan struct{} { return t.done }

// Err is nil until Done is closed, and then a *transport.Error.
func (t *Transport) Err() error {
	if closed(t.done) {
		return t.verdict
	}
	return nil
}

// Send queues msg for peer, and takes it over.
func (t *Transport) Send(ctx context.Context, peer int, msg *transport.Message) error {
	l, err := t.link(peer)
	if err == nil && len(msg.Data) > transport.MaxMessage {
		err = t.abort("a message has %d bytes; the limit is %d", len(msg.Data), transport.MaxMessage)
	}
	if err == nil {
		err = l.send(ctx, msg)
	}
	if err != nil {
		msg.Release()
	}
	return err
}

// Recv returns peer's next message.
func (t *Transport) Recv(ctx context.Context, peer int) (*transport.Message, error) {
	l, err := t.link(peer)
	if err != nil {
		return nil, err
	}
	return l.recv(ctx)
}

// link returns the link to peer, if the group is alive.
func (t *Transport) link(peer int) (*link, error) {
	if closed(t.settled) {
		return nil, t.outcome()
	}
	if !t.isPeer(peer) {
		return nil, t.abort("rank %d is no peer of rank %d in a group of %d", peer, t.Rank(), t.Size())
	}
	return t.links[peer], nil
}

func (t *Transport) isRank(r int) bool { return r >= 0 && r < len(t.links) }
func (t *Transport) isPeer(r int) bool { return t.isRank(r) && r != t.cfg.Rank }

// each yields the link to every peer.
func (t *Transport) each(yield func(*link) bool) {
	for _, l := range t.links {
		if l != nil && !yield(l) {
			return
		}
	}
}

// Fail ends the group and tells every peer. For a Timeout or a Lost rank it
// first asks the others, usually for under a second, who is really at fault.
func (t *Transport) Fail(cause transport.Error) error {
	t.decide(cause)
	return t.outcome()
}

func (t *Transport) abort(format string, args ...any) error {
	return t.Fail(transport.Error{Kind: transport.Aborted, Rank: t.Rank(), Reporter: t.Rank(), Detail: fmt.Sprintf(format, args...)})
}

func (t *Transport) outcome() error {
	<-t.done
	return t.verdict
}

func (t *Transport) decide(cause transport.Error) {
	t.deciding.Do(func() {
		if cause.Kind == transport.Timeout && cause.Rank == t.Rank() {
			cause.Rank = t.silentPeer()
		}
		if t.isPeer(cause.Rank) && (cause.Kind == transport.Timeout || cause.Kind == transport.Lost) {
			cause = t.investigate(cause)
		}
		t.settle(cause, false)
	})
}

// settle fixes the verdict, if there is none yet. Every link then sends it.
func (t *Transport) settle(e transport.Error, leaving bool) {
	t.settling.Do(func() {
		if t.isRank(e.Rank) {
			e.Host = t.cfg.Peers[e.Rank].Host
			known := *t.call.Load()
			if e.Rank != t.Rank() {
				known = t.links[e.Rank].lastCall()
			}
			if known.Seq > e.LastCall.Seq {
				e.LastCall = known
			}
		}
		if !leaving {
			t.cfg.Logger.Error("the group failed", "error", &e)
		}
		t.verdict, t.leaving = &e, leaving
		close(t.settled)
	})
}

// awaitEnds waits up to limit for the peers that chosen selects to hang up,
// which is how they confirm a last frame.
func (t *Transport) awaitEnds(limit time.Duration, chosen func(*link) bool) {
	timer := time.NewTimer(limit)
	defer timer.Stop()
	for l := range t.each {
		if closed(l.up) && chosen(l) {
			select {
			case <-l.ended:
			case <-timer.C:
				return
			}
		}
	}
}

// Close says goodbye and frees everything. It takes a round trip if the peers
// are well, a second if one is silent, and up to 10 s more, or Timeout if that is
// less, only while messages have yet to leave this host.
func (t *Transport) Close() error {
	t.closing.Do(func() {
		t.settle(transport.Error{Kind: transport.Closed, Rank: t.Rank(), Reporter: t.Rank(), Detail: "the group is closed"}, true)
		<-t.done
		if t.leaving {
			t.awaitEnds(ackWait, func(*link) bool { return true })
			t.awaitEnds(min(deliveryWait, t.cfg.Timeout), (*link).undelivered)
		}
		t.end()
		t.wg.Wait()
		for l := range t.each {
			l.process.Load().close()
		}
	})
	return nil
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
