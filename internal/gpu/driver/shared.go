package driver

import (
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"github.com/ebitengine/purego"
)

// Handle names device memory to another process: an IPC handle, or a fabric handle.
type Handle [64]byte

// Shared is device memory that several processes map.
type Shared struct {
	Addr uintptr
	undo []func() error
}

// Close ends this process's use of the memory. It may wait for the device.
func (s *Shared) Close() error {
	var errs []error
	for _, undo := range slices.Backward(s.undo) {
		errs = append(errs, undo())
	}
	*s = Shared{}
	return errors.Join(errs...)
}

// step makes a call, and if that works remembers how to undo it.
func (s *Shared) step(err error, undo func() error) error {
	if err == nil {
		s.undo = append(s.undo, undo)
	}
	return err
}

// Export allocates memory that other processes can Import: those of this host,
// or with fabric set those of this GPU's NVLink clique.
func (c *Context) Export(size int, fabric bool) (*Shared, Handle, error) {
	s, h, export := new(Shared), new(Handle), c.exportIPC
	if fabric {
		export = c.exportFabric
	}
	if err := export(s, h, size); err != nil {
		return nil, Handle{}, errors.Join(fmt.Errorf("share %d bytes of %s device %d: %w", size, c.Platform, c.Index, err), s.Close())
	}
	return s, *h, nil
}

// Import maps what another process got from Export with the same arguments.
func (c *Context) Import(h Handle, size int, fabric bool) (*Shared, error) {
	s := new(Shared)
	var err error
	if fabric {
		err = c.importFabric(s, &h, size)
	} else {
		err = c.importIPC(s, h)
	}
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (c *Context) exportIPC(s *Shared, h *Handle, size int) (err error) {
	if c.Platform == HIP {
		// An AMD GPU's cache does not see what another GPU writes while a kernel runs.
		const uncached = 3
		err = c.call(allocWithFlags, uintptr(unsafe.Pointer(&s.Addr)), uintptr(size), uncached)
	} else {
		s.Addr, err = c.create(memoryAlloc, uintptr(size))
	}
	if err := s.step(err, func() error { return c.Free(s.Addr) }); err != nil {
		return err
	}
	return c.call(ipcExport, uintptr(unsafe.Pointer(h)), s.Addr)
}

func (c *Context) importIPC(s *Shared, h Handle) error {
	type byValue struct{ Words [8]uint64 }
	var open func(address *uintptr, h byValue, flags uint32) int32
	purego.RegisterFunc(&open, c.library.address[ipcOpen])
	var handle byValue
	*(*Handle)(unsafe.Pointer(&handle)) = h
	return s.step(c.Do(func() error {
		const enablePeerAccess = 1
		if status := open(&s.Addr, handle, enablePeerAccess); status != 0 {
			return &statusError{c.library, ipcOpen, status}
		}
		return nil
	}), func() error { return c.call(ipcClose, s.Addr) })
}
