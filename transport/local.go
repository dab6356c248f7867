package transport

import (
	"context"
	"sync"
	"sync/atomic"
)

// InProcess returns the transports of size ranks that live in this process,
// in rank order. Each is driven by its own goroutine.
func InProcess(size int) []Transport {
	ranks := make([]*local, size)
	out := make([]Transport, size)
	failing := new(sync.Mutex)
	for r := range ranks {
		l := &local{rank: r, ranks: ranks, failing: failing, inbox: make([]chan *Message, size)}
		l.life, l.end = context.WithCancelCause(context.Background())
		for peer := range l.inbox {
			// Room for one message, the least that Transport promises, so a
			// caller that counts on more hangs here first.
			l.inbox[peer] = make(chan *Message, 1)
		}
		ranks[r], out[r] = l, l
	}
	return out
}

type local struct {
	rank    int
	ranks   []*local
	failing *sync.Mutex // shared, so that every rank gets the same first failure
	inbox   []chan *Message
	life    context.Context
	end     context.CancelCauseFunc
	call    atomic.Pointer[Call]
	sent    atomic.Int64
}

func (l *local) Rank() int             { return l.rank }
func (l *local) Size() int             { return len(l.ranks) }
func (l *local) Enter(call Call)       { l.call.Store(&call) }
func (l *local) Done() <-chan struct{} { return l.life.Done() }
func (l *local) Err() error            { return context.Cause(l.life) }
func (l *local) WireBytes() int64      { return l.sent.Load() }

func (l *local) Send(ctx context.Context, peer int, msg *Message) error {
	if err := l.Err(); err != nil {
		msg.Release()
		return err
	}
	size := int64(len(msg.Data))
	select {
	case l.ranks[peer].inbox[l.rank] <- msg:
		l.sent.Add(size)
		return nil
	case <-l.ranks[peer].Done():
	case <-l.Done():
	case <-ctx.Done():
		msg.Release()
		return ctx.Err()
	}
	msg.Release()
	return l.gone(peer)
}

func (l *local) Recv(ctx context.Context, peer int) (*Message, error) {
	if err := l.Err(); err != nil {
		return nil, err
	}
	select {
	case msg := <-l.inbox[peer]:
		return msg, nil
	case <-l.ranks[peer].Done():
		if len(l.inbox[peer]) > 0 {
			return <-l.inbox[peer], nil
		}
	case <-l.Done():
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	return nil, l.gone(peer)
}

// gone is the error of a wait that ended because either side did. If neither
// has failed, peer closed.
func (l *local) gone(peer int) error {
	return l.Fail(Error{Kind: Closed, Rank: peer, Reporter: l.rank, Detail: "it closed its group while others still had a call to make"})
}

func (l *local) Fail(cause Error) error {
	l.failing.Lock()
	defer l.failing.Unlock()
	if l.Err() == nil {
		err := l.complete(cause)
		for _, r := range l.ranks {
			r.end(err)
		}
	}
	return l.Err()
}

func (l *local) Close() error {
	l.end(l.complete(Error{Kind: Closed, Rank: l.rank, Reporter: l.rank, Detail: "the group is closed"}))
	return nil
}

func (l *local) complete(e Error) *Error {
	if call := l.ranks[e.Rank].call.Load(); call != nil {
		e.LastCall = *call
	}
	return &e
}
