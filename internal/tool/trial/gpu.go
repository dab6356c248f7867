package trial

import (
	"context"
	"errors"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/all2all/device"
	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/engine/ongpu"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// GPU is the site of a device's memory.
type GPU struct {
	Group  *device.Group
	Device *gpu.Device
}

type gpuSteps struct {
	GPU
	pooled *device.Pooled
	host   [4][]float32
	memory [4]gpu.Buffer
}

// The order of gpuSteps' arrays.
const (
	columns = iota
	rows
	out
	grads
)

// stream is the default one: a trial is alone on its device.
const stream gpu.Stream = 0

// Engine implements Site.
func (g GPU) Engine() exchange.Engine { return (*ongpu.Group)(g.Group).Engine(stream) }

func (g GPU) prepare(t Tensors, l all2all.Layout, opts []all2all.Option) (stepper, error) {
	pooled, err := g.Group.Pooled(l, opts...)
	if err != nil {
		return nil, err
	}
	s := &gpuSteps{GPU: g, pooled: pooled, host: [4][]float32{t.Columns, t.Rows, t.Out, t.Grads}}
	for i, values := range s.host {
		if s.memory[i], err = g.Device.Alloc(4 * len(values)); err == nil {
			err = g.Device.Upload(stream, s.memory[i], raw.Bytes(values))
		}
		if err != nil {
			return nil, errors.Join(err, s.free())
		}
	}
	return s, g.Device.Synchronize(stream)
}

func (s *gpuSteps) tensor(i int) gpu.Tensor {
	return gpu.Tensor{Ptr: s.memory[i].Ptr, Len: len(s.host[i])}
}

func (s *gpuSteps) forward(ctx context.Context) error {
	if err := s.pooled.Forward(ctx, stream, s.tensor(out), s.tensor(columns)); err != nil {
		return err
	}
	return s.Group.Wait(ctx)
}

func (s *gpuSteps) backward(ctx context.Context) error {
	if err := s.pooled.Backward(ctx, stream, s.tensor(grads), s.tensor(rows)); err != nil {
		return err
	}
	return s.Group.Wait(ctx)
}

func (s *gpuSteps) finish() error {
	return errors.Join(
		s.Device.Download(stream, raw.Bytes(s.host[out]), s.memory[out]),
		s.Device.Download(stream, raw.Bytes(s.host[grads]), s.memory[grads]),
		s.Device.Synchronize(stream), s.free())
}

func (s *gpuSteps) free() (err error) {
	for _, buffer := range s.memory {
		err = errors.Join(err, s.Device.Free(buffer))
	}
	return err
}
