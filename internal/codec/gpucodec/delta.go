package gpucodec

import (
	"errors"
	"fmt"

	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
)

// The calls in this file are like Run: once prepared, they allocate nothing and do
// not wait, and after an error in their arguments nothing has been enqueued.

// PrepareDelta loads and self-tests the kernels of the codec delta, which their first use does otherwise.
func (d *Device) PrepareDelta() error {
	_, err := d.module(gpukernel.Delta)
	return err
}

// EncodeDelta enqueues what delta.Encode does, so it also updates the base. The message has room for
// delta.Bound, and no byte beyond its length is written. Scratch is DeltaScratchBytes, aligned to 16.
func (d *Device) EncodeDelta(stream uintptr, t format.DType, m gpukernel.DeltaMessage, scratch uintptr) error {
	if err := checkDeltaMessage(t, m); err != nil {
		return err
	}
	if m.Count > 0 {
		if err := checkAligned("scratch", scratch, 16); err != nil {
			return err
		}
	}
	kernels, err := d.module(gpukernel.Delta)
	if err != nil {
		return err
	}
	return gpukernel.EncodeDelta(kernels, stream, t, m, scratch, d.context.Multiprocessors)
}

// DecodeDelta enqueues what delta.Decode does, for each message and in no order. A refusal
// goes to the verdict, which keeps that of the greatest rank until the caller zeroes it.
func (d *Device) DecodeDelta(stream uintptr, t format.DType, list []gpukernel.DeltaMessage, verdict uintptr) error {
	for i, m := range list {
		err := checkDeltaMessage(t, m)
		if m.Room < 0 || m.Rank < 0 || m.Rank > gpukernel.MaxDeltaRank {
			err = fmt.Errorf("its room of %d bytes or its rank %d is out of range", m.Room, m.Rank)
		}
		if err != nil {
			return fmt.Errorf("message %d: %w", i, err)
		}
	}
	if err := checkAligned("verdict", verdict, 4); err != nil {
		return err
	}
	kernels, err := d.module(gpukernel.Delta)
	if err != nil {
		return err
	}
	return gpukernel.DecodeDelta(kernels, stream, t, list, verdict)
}

// AssertDelta enqueues a kernel that does nothing unless the verdict refuses a message. Then it
// fails, so that no later kernel uses the values, and the device is lost to the whole process.
// NVIDIA's driver prints the rank and the cause. On AMD the kernel can only trap.
func (d *Device) AssertDelta(stream, verdict uintptr) error {
	if err := checkAligned("verdict", verdict, 4); err != nil {
		return err
	}
	kernels, err := d.module(gpukernel.Delta)
	if err != nil {
		return err
	}
	return gpukernel.AssertDelta(kernels, stream, verdict)
}

// Copy enqueues bit-exact copies at any alignment, in no order. None may write what any reads.
func (d *Device) Copy(stream uintptr, list []gpukernel.Copy) error {
	for i, c := range list {
		if c.Bytes > 0 && (c.To == 0 || c.From == 0) {
			return fmt.Errorf("copy %d: a device address is 0", i)
		}
	}
	kernels, err := d.module(gpukernel.Delta)
	if err != nil {
		return err
	}
	return gpukernel.RunCopies(kernels, stream, list)
}

// checkDeltaMessage looks for what would make a stray access, as checkAddresses does.
func checkDeltaMessage(t format.DType, m gpukernel.DeltaMessage) (err error) {
	switch {
	case t > format.Float16:
		return fmt.Errorf("the tensor's type is unknown: %v", t)
	case m.Count < 0 || m.Count > delta.MaxValues:
		return fmt.Errorf("a message has 0 to %d values, not %d", delta.MaxValues, m.Count)
	case m.Based < 0 || m.Based > m.Count || m.Based < m.Count && m.Based%delta.TileValues != 0:
		return fmt.Errorf("a base of %d values is neither all %d nor whole tiles of them", m.Based, m.Count)
	}
	if m.Count > 0 {
		err = checkAligned("tensor", m.Values, t.Size())
	}
	if m.Based > 0 {
		err = errors.Join(err, checkAligned("base", m.Base, 16))
	}
	return errors.Join(err, checkAligned("message", m.Bytes, 16))
}

func checkAligned(name string, address uintptr, bytes int) error {
	if address == 0 {
		return fmt.Errorf("the %s's device address is 0", name)
	}
	if address%uintptr(bytes) != 0 {
		return fmt.Errorf("the %s's address %#x is not aligned to %d bytes", name, address, bytes)
	}
	return nil
}
