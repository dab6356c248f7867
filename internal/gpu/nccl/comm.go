package nccl

import (
	"cmp"
	"errors"
	"sync"
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// config is ncclConfig_t as release 2.14 had it. Later releases read its size
// and version, and default the fields that they added.
type config struct {
	size           uintptr
	magic, version uint32
	blocking       int32
	// The size covers these four bytes, where later releases keep a number
	// whose "undefined" is the least int32.
	padding int32
}

// Comm is a communicator whose calls never block: each starts something, and
// Idle says when that is done. Its methods may be called from any goroutine.
type Comm struct {
	library *Library
	context *driver.Context
	thread  *thread // makes every call that starts or ends work

	mu     sync.Mutex
	handle uintptr // zero once freed
	state  int32   // here, so that polling allocates nothing
}

var errFreed = errors.New("the communicator has been aborted")

// Join starts to connect with the other ranks that hold id.
func (l *Library) Join(context *driver.Context, id ID, rank, ranks int) (*Comm, error) {
	c := &Comm{library: l, context: context}
	settings := &config{size: unsafe.Sizeof(config{}), magic: 0xcafebeef, version: oldest, blocking: 0, padding: -1 << 31}
	if l.release < threadless {
		c.thread = startThread()
	}
	err := c.onThread(func() error {
		return l.check("ncclCommInitRankConfig", l.initRank(&c.handle, int32(ranks), id.byValue(), int32(rank), settings))
	})
	if err != nil {
		c.thread.stop()
		return nil, err
	}
	return c, nil
}

func (c *Comm) onThread(f func() error) error {
	return c.thread.run(func() error { return c.context.Do(f) })
}

func (c *Comm) do(f func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.handle == 0 {
		return errFreed
	}
	return c.onThread(f)
}

// Idle reports whether the last call has done its work on the host, which for
// a transfer is to enqueue it. Its error may come from work on the device.
func (c *Comm) Idle() (idle bool, err error) {
	l := c.library
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.handle == 0 {
		return false, errFreed
	}
	// Every release answers this on any thread, so polling need not change threads.
	err = c.context.Do(func() error {
		if err := l.call("ncclCommGetAsyncError", l.asyncError, c.handle, uintptr(unsafe.Pointer(&c.state))); err != nil {
			return err
		}
		idle = c.state == success
		return l.check("asynchronous error", c.state)
	})
	return idle, err
}

// uint8Type is ncclUint8.
const uint8Type = 1

// Span is a run of device memory. An empty one is skipped.
type Span struct {
	Addr  uintptr
	Bytes int
}

// Exchange sends send[r] to rank r and receives recv[r] from it, for all ranks
// at once, on the stream.
func (c *Comm) Exchange(stream driver.Stream, send, recv []Span) error {
	l := c.library
	post := func(name string, address uintptr, spans []Span) error {
		for peer, s := range spans {
			if s.Bytes == 0 {
				continue
			}
			if err := l.call(name, address, s.Addr, uintptr(s.Bytes), uint8Type, uintptr(peer), c.handle, uintptr(stream)); err != nil {
				return err
			}
		}
		return nil
	}
	return c.do(func() error {
		if err := l.call("ncclGroupStart", l.groupStart); err != nil {
			return err
		}
		// The group belongs to the thread, so it is ended even after an error.
		return cmp.Or(post("ncclSend", l.send, send), post("ncclRecv", l.recv, recv), l.call("ncclGroupEnd", l.groupEnd))
	})
}

// AllGather puts every rank's own bytes at all, in rank order, on the stream. All ranks
// give the same number of bytes, which may already lie in their place.
func (c *Comm) AllGather(stream driver.Stream, own Span, all uintptr) error {
	if own.Bytes == 0 {
		return nil
	}
	return c.do(func() error {
		return c.library.call("ncclAllGather", c.library.allGather, own.Addr, all, uintptr(own.Bytes), uint8Type, c.handle, uintptr(stream))
	})
}

// Finalize starts to deliver what is still on its way out.
func (c *Comm) Finalize() error {
	return c.do(func() error { return c.library.check("ncclCommFinalize", c.library.finalize(c.handle)) })
}

// Destroy frees a communicator that is Idle after Finalize.
func (c *Comm) Destroy() error { return c.free("ncclCommDestroy", c.library.destroy) }

// Abort ends this rank's kernels and frees the communicator, if that is not done yet.
// It is local: the other ranks go on waiting until they abort too.
func (c *Comm) Abort() error { return c.free("ncclCommAbort", c.library.abort) }

func (c *Comm) free(name string, f func(uintptr) int32) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.handle == 0 {
		return nil
	}
	err := c.onThread(func() error {
		handle := c.handle
		c.handle = 0
		return c.library.check(name, f(handle))
	})
	if c.handle == 0 {
		c.thread.stop()
	}
	return err
}
