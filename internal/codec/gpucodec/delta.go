package gpucodec

import (
	"errors"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
)

// PrepareDelta loads and self-tests the kernels of the codec delta, which their first use does otherwise.
func (d *Device) PrepareDelta() error { return errors.New("the codec delta has no GPU kernels yet") }

// EncodeDelta enqueues what delta.Encode does, so it also updates the base.
func (d *Device) EncodeDelta(stream uintptr, t format.DType, m gpukernel.DeltaMessage, scratch uintptr) error {
	return d.PrepareDelta()
}

// DecodeDelta enqueues what delta.Decode does, for each message.
func (d *Device) DecodeDelta(stream uintptr, t format.DType, list []gpukernel.DeltaMessage, verdict uintptr) error {
	return d.PrepareDelta()
}

// AssertDelta enqueues a kernel that ends the stream if the verdict refuses a message.
func (d *Device) AssertDelta(stream, verdict uintptr) error { return d.PrepareDelta() }

// Copy enqueues bit-exact copies at any alignment.
func (d *Device) Copy(stream uintptr, list []gpukernel.Copy) error { return d.PrepareDelta() }
