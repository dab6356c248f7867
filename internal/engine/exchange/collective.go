package exchange

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/engine/bases"
	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/transport"
)

// ForwardCodec is the default for activations, BackwardCodec for gradients.
const ForwardCodec, BackwardCodec = "mx4:8", "mx4:16"

var (
	errOverlap  = errors.New("the source and the destination overlap")
	errBackward = errors.New("WithBackwardCodec is for pooled exchanges; this call takes WithCodec")
)

// collective is a planned call, which fits any buffers of its lengths.
type collective struct {
	signature
	plan *plan.Plan
	// With inPlace set, the rank's own piece may be the same memory in both buffers.
	inPlace bool
	// bases serve one call of the codec delta.
	bases *bases.Lease
}

// prepare resolves a call's codec. It returns the planner's parameters, and the call's
// signature, which holds everything that decides its bytes and results.
func (g *Group) prepare(ctx context.Context, e Engine, name, shape string, s Settings) (plan.Params, signature, error) {
	if s.BackwardCodec != "" {
		return plan.Params{}, signature{}, g.Abort(name, errBackward)
	}
	policy, err := g.Policy(ctx, e, s.Codec)
	if err != nil {
		return plan.Params{}, signature{}, err
	}
	c := plan.Params{Rank: g.rank, Ranks: g.size, Domains: g.Domains(e.Route()), Policy: policy, Factor: 1, Feedback: s.Feedback != nil}
	e.Fit(&c)
	details := "codec " + policy.String()
	if s.Mean {
		c.Factor, details = 1/float32(g.size), details+", mean"
	}
	if route := e.Route(); route != "" {
		details += ", over " + route
	} else {
		c.Link = g.adaptRounds(c.Link)
	}
	return c, newSignature(name, details+", "+shape), nil
}

// execute makes a collective the group's next call, with the error feedback that s asks for.
func (g *Group) execute(ctx context.Context, e Engine, op *collective, dst, src kernels.Buffer, s Settings) error {
	return g.run(ctx, &op.signature, func(c *Call) error {
		if err := op.check(g.rank, dst, src); err != nil {
			return err
		}
		c.header.Balance = op.plan.Balance
		step := c.header.Seq*transport.MaxRanks + uint64(g.rank)
		m := &kernels.Memory{Dst: dst, Src: src, Bases: op.bases, Steps: [2]uint64{step, step + uint64(op.calls-1)*transport.MaxRanks}}
		if f := s.Feedback; f != nil {
			f.mu.Lock()
			defer f.mu.Unlock()
			if err := f.attach(s.Key, g, e, m); err != nil {
				return err
			}
		}
		if err := e.Run(c, op.plan, m); err != nil {
			return err
		}
		g.count(op, e, time.Since(c.start))
		return nil
	})
}

// check refuses buffers of the wrong size, and those in which decoding would
// overwrite values that are yet to be encoded.
func (op *collective) check(rank int, dst, src kernels.Buffer) error {
	if src.Len != op.plan.Send.Values {
		return fmt.Errorf("the source has %d values, and %s needs %d", src.Len, excerpt(op.text, 0), op.plan.Send.Values)
	}
	if dst.Len != op.plan.Recv.Values {
		return fmt.Errorf("the destination has %d values, and %s needs %d", dst.Len, excerpt(op.text, 0), op.plan.Recv.Values)
	}
	if !dst.Overlaps(src) {
		return nil
	}
	if op.inPlace && dst.DType == src.DType && dst.At(op.plan.Recv.Origin(rank)) == src.At(op.plan.Send.Origin(rank)) {
		return nil
	}
	return errOverlap
}

func (g *Group) count(op *collective, e Engine, took time.Duration) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.counts.Calls += int64(op.calls)
	g.counts.Time += took
	g.counts.Kernel, g.counts.Route = e.Kernel(), e.Route()
	g.counts.RawBytes += 4 * int64(op.plan.Values)
	g.counts.EncodedBytes += int64(op.plan.Bytes)
	g.counts.BetweenBytes += int64(op.plan.Between)
	g.counts.StockBetweenBytes += 4 * int64(op.plan.StockBetween)
	if op.bases != nil {
		g.counts.EncodedBytes += int64(op.bases.Bytes)
		g.counts.BetweenBytes += int64(op.bases.Between)
		g.counts.UncachedBytes += int64(op.bases.Uncached)
		g.counts.Kernel = delta.Kernel()
	}
}
