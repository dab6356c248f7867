package ongpu

import (
	"context"
	"errors"
	"fmt"
	"math/bits"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpucodec"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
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

func (e engine) Fit(c *plan.Params) { c.Link, c.Scratch = e.g.route.link(), gpukernel.ScratchBytes }

func (e engine) Run(c *exchange.Call, p *plan.Plan, m *kernels.Memory) error {
	g, stream := e.g, driver.Stream(e.stream)
	return g.whileOpen(func() error {
		capturing, err := g.calls.Follow(stream)
		if err != nil {
			return err
		}
		if capturing && !g.route.capturable() {
			return errors.New("a graph can capture only calls through peer memory, in a group that is one domain")
		}
		if err := g.prepare(p, m); err != nil {
			return err
		}
		g.workspace.captured = g.workspace.captured || capturing
		return errors.Join(g.route.run(c, p, work{g, m, stream}), g.calls.Extend(stream, capturing))
	})
}

// prepare checks the tensors, loads the plan's kernels and enlarges the workspace. The last two
// may wait for running kernels, so they must precede any transfer that waits for another rank.
func (g *Group) prepare(p *plan.Plan, m *kernels.Memory) error {
	for _, b := range []kernels.Buffer{m.Dst, m.Src} {
		if b.DType > format.Float16 {
			return fmt.Errorf("a tensor's type is unknown: %v", b.DType)
		}
		if b.Len > 0 && (b.Addr == 0 || b.Addr%uintptr(b.DType.Size()) != 0) {
			return fmt.Errorf("%#x is not the address of a tensor of %v", b.Addr, b.DType)
		}
	}
	for _, step := range p.Steps {
		for i := range step.Ops {
			op := &step.Ops[i]
			if err := errors.Join(g.device.Prepare(compress.Codec(op.Codec)), g.device.Prepare(compress.Codec(op.Sum.Spec))); err != nil {
				return err
			}
		}
	}
	return g.workspace.grow(g.context, workspaceBytes(p))
}

// workspaceBytes rounds a workspace up, so that calls of changing size seldom enlarge it.
func workspaceBytes(p *plan.Plan) int {
	const least = 1 << 20
	grain := max(least, 1<<bits.Len(uint(p.Workspace))/8)
	return (p.Workspace + grain - 1) / grain * grain
}

func (e engine) Scratch(values int) (b kernels.Buffer, err error) {
	err = e.g.whileOpen(func() error {
		err := e.g.scratch.grow(e.g.context, 4*values)
		b = kernels.Buffer{Addr: e.g.scratch.addr, Len: values}
		return err
	})
	return b, err
}

// work is a call's memory on a stream. It runs a plan's ops, and a route moves its rounds.
type work struct {
	*Group
	memory *kernels.Memory
	stream driver.Stream
}

func (w work) Run(op *plan.Op) error {
	return w.memory.OnGPU(op, (*gpucodec.Device)(w.device), uintptr(w.stream), w.workspace.addr)
}

// block is device memory that grows when asked, and then loses its contents.
type block struct {
	addr  uintptr
	bytes int
	// captured is set once a graph holds addr. Growing then moves that memory to outgrown, and does not free it.
	captured bool
	outgrown []uintptr
}

func (b *block) grow(c *driver.Context, bytes int) error {
	if bytes <= b.bytes {
		return nil
	}
	old := b.addr
	if b.captured {
		b.outgrown, old = append(b.outgrown, old), 0
	}
	b.addr, b.bytes, b.captured = 0, 0, false
	return c.BesideCapture(func() (err error) {
		if err := c.Free(old); err != nil {
			return err
		}
		if b.addr, err = c.Alloc(bytes); err == nil {
			b.bytes = bytes
		}
		return err
	})
}

// free waits for the work on the device that may still use the memory.
func (b *block) free(c *driver.Context) (err error) {
	for _, addr := range append(b.outgrown, b.addr) {
		err = errors.Join(err, c.Free(addr))
	}
	*b = block{}
	return err
}
