package device

import (
	"context"
	"errors"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// engine is the exchange.Engine of one stream.
type engine struct {
	g      *Group
	stream gpu.Stream
}

func (e engine) Route() string                  { return e.g.route.name() }
func (e engine) Kernel() string                 { return e.g.device.Kernel() }
func (e engine) Wait(ctx context.Context) error { return e.g.Wait(ctx) }

// Device lets the codec auto find this rank's GPU in the topology.
func (e engine) Device() *gpu.Device { return e.g.device }

func (e engine) Move(c *exchange.Call, t exchange.Transfer) error {
	g, stream := e.g, driver.Stream(e.stream)
	return g.using(func() error {
		if err := g.context.StreamWait(stream, g.last); err != nil {
			return err
		}
		err := g.route.move(c, work{Transfer: t, device: g.device, stream: e.stream, step: c.Step()})
		return errors.Join(err, g.context.Record(stream, g.last))
	})
}

func (e engine) Scratch(values int) (b exchange.Buffer, err error) {
	err = e.g.using(func() error {
		err := e.g.scratch.grow(e.g.context, 4*values)
		b = exchange.Buffer{Addr: e.g.scratch.addr, Len: values}
		return err
	})
	return b, err
}

// work is a transfer on a stream.
type work struct {
	exchange.Transfer
	device *gpu.Device
	stream gpu.Stream
	step   uint64
}

func (w work) encode(c compress.Codec, dst gpu.Buffer, pieces []compress.Piece) error {
	o := gpu.EncodeOptions{Step: w.step, Residual: w.Residual.Addr, ResidualFactor: w.ResidualFactor}
	return w.device.Encode(w.stream, c, dst, tensor(w.Src), pieces, o)
}

func (w work) decode(c compress.Codec, src gpu.Buffer, pieces []compress.Piece, o compress.DecodeOptions) error {
	return w.device.Decode(w.stream, c, tensor(w.Dst), src, pieces, o)
}

func tensor(b exchange.Buffer) gpu.Tensor { return gpu.Tensor{Ptr: b.Addr, Len: b.Len, DType: b.DType} }

func buffer(t gpu.Tensor) exchange.Buffer {
	return exchange.Buffer{Addr: t.Ptr, Len: t.Len, DType: t.DType}
}

// block is device memory that grows when asked, and then loses its contents.
type block struct {
	addr  uintptr
	bytes int
}

func (b *block) grow(c *driver.Context, bytes int) error {
	if bytes <= b.bytes {
		return nil
	}
	if err := b.free(c); err != nil {
		return err
	}
	addr, err := c.Alloc(bytes)
	if err == nil {
		*b = block{addr, bytes}
	}
	return err
}

// free waits for the work on the device that may still use the memory.
func (b *block) free(c *driver.Context) error {
	addr := b.addr
	*b = block{}
	return c.Free(addr)
}
