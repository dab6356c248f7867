package grpcnet

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// readBudget is shared out among a rank's sockets as read buffers.
	readBudget = 2 << 20
	minRead    = 16 << 10
	maxRead    = 128 << 10
	// writeSize is the most that one system call writes. Write buffers are
	// pooled, so idle sockets have none.
	writeSize = 128 << 10

	// gRPC drops the frames that it has queued for a stream once it sees the
	// connection end, so it is told late. The wait is in steps, of which a pause
	// of the whole process uses up only one.
	holdSteps = 8
	holdStep  = 25 * time.Millisecond
)

// socket is a TCP connection as TLS sees it, or gRPC if there is no TLS. It
// counts bytes, and buffers so that a TLS record does not cost a system call.
type socket struct {
	net.Conn
	t      *Transport
	reader *bufio.Reader
	hangUp context.CancelFunc
	life   context.Context

	heard   atomic.Bool // a byte has arrived since the monitor last looked
	failure atomic.Pointer[error]
	damage  atomic.Pointer[error] // what TLS found, which gRPC does not always pass on

	mu    sync.Mutex
	batch *[]byte // collects writes while not nil
}

func (t *Transport) newSocket(conn net.Conn) *socket {
	s := &socket{Conn: conn, t: t}
	s.reader = bufio.NewReaderSize(rawReader{s}, min(max(readBudget/t.Size(), minRead), maxRead))
	s.life, s.hangUp = context.WithCancel(t.life)
	context.AfterFunc(s.life, func() { conn.Close() })
	return s
}

type rawReader struct{ *socket }

func (r rawReader) Read(p []byte) (int, error) {
	n, err := r.Conn.Read(p)
	if n > 0 {
		r.heard.Store(true)
	}
	if err != nil && !errors.Is(err, net.ErrClosed) {
		failure := err
		r.failure.CompareAndSwap(nil, &failure)
	}
	return n, err
}

// lost returns the error with which the other side or the network ended the connection.
func (s *socket) lost() error {
	if err := s.failure.Load(); err != nil {
		return *err
	}
	return nil
}

func (s *socket) Read(p []byte) (int, error) { return s.reader.Read(p) }

// Write never fails. The reader reports the end of a connection, after all that
// the peer sent before it.
func (s *socket) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.batch != nil {
		*s.batch = append(*s.batch, p...)
	} else {
		s.write(p)
	}
	return len(p), nil
}

func (s *socket) write(p []byte) {
	// Counting first keeps the count ahead of any reply to these bytes.
	s.t.wireBytes.Add(int64(len(p)))
	if n, err := s.Conn.Write(p); err != nil {
		s.t.wireBytes.Add(int64(n - len(p)))
	}
}

func (s *socket) Close() error {
	s.hangUp()
	return s.Conn.Close()
}

var batches = sync.Pool{New: func() any { return new([]byte) }}

// together makes one write of all that f writes.
func (s *socket) together(f func()) {
	batch := batches.Get().(*[]byte)
	s.mu.Lock()
	s.batch = batch
	s.mu.Unlock()
	f()
	s.mu.Lock()
	s.write(*batch)
	s.batch = nil
	s.mu.Unlock()
	*batch = (*batch)[:0]
	batches.Put(batch)
}

// conn is a connection as gRPC sees it: the socket, or TLS on top of it.
type conn struct {
	net.Conn
	socket *socket
}

// tlsRecord is the most plaintext that one TLS record holds.
const tlsRecord = 16 << 10

func (c conn) Write(p []byte) (n int, err error) {
	if c.Conn == net.Conn(c.socket) || len(p) <= tlsRecord {
		return c.Conn.Write(p)
	}
	c.socket.together(func() { n, err = c.Conn.Write(p) })
	return n, err
}

func (c conn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if err == nil || n > 0 {
		return n, nil // TLS and the socket both repeat their error
	}
	if cause := err; errors.Is(err, io.EOF) {
		c.socket.failure.CompareAndSwap(nil, &cause)
	} else if !errors.Is(err, net.ErrClosed) {
		c.socket.damage.Store(&cause)
	}
	for range holdSteps {
		select {
		case <-time.After(holdStep):
		case <-c.socket.life.Done():
		case <-c.socket.t.settled:
		}
	}
	return 0, err
}

// Close skips TLS's closing alert, which could block.
func (c conn) Close() error { return c.socket.Close() }
