package driver

import (
	"errors"
	"fmt"
	"unsafe"
)

// Constants of CUDA's virtual memory management.
const (
	pinnedOnDevice = 1
	onDevice       = 1
	fabricHandle   = 8
	readAndWrite   = 3
)

// allocationProperties is CUmemAllocationProp.
type allocationProperties struct {
	kind, handles, locationKind, location int32
	_                                     [2]uint64
}

// fabricLayout describes an allocation of at least size bytes.
func (c *Context) fabricLayout(size int) (p *allocationProperties, rounded uintptr, err error) {
	if c.Platform != CUDA {
		return nil, 0, errors.New("only NVIDIA's GPUs share memory between hosts")
	}
	p = &allocationProperties{kind: pinnedOnDevice, handles: fabricHandle, locationKind: onDevice, location: int32(c.device)}
	var grain uintptr
	if err := c.call(physicalGranularity, uintptr(unsafe.Pointer(&grain)), uintptr(unsafe.Pointer(p)), 0); err != nil {
		return nil, 0, explainFabric(err)
	}
	return p, (uintptr(size) + grain - 1) / grain * grain, nil
}

func explainFabric(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w; memory is shared between hosts by fabric handles, which need one NVLink clique, CUDA 12.4, "+
		"a running nvidia-imex, and access to a channel in /dev/nvidia-caps-imex-channels", err)
}

func (c *Context) exportFabric(s *Shared, h *Handle, size int) error {
	p, rounded, err := c.fabricLayout(size)
	if err != nil {
		return err
	}
	var physical uintptr
	err = explainFabric(c.call(physicalCreate, uintptr(unsafe.Pointer(&physical)), rounded, uintptr(unsafe.Pointer(p)), 0))
	if err := c.mapPhysical(s, physical, rounded, err); err != nil {
		return err
	}
	return explainFabric(c.call(physicalExport, uintptr(unsafe.Pointer(h)), physical, fabricHandle, 0))
}

func (c *Context) importFabric(s *Shared, h *Handle, size int) error {
	_, rounded, err := c.fabricLayout(size)
	if err != nil {
		return err
	}
	var physical uintptr
	err = explainFabric(c.call(physicalImport, uintptr(unsafe.Pointer(&physical)), uintptr(unsafe.Pointer(h)), fabricHandle))
	return c.mapPhysical(s, physical, rounded, err)
}

// mapPhysical gives an allocation an address on this device, unless obtaining it failed.
func (c *Context) mapPhysical(s *Shared, physical, size uintptr, obtained error) error {
	if err := s.step(obtained, func() error { return c.call(physicalRelease, physical) }); err != nil {
		return err
	}
	err := c.call(addressReserve, uintptr(unsafe.Pointer(&s.Addr)), size, 0, 0, 0)
	if err := s.step(err, func() error { return c.call(addressFree, s.Addr, size) }); err != nil {
		return err
	}
	err = c.call(addressMap, s.Addr, size, 0, physical, 0)
	if err := s.step(err, func() error { return c.call(addressUnmap, s.Addr, size) }); err != nil {
		return err
	}
	access := [...]int32{onDevice, int32(c.device), readAndWrite} // CUmemAccessDesc
	return c.call(addressAllow, s.Addr, size, uintptr(unsafe.Pointer(&access)), 1)
}
