package exchange

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// ReduceScatter leaves in dst the sum over ranks of this rank's part of src.
func (g *Group) ReduceScatter(ctx context.Context, e Engine, dst, src kernels.Buffer, s Settings) error {
	values := dst.Len * g.size
	return g.reduce(ctx, e, "reduce-scatter", values, dst, src, s, func(c plan.Params, op *collective) {
		op.plan = plan.ReduceScatter(c, g.equalShards(dst.Len), nil)
	})
}

// AllGather fills dst with every rank's src.
func (g *Group) AllGather(ctx context.Context, e Engine, dst, src kernels.Buffer, s Settings) error {
	const name = "all-gather"
	values := src.Len * g.size
	if plan.IsDelta(s.Codec) {
		return g.sendChanges(ctx, e, name, fmt.Sprintf("%d values", values), dst, src, s,
			func(c plan.Params) *plan.Plan { return plan.GatherChanges(c, src.Len) })
	}
	return g.reduce(ctx, e, name, values, dst, src, s, func(c plan.Params, op *collective) {
		op.plan = plan.AllGather(c, g.equalShards(src.Len), nil)
	})
}

// AllReduce leaves in dst the sum of all ranks' src.
func (g *Group) AllReduce(ctx context.Context, e Engine, dst, src kernels.Buffer, s Settings) error {
	const name = "all-reduce"
	if dst.Len != src.Len {
		return g.Abort(name, fmt.Errorf("the source has %d values and the destination %d", src.Len, dst.Len))
	}
	return g.reduce(ctx, e, name, src.Len, dst, src, s, func(c plan.Params, op *collective) {
		op.plan = plan.AllReduce(c, src.Len)
		op.calls = 2
	})
}

func (g *Group) equalShards(values int) plan.Layout {
	return plan.Runs(slices.Repeat([]int{values}, g.size))
}

// reduce runs a collective on a sharded tensor of so many values. makePlan gives it its plan.
func (g *Group) reduce(ctx context.Context, e Engine, name string, values int, dst, src kernels.Buffer, s Settings,
	makePlan func(plan.Params, *collective)) error {
	s.Codec = cmp.Or(s.Codec, BackwardCodec)
	shape := fmt.Sprintf("%d values", values)
	if domains := g.Domains(e.Route()); domains != nil {
		shape += ", " + domains.String()
	}
	c, signature, err := g.prepare(ctx, e, name, shape, s)
	if err != nil {
		return err
	}
	c.Source, c.Target = src.DType, dst.DType
	op := &collective{signature: signature, inPlace: true}
	makePlan(c, op)
	return g.execute(ctx, e, op, dst, src, s)
}
