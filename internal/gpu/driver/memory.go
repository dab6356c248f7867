package driver

import (
	"errors"
	"fmt"
	"unsafe"
)

// Alloc returns size bytes of device memory, or 0 for a size of 0.
func (c *Context) Alloc(size int) (uintptr, error) {
	if size <= 0 {
		return 0, checkSize(size)
	}
	address, err := c.create(memoryAlloc, uintptr(size))
	if err != nil {
		return 0, fmt.Errorf("allocate %d bytes on %s device %d: %w", size, c.Platform, c.Index, err)
	}
	return address, nil
}

// Free frees what Alloc returned. It may wait for the device.
func (c *Context) Free(address uintptr) error {
	if address == 0 {
		return nil
	}
	return c.call(memoryFree, address)
}

// AllocHost returns size bytes of pinned host memory.
func (c *Context) AllocHost(size int) ([]byte, error) { return c.allocHost(size, portable) }

// Flags of pinned memory, on both platforms.
const (
	portable = 1 // pinned for every context
	mapped   = 2 // kernels can reach it
)

// AllocCoherent is AllocHost for memory that the host shares with running
// kernels. Both know it by one address.
func (c *Context) AllocCoherent(size int) ([]byte, error) {
	if c.Platform == HIP {
		const coherent = 0x40000000
		return c.allocHost(size, portable|mapped|coherent)
	}
	return c.allocHost(size, portable|mapped)
}

// Register pins host memory until Unregister, and returns the device's address of it. CUDA only.
func (c *Context) Register(memory []byte) (address uintptr, err error) {
	first := uintptr(unsafe.Pointer(&memory[0]))
	if err := c.call(hostRegister, first, uintptr(len(memory)), mapped); err != nil {
		return 0, err
	}
	if err := c.call(hostAddress, uintptr(unsafe.Pointer(&address)), first, 0); err != nil {
		return 0, errors.Join(err, c.Unregister(memory))
	}
	return address, nil
}

// Unregister undoes Register.
func (c *Context) Unregister(memory []byte) error {
	return c.call(hostUnregister, uintptr(unsafe.Pointer(&memory[0])))
}

func (c *Context) allocHost(size int, flags uintptr) ([]byte, error) {
	if size <= 0 {
		return nil, checkSize(size)
	}
	var first *byte
	if err := c.call(hostAlloc, uintptr(unsafe.Pointer(&first)), uintptr(size), flags); err != nil {
		return nil, fmt.Errorf("pin %d bytes: %w", size, err)
	}
	return unsafe.Slice(first, size), nil
}

// FreeHost frees what AllocHost or AllocCoherent returned.
func (c *Context) FreeHost(memory []byte) error {
	if cap(memory) == 0 {
		return nil
	}
	return c.call(hostFree, uintptr(unsafe.Pointer(unsafe.SliceData(memory))))
}

func checkSize(size int) error {
	if size < 0 {
		return fmt.Errorf("cannot allocate %d bytes", size)
	}
	return nil
}

// Upload enqueues a copy to the device. Keep src alive and unchanged until the
// stream has passed it.
func (c *Context) Upload(s Stream, dst uintptr, src []byte) error {
	if len(src) == 0 {
		return nil
	}
	return c.call(copyToDevice, dst, uintptr(unsafe.Pointer(&src[0])), uintptr(len(src)), uintptr(s))
}

// Download enqueues a copy to the host. Keep dst alive until the stream has
// passed it.
func (c *Context) Download(s Stream, dst []byte, src uintptr) error {
	if len(dst) == 0 {
		return nil
	}
	return c.call(copyToHost, uintptr(unsafe.Pointer(&dst[0])), src, uintptr(len(dst)), uintptr(s))
}

// Copy enqueues a copy of size bytes within the device.
func (c *Context) Copy(s Stream, dst, src uintptr, size int) error {
	if size == 0 {
		return nil
	}
	return c.call(copyOnDevice, dst, src, uintptr(size), uintptr(s))
}
