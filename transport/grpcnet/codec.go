package grpcnet

import (
	"errors"
	"sync"

	"google.golang.org/grpc/mem"

	"github.com/mxcomm/mxcomm/transport"
)

// codec lends gRPC a message's own bytes, and copies what gRPC has received,
// in pieces of 16 KiB, into a message. gRPC has checked the length against
// maxFrame before it read any of them.
type codec struct{}

var errNotFrame = errors.New("not a frame")

func (codec) Name() string { return "mxcomm" }

func (codec) Marshal(v any) (mem.BufferSlice, error) {
	f, ok := v.(*frame)
	if !ok {
		return nil, errNotFrame
	}
	return mem.BufferSlice{mem.NewBuffer(&f.msg.Data, (*loan)(f.msg))}, nil
}

func (codec) Unmarshal(data mem.BufferSlice, v any) error {
	f, ok := v.(*frame)
	size := data.Len()
	if !ok || size > maxFrame {
		return errNotFrame
	}
	f.msg = transport.NewMessage(max(0, size-transport.Spare))
	f.msg.Data = f.msg.Data[:size]
	data.CopyTo(f.msg.Data)
	return nil
}

// loan is the pool of one lent message. SendMsg returns before it has read the
// bytes; Put is the sign that it has.
type loan transport.Message

func (l *loan) Put(*[]byte) { (*transport.Message)(l).Release() }

func (*loan) Get(size int) *[]byte { return new(make([]byte, size)) }

// http2Frame is the most data that gRPC puts in one HTTP/2 frame.
const http2Frame = 16 << 10

// piecePool holds the buffers that gRPC reads HTTP/2 frames into. Unlike gRPC's
// own pool it does not clear them, which would be a pass over all data.
type piecePool struct{ pool sync.Pool }

var pieces piecePool

func (p *piecePool) Get(size int) *[]byte {
	b, ok := p.pool.Get().(*[]byte)
	if !ok || cap(*b) < size {
		b = new(make([]byte, max(size, http2Frame)))
	}
	*b = (*b)[:size]
	return b
}

func (p *piecePool) Put(b *[]byte) { p.pool.Put(b) }
