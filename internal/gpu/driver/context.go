package driver

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"unsafe"
)

// Context is a device's primary context: the one that PyTorch and NCCL use.
// Its methods may be called from any goroutine, inside Do or outside it.
type Context struct {
	Info
	library *library
	device  uintptr
	handle  uintptr // CUDA only: HIP selects a device, not a context
}

// Open retains the primary context of a visible device.
func Open(platform string, index int) (*Context, error) {
	l, err := load(platform)
	if err != nil {
		return nil, err
	}
	count, err := l.count()
	if err != nil {
		return nil, err
	}
	if index < 0 || index >= count {
		return nil, fmt.Errorf("there is no %s device %d: %d visible, numbered from 0", platform, index, count)
	}
	c := &Context{library: l}
	if c.Info, c.device, err = l.describe(index); err != nil {
		return nil, err
	}
	if platform == CUDA {
		if err := l.call(contextRetain, uintptr(unsafe.Pointer(&c.handle)), c.device); err != nil {
			return nil, err
		}
	}
	return c, nil
}

// Close releases the context. Call it once, after freeing what was made in it.
func (c *Context) Close() error {
	if c.Platform == CUDA {
		return c.library.call(contextRelease, c.device)
	}
	return nil
}

// Do runs f on one thread with the context current, and then gives the thread
// back the context that it had. Calls may nest.
func (c *Context) Do(f func() error) (err error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	frame := frames.Get().(*frame)
	defer frames.Put(frame)
	if err := c.enter(frame); err != nil {
		return err
	}
	defer func() {
		if left := c.leave(frame); left != nil {
			err = errors.Join(err, left)
		}
	}()
	return f()
}

// frame keeps launches from allocating: a C function's arguments, and what
// they point to, must be on the heap.
type frame struct {
	words     [11]uintptr
	device    int32
	parameter unsafe.Pointer
}

var frames = sync.Pool{New: func() any { return new(frame) }}

func (c *Context) enter(f *frame) error {
	if c.Platform == CUDA {
		return c.library.call(contextPush, append(f.words[:0], c.handle)...)
	}
	if err := c.library.call(getDevice, append(f.words[:0], uintptr(unsafe.Pointer(&f.device)))...); err != nil {
		return err
	}
	return c.library.call(setDevice, append(f.words[:0], c.device)...)
}

func (c *Context) leave(f *frame) error {
	if c.Platform == CUDA {
		return c.library.call(contextPop, append(f.words[:0], 0)...)
	}
	return c.library.call(setDevice, append(f.words[:0], uintptr(f.device))...)
}

// BesideCapture is Do for work that allocates or waits. The driver forbids such
// calls while any stream is being captured into a graph, unless the thread
// declares, as this does, that they do not involve that stream.
func (c *Context) BesideCapture(f func() error) error {
	return c.Do(func() error {
		const relaxed = 2
		mode := int32(relaxed)
		exchange := func() error { return c.library.call(exchangeCaptureMode, uintptr(unsafe.Pointer(&mode))) }
		if err := exchange(); err != nil {
			return err
		}
		return errors.Join(f(), exchange())
	})
}

// call calls one function with the context current.
//
//go:uintptrescapes
func (c *Context) call(s symbol, args ...uintptr) error {
	return c.Do(func() error { return c.library.call(s, args...) })
}

// create calls a function that takes a place for a handle, and one argument.
func (c *Context) create(s symbol, argument uintptr) (uintptr, error) {
	var handle uintptr
	err := c.call(s, uintptr(unsafe.Pointer(&handle)), argument)
	return handle, err
}
