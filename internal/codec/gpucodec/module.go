package gpucodec

import (
	"cmp"
	"errors"
	"fmt"
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// module is one format's kernels on a device.
type module struct {
	device    *Device
	id        gpukernel.Module
	code      *driver.Module
	functions [gpukernel.KernelCount]driver.Function
}

func (m *module) Launch(stream uintptr, id gpukernel.Module, k gpukernel.Kernel, blocks, bands int, parameter unsafe.Pointer) (err error) {
	if id != m.id {
		if m, err = m.device.module(id); err != nil {
			return err
		}
	}
	return m.device.context.Launch(driver.Stream(stream), m.functions[k], blocks, bands, gpukernel.Threads, parameter)
}

func (m *module) run(stream uintptr, call gpukernel.Job, pieces []format.Piece) error {
	call.Multiprocessors = cmp.Or(call.Multiprocessors, m.device.context.Multiprocessors, 1)
	return call.Run(m, stream, pieces)
}

// Prepare loads and self-tests the codec's kernels, which its first use does
// otherwise. The driver may wait for running kernels while it loads code.
func (d *Device) Prepare(s format.Spec) error {
	_, err := d.module(gpukernel.ModuleOf(s))
	return err
}

func (d *Device) module(id gpukernel.Module) (*module, error) {
	if m := d.modules[id].Load(); m != nil {
		return m, nil
	}
	d.loading.Lock()
	defer d.loading.Unlock()
	if err := d.Err(); err != nil {
		return nil, err
	}
	if d.modules[id].Load() == nil {
		if err := d.context.BesideCapture(func() error { return d.load(id) }); err != nil {
			return nil, fmt.Errorf("load the %v kernels on %s: %w", id, d.Kernel(), err)
		}
	}
	return d.modules[id].Load(), nil
}

func (d *Device) load(id gpukernel.Module) error {
	target, err := id.TargetOf(d.context.Arch)
	if err != nil {
		return err
	}
	image, err := id.Image(target)
	if err != nil {
		return err
	}
	m := &module{device: d, id: id}
	if m.code, err = d.context.LoadModule(image); err != nil {
		return err
	}
	for _, k := range id.Kernels() {
		if m.functions[k], err = d.context.Function(m.code, id.KernelName(k)); err != nil {
			break
		}
	}
	if err == nil {
		err = d.selfTest(id, m)
	}
	if err != nil {
		return errors.Join(err, d.context.UnloadModule(m.code))
	}
	d.modules[id].Store(m)
	return nil
}
