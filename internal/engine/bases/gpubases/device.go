// Package gpubases runs the ops of the codec delta on a GPU, with bases in its memory or in pinned host memory.
package gpubases

import (
	"cmp"
	"encoding/binary"
	"errors"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpucodec"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/engine/bases"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// Device serves one cache, and one call at a time.
type Device struct {
	kernels *gpucodec.Device
	context *driver.Context
	// staging is nil if the bases lie on the GPU.
	staging *staging
	// own is a stream for setting memory up, and ended follows the latest call, whatever its stream.
	own     driver.Stream
	ended   driver.Event
	verdict uintptr
}

// Open loads the kernels. The bases lie in pinned host memory unless onGPU is set.
func Open(kernels *gpucodec.Device, onGPU bool) (_ *Device, err error) {
	if err := kernels.PrepareDelta(); err != nil {
		return nil, err
	}
	d := &Device{kernels: kernels, context: kernels.Context()}
	if d.own, err = d.context.NewStream(); err != nil {
		return nil, err
	}
	if d.ended, err = d.context.NewEvent(); err != nil {
		return nil, err
	}
	if d.verdict, err = d.zeros(gpukernel.DeltaVerdictBytes); err == nil && !onGPU {
		d.staging, err = newStaging(d.context)
	}
	return d, err
}

// Close frees all but the bases, which the cache frees first.
func (d *Device) Close() error {
	c := d.context
	return errors.Join(d.settle(), d.staging.close(), c.Free(d.verdict), c.DestroyEvent(d.ended), c.DestroyStream(d.own))
}

// settle waits for all work on the bases.
func (d *Device) settle() error {
	return cmp.Or(d.context.SynchronizeEvent(d.ended), d.staging.settle())
}

// zeros returns zeroed device memory.
func (d *Device) zeros(bytes int) (uintptr, error) {
	address, err := d.context.Alloc(bytes)
	if err != nil {
		return 0, err
	}
	first := make([]byte, min(bytes, 64<<10))
	err = d.context.Upload(d.own, address, first)
	for done := len(first); done < bytes && err == nil; done *= 2 {
		err = d.context.Copy(d.own, address+uintptr(done), address, min(done, bytes-done))
	}
	if err = cmp.Or(err, d.context.Synchronize(d.own)); err != nil {
		return 0, errors.Join(err, d.context.Free(address))
	}
	return address, nil
}

// Allocate returns a zeroed block of bases for calls on such shards, and makes sure that those can be staged.
func (d *Device) Allocate(shards *plan.Shards, t format.DType, bytes int) (bases.Block, error) {
	// A free can fail only if the GPU has, which the next call reports.
	if d.staging == nil {
		address, err := d.zeros(bytes)
		return bases.Block{Address: address, Free: func() { _, _ = d.settle(), d.context.Free(address) }}, err
	}
	if err := d.staging.reserve(shards, t); err != nil {
		return bases.Block{}, err
	}
	memory, err := d.context.AllocHost(bytes)
	clear(memory)
	return bases.Block{Address: raw.Address(memory), Free: func() { _, _ = d.settle(), d.context.FreeHost(memory) }}, err
}

// Call is what one call's ops work on.
type Call struct {
	Lease  *bases.Lease
	Stream driver.Stream
	// Areas are the addresses of the workspace, the source and the destination.
	Areas [3]uintptr
	// Asserts is set if a message that does not decode may end the process's use of the
	// GPU. If not, the host waits in each op that Checks, which returns the error.
	Asserts bool
}

// Run enqueues an op.
func (d *Device) Run(op *plan.Op, call *Call) error {
	work := op.Changes
	if work.Begins {
		if err := d.begin(work, call, call.Areas[plan.InWorkspace]+uintptr(op.Scratch.At)); err != nil {
			return err
		}
	}
	if work.Ends && (work.Own != nil || len(work.Arrivals) > 0) {
		if err := d.end(work, call); err != nil {
			return err
		}
	}
	var copies []gpukernel.Copy
	for _, c := range work.Copies {
		if to, from := call.at(c.To), call.at(c.From); to != from {
			copies = append(copies, gpukernel.Copy{To: uint64(to), From: uint64(from), Bytes: uint64(c.Bytes)})
		}
	}
	return d.kernels.Copy(uintptr(call.Stream), copies)
}

func (c *Call) at(p plan.Place) uintptr { return c.Areas[p.Area] + uintptr(p.At) }

func (d *Device) begin(work *plan.Changes, call *Call, scratch uintptr) error {
	if work.Chunk == 0 {
		if err := d.context.StreamWait(call.Stream, d.ended); err != nil {
			return err
		}
	}
	err := d.staging.fetch(work, call)
	for i := 0; i < len(work.Encodes) && err == nil; i++ {
		part := &work.Encodes[i]
		message := call.message(part, part.Message)
		if message.Base, err = d.staging.ownBase(part, call); err == nil {
			err = d.kernels.EncodeDelta(uintptr(call.Stream), call.Lease.DType, message, scratch)
		}
	}
	return err
}

func (d *Device) end(work *plan.Changes, call *Call) error {
	if len(call.Lease.Lengths.Arrivals) < len(work.Arrivals) {
		return errors.New("the link has not said how long the messages are")
	}
	if work.Own != nil {
		call.Lease.Count(work.Own, call.Lease.Lengths.Sent)
	}
	if len(work.Arrivals) > 0 {
		if err := d.decode(work, call); err != nil {
			return err
		}
	}
	err := cmp.Or(d.context.Record(call.Stream, d.ended), d.staging.writeBack(work, call, d.ended))
	if err != nil || !work.Checks || len(work.Arrivals) == 0 {
		return err
	}
	return d.check(call)
}

func (d *Device) decode(work *plan.Changes, call *Call) error {
	if err := d.staging.awaitArrivals(work, call); err != nil {
		return err
	}
	list := make([]gpukernel.DeltaMessage, len(work.Arrivals))
	for i := range list {
		list[i] = call.message(&work.Arrivals[i], call.Lease.Arrival(work, i))
		list[i].Base = d.staging.arrivalBase(work, i, call)
	}
	return d.kernels.DecodeDelta(uintptr(call.Stream), call.Lease.DType, list, d.verdict)
}

// check fails if any decode so far has refused its message.
func (d *Device) check(call *Call) error {
	if call.Asserts {
		return d.kernels.AssertDelta(uintptr(call.Stream), d.verdict)
	}
	word := make([]byte, 4)
	if err := cmp.Or(d.context.Download(call.Stream, word, d.verdict), d.context.Synchronize(call.Stream)); err != nil {
		return err
	}
	if rank, err := gpukernel.DeltaVerdict(binary.LittleEndian.Uint32(word)); err != nil {
		return &bases.DecodeError{Rank: rank, Cause: err}
	}
	return nil
}

// message describes a part to the kernels, but for the address of its base.
func (c *Call) message(part *plan.Change, room plan.Span) gpukernel.DeltaMessage {
	_, based := c.Lease.Base(part)
	return gpukernel.DeltaMessage{
		Values: c.at(part.Values), Bytes: c.at(plan.Place{At: room.At}),
		Count: part.Count, Based: based, Room: room.Bytes, Rank: part.Rank,
	}
}
