package trial

import (
	"context"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
)

// Host is the site of host memory.
type Host struct{ Group *all2all.Group }

// Engine implements Site.
func (Host) Engine() exchange.Engine { return exchange.Host{} }

func (h Host) prepare(t Tensors, s Spec, rank int) (stepper, error) {
	steps, opts := stepper{finish: func() error { return nil }}, s.options()
	if s.Collective == Pooled {
		pooled, err := h.Group.Pooled(s.Layout, opts...)
		steps.passes = []pass{
			func(ctx context.Context) error { return pooled.Forward(ctx, t.Out, t.Columns) },
			func(ctx context.Context) error { return pooled.Backward(ctx, t.Grads, t.Rows) },
		}
		return steps, err
	}
	call := map[Collective]func(context.Context, []float32, []float32, ...all2all.Option) error{
		AllReduce: h.Group.AllReduce, ReduceScatter: h.Group.ReduceScatter, AllGather: h.Group.AllGather,
	}[s.Collective]
	dst, src := s.operands(rank)
	steps.passes = []pass{func(ctx context.Context) error { return call(ctx, dst.of(t.Out), src.of(t.Rows), opts...) }}
	return steps, nil
}
