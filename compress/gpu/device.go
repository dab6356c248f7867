// Package gpu runs the codecs of package compress on NVIDIA and AMD device
// buffers, with the same bytes and values as on the CPU.
//
// The kernels are embedded and the driver is loaded by Open, so neither
// building nor running needs a toolkit or cgo. Encode and Decode only enqueue
// work on the caller's stream, in the device's primary context, and can be
// captured in a graph.
package gpu

import (
	"fmt"
	"runtime"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpucodec"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// Device is an open GPU. Its methods may be called from several goroutines at
// once, Close apart.
type Device gpucodec.Device

// Stream is a CUstream or hipStream_t. Zero is the default stream.
type Stream uintptr

// Buffer is bytes on the device, at any alignment.
type Buffer struct {
	Ptr uintptr
	Len int
}

// Tensor is a flat view of values on the device. Ptr is a multiple of their size.
type Tensor struct {
	Ptr   uintptr
	Len   int // in values
	DType compress.DType
}

// Open opens a visible device of the platform "cuda" or "hip". It loads the MX4
// kernels, and fails unless they give what the CPU gives on a short self-test.
func Open(platform string, index int) (*Device, error) {
	d, err := gpucodec.Open(platform, index)
	return (*Device)(d), err
}

func (d *Device) inner() *gpucodec.Device { return (*gpucodec.Device)(d) }

func (d *Device) context() *driver.Context { return d.inner().Context() }

// Prepare loads and self-tests the codec's kernels, which its first use does
// otherwise. The driver may wait for running kernels while it loads code, so
// prepare a codec before starting work that itself waits for this process.
func (d *Device) Prepare(c compress.Codec) error { return d.inner().Prepare(format.Spec(c)) }

// Close unloads the kernels, whose work must be done. Free buffers and destroy
// streams first.
func (d *Device) Close() error { return d.inner().Close() }

// Platform is "cuda" or "hip".
func (d *Device) Platform() string { return d.context().Platform }

// Index is the device's number among the visible ones.
func (d *Device) Index() int { return d.context().Index }

// Kernel names the platform and the device's architecture, such as "cuda sm_90".
func (d *Device) Kernel() string { return d.inner().Kernel() }

// Alloc returns size bytes of device memory, which hold anything.
func (d *Device) Alloc(size int) (Buffer, error) {
	if err := d.inner().Err(); err != nil {
		return Buffer{}, err
	}
	ptr, err := d.context().Alloc(size)
	if err != nil {
		return Buffer{}, err
	}
	return Buffer{ptr, size}, nil
}

// Free frees what Alloc returned. It may wait for the device.
func (d *Device) Free(b Buffer) error {
	return d.ifOpen(func() error { return d.context().Free(b.Ptr) })
}

// Upload copies src to dst, which is as long, after the stream's work. It waits for both.
func (d *Device) Upload(s Stream, dst Buffer, src []byte) error {
	return d.transfer(s, dst, src, func() error { return d.context().Upload(driver.Stream(s), dst.Ptr, src) })
}

// Download copies src to dst, which is as long, after the stream's work. It waits for both.
func (d *Device) Download(s Stream, dst []byte, src Buffer) error {
	return d.transfer(s, src, dst, func() error { return d.context().Download(driver.Stream(s), dst, src.Ptr) })
}

func (d *Device) transfer(s Stream, device Buffer, host []byte, enqueue func() error) error {
	if device.Len != len(host) {
		return fmt.Errorf("the device buffer has %d bytes, but the host buffer has %d", device.Len, len(host))
	}
	if err := d.ifOpen(enqueue); err != nil {
		return err
	}
	defer runtime.KeepAlive(host)
	return d.Synchronize(s)
}

// NewStream returns a stream that does not synchronize with the default one.
func (d *Device) NewStream() (Stream, error) {
	if err := d.inner().Err(); err != nil {
		return 0, err
	}
	s, err := d.context().NewStream()
	return Stream(s), err
}

// DestroyStream destroys what NewStream returned, once its work is done.
func (d *Device) DestroyStream(s Stream) error {
	return d.ifOpen(func() error { return d.context().DestroyStream(driver.Stream(s)) })
}

// Synchronize waits for the stream's work, and reports a kernel's failure.
func (d *Device) Synchronize(s Stream) error {
	return d.ifOpen(func() error { return d.context().Synchronize(driver.Stream(s)) })
}

func (d *Device) ifOpen(f func() error) error {
	if err := d.inner().Err(); err != nil {
		return err
	}
	return f()
}
