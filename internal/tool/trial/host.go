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

func (h Host) prepare(t Tensors, l all2all.Layout, opts []all2all.Option) (stepper, error) {
	pooled, err := h.Group.Pooled(l, opts...)
	return hostSteps{pooled, t}, err
}

type hostSteps struct {
	pooled *all2all.Pooled
	t      Tensors
}

func (h hostSteps) forward(ctx context.Context) error {
	return h.pooled.Forward(ctx, h.t.Out, h.t.Columns)
}

func (h hostSteps) backward(ctx context.Context) error {
	return h.pooled.Backward(ctx, h.t.Grads, h.t.Rows)
}

func (hostSteps) finish() error { return nil }
