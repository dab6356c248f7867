// Package gpucodec runs the kernels of package gpukernel on a device. It loads
// each format's module at its first use, once a self-test has matched the CPU.
package gpucodec

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// Device is an open GPU. Its methods may be called from several goroutines at
// once, Close apart.
type Device struct {
	context *driver.Context
	closed  atomic.Bool
	modules [gpukernel.Delta + 1]atomic.Pointer[module]

	// loading guards the self-tests' stream and memory. Those are kept until
	// Close, because freeing memory waits for the whole device.
	loading sync.Mutex
	stream  driver.Stream
	scratch uintptr
}

var errClosed = errors.New("the GPU has been closed")

// Open opens a visible device of the platform "cuda" or "hip", and prepares MX4.
func Open(platform string, index int) (*Device, error) {
	context, err := driver.Open(strings.ToLower(strings.TrimSpace(platform)), index)
	if err != nil {
		return nil, fmt.Errorf("open GPU: %w", err)
	}
	d := &Device{context: context}
	if err := context.BesideCapture(d.start); err != nil {
		return nil, errors.Join(fmt.Errorf("open %s device %d (%s): %w", context.Platform, index, context.Name, err), d.Close())
	}
	return d, nil
}

func (d *Device) start() (err error) {
	if d.stream, err = d.context.NewStream(); err != nil {
		return err
	}
	if d.scratch, err = d.context.Alloc(selfTestBytes); err != nil {
		return err
	}
	mx4, err := format.Parse("mx4")
	if err != nil {
		return err
	}
	return d.Prepare(mx4)
}

// Close unloads the kernels, whose work must be done.
func (d *Device) Close() error {
	if d.closed.Swap(true) {
		return nil
	}
	errs := []error{d.context.Free(d.scratch)}
	if d.stream != 0 {
		errs = append(errs, d.context.DestroyStream(d.stream))
	}
	for i := range d.modules {
		if m := d.modules[i].Swap(nil); m != nil {
			errs = append(errs, d.context.UnloadModule(m.code))
		}
	}
	return errors.Join(append(errs, d.context.Close())...)
}

// Err is nil until the device is closed.
func (d *Device) Err() error {
	if d.closed.Load() {
		return errClosed
	}
	return nil
}

// Context is the device's primary context. Only its Info outlasts Close.
func (d *Device) Context() *driver.Context { return d.context }

// Kernel names the platform and the device's architecture, such as "cuda sm_90".
func (d *Device) Kernel() string { return d.context.Platform + " " + d.context.Arch }

// Run enqueues a call on pieces that would pass format's Check. It allocates
// nothing and does not wait, once the call's codecs have been prepared. After an
// error in the addresses, nothing has been enqueued.
func (d *Device) Run(stream uintptr, call gpukernel.Job, pieces []format.Piece) error {
	if err := checkAddresses(&call, pieces); err != nil {
		return err
	}
	m, err := d.module(gpukernel.ModuleOf(call.Spec))
	if err != nil {
		return err
	}
	return m.run(stream, call, pieces)
}

// checkAddresses looks for what would make a stray access, which ruins the
// context for the whole process.
func checkAddresses(call *gpukernel.Job, pieces []format.Piece) error {
	values := 0
	for _, p := range pieces {
		values += p.Rows * p.Cols
	}
	source, scratch := call.Values, false
	if call.Sum.Terms > 0 {
		source, scratch = call.Summands, gpukernel.ScratchBytes(call.Spec, call.Sum.Spec, values) > 0
	}
	switch terms := max(call.Terms, call.Sum.Terms); {
	case call.DType > format.Float16:
		return fmt.Errorf("the tensor's type is unknown: %v", call.DType)
	case values > 0 && (call.Bytes == 0 || source == 0 || scratch && call.Scratch == 0):
		return errors.New("a device address is 0")
	case call.Values%uintptr(call.DType.Size()) != 0:
		return fmt.Errorf("the tensor's address %#x is not aligned for %v", call.Values, call.DType)
	case call.Residual%4 != 0:
		return fmt.Errorf("the residual's address %#x is not aligned for float32", call.Residual)
	case scratch && call.Scratch%4 != 0:
		return fmt.Errorf("the scratch address %#x is not aligned for float32", call.Scratch)
	case terms > math.MaxInt32:
		return fmt.Errorf("%d terms are more than a GPU adds, %d", terms, math.MaxInt32)
	}
	return nil
}
