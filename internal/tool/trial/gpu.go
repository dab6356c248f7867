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

func (g GPU) prepare(t Tensors, spec Spec, rank int) (stepper, error) {
	s := &gpuSteps{GPU: g, host: [4][]float32{t.Columns, t.Rows, t.Out, t.Grads}}
	passes, err := s.passes(spec, rank)
	if err != nil {
		return stepper{}, err
	}
	for i, values := range s.host {
		if s.memory[i], err = g.Device.Alloc(4 * len(values)); err == nil {
			err = g.Device.Upload(stream, s.memory[i], raw.Bytes(values))
		}
		if err != nil {
			return stepper{}, errors.Join(err, s.free())
		}
	}
	return stepper{passes, s.finish}, g.Device.Synchronize(stream)
}

func (s *gpuSteps) passes(spec Spec, rank int) ([]pass, error) {
	opts := spec.options()
	if spec.Collective == Pooled {
		pooled, err := s.Group.Pooled(spec.Layout, opts...)
		return []pass{
			s.awaited(func(ctx context.Context) error { return pooled.Forward(ctx, stream, s.tensor(out), s.tensor(columns)) }),
			s.awaited(func(ctx context.Context) error { return pooled.Backward(ctx, stream, s.tensor(grads), s.tensor(rows)) }),
		}, err
	}
	call := map[Collective]func(context.Context, gpu.Stream, gpu.Tensor, gpu.Tensor, ...all2all.Option) error{
		AllReduce: s.Group.AllReduce, ReduceScatter: s.Group.ReduceScatter, AllGather: s.Group.AllGather,
	}[spec.Collective]
	dst, src := spec.operands(rank)
	return []pass{s.awaited(func(ctx context.Context) error {
		return call(ctx, stream, s.part(out, dst), s.part(rows, src), opts...)
	})}, nil
}

func (s *gpuSteps) awaited(enqueue pass) pass {
	return func(ctx context.Context) error {
		if err := enqueue(ctx); err != nil {
			return err
		}
		return s.Group.Wait(ctx)
	}
}

func (s *gpuSteps) tensor(i int) gpu.Tensor { return s.part(i, span{0, len(s.host[i])}) }

func (s *gpuSteps) part(i int, values span) gpu.Tensor {
	return gpu.Tensor{Ptr: s.memory[i].Ptr + uintptr(4*values.start), Len: values.len}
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
