// Package gpubases runs the ops of the codec delta on a GPU, with bases in its memory or in pinned host memory.
package gpubases

import (
	"cmp"
	"encoding/binary"
	"errors"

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

// Allocate returns a zeroed block of bases for calls of a plan, and makes sure that those can be staged.
func (d *Device) Allocate(p *plan.Plan, valueBytes, bytes int) (bases.Block, error) {
	// A free can fail only if the GPU has, which the next call reports.
	if d.staging == nil {
		address, err := d.zeros(bytes)
		return bases.Block{Address: address, Free: func() { _, _ = d.settle(), d.context.Free(address) }}, err
	}
	if err := d.staging.reserve(p.Changes, valueBytes); err != nil {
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
	// GPU. If not, the host waits for each decode, and the op returns the error.
	Asserts bool
}

// Run enqueues an op.
func (d *Device) Run(op *plan.Op, call *Call) error {
	work := op.Changes
	if work.Begins {
		return d.begin(work, call, call.Areas[plan.InWorkspace]+uintptr(op.Scratch.At))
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
	if err := d.staging.fetch(work, call); err != nil || work.Own == nil {
		return err
	}
	return d.kernels.EncodeDelta(uintptr(call.Stream), call.Lease.DType, d.message(work, work.Own, work.Own.Message, call), scratch)
}

func (d *Device) end(work *plan.Changes, call *Call) error {
	if len(call.Lease.Lengths.Arrivals) < len(work.Arrivals) {
		return errors.New("the link has not said how long the messages are")
	}
	if work.Own != nil {
		call.Lease.Count(work.Own, call.Lease.Lengths.Sent)
	}
	err := d.staging.await(work, call)
	if err == nil && len(work.Arrivals) > 0 {
		err = d.decode(work, call)
	}
	if err != nil {
		return err
	}
	return cmp.Or(d.context.Record(call.Stream, d.ended), d.staging.writeBack(work, call, d.ended))
}

func (d *Device) decode(work *plan.Changes, call *Call) error {
	stream, list := uintptr(call.Stream), make([]gpukernel.DeltaMessage, len(work.Arrivals))
	for i := range list {
		list[i] = d.message(work, &work.Arrivals[i], call.Lease.Arrival(work, i), call)
	}
	if err := d.kernels.DecodeDelta(stream, call.Lease.DType, list, d.verdict); err != nil {
		return err
	}
	if call.Asserts {
		return d.kernels.AssertDelta(stream, d.verdict)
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

func (d *Device) message(work *plan.Changes, part *plan.Change, room plan.Span, call *Call) gpukernel.DeltaMessage {
	base, based := call.Lease.Base(part)
	if d.staging != nil && based > 0 {
		base = d.staging.place(work, part, call)
	}
	return gpukernel.DeltaMessage{
		Values: call.at(part.Values), Base: base, Bytes: call.at(plan.Place{At: room.At}),
		Count: part.Count, Based: based, Room: room.Bytes, Rank: part.Rank,
	}
}
