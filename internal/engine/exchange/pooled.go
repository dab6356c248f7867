package exchange

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// Pooled is the pooled all-to-all of one layout.
type Pooled struct {
	g                 *Group
	batch, dims       []int
	forward, backward direction
}

type direction struct {
	name     string
	settings Settings
	src, dst plan.Layout
	// op waits for its first use, because choosing a codec may need a call.
	op *collective
}

// Pooled checks a layout. It makes no call.
func (g *Group) Pooled(batch, dims []int, s Settings) (*Pooled, error) {
	forward := Settings{Codec: cmp.Or(s.Codec, ForwardCodec)}
	backward := Settings{Codec: cmp.Or(s.BackwardCodec, BackwardCodec), Mean: s.Mean}
	rows, batchErr := plan.Total("Batch", batch, g.size, 1)
	_, dimsErr := plan.Total("Dims", dims, g.size, rows)
	err := cmp.Or(batchErr, dimsErr, plan.CheckName(forward.Codec), plan.CheckName(backward.Codec))
	if s.Feedback != nil {
		err = errors.New("it takes no error feedback, as a row holds another sample each step")
	}
	if err != nil {
		return nil, fmt.Errorf("pooled all-to-all: %w", err)
	}
	// This rank's [sum(batch), dims[rank]] is cut into blocks of rows, and its
	// [batch[rank], sum(dims)] into blocks of columns.
	owned, joined := plan.Rows(batch, 1, dims[g.rank]), plan.Columns(dims, batch[g.rank])
	return &Pooled{
		g: g, batch: slices.Clone(batch), dims: slices.Clone(dims),
		forward:  direction{name: "pooled forward", settings: forward, src: owned, dst: joined},
		backward: direction{name: "pooled backward", settings: backward, src: joined, dst: owned},
	}, nil
}

// Forward turns this rank's columns of every row into its rows of every column.
func (p *Pooled) Forward(ctx context.Context, e Engine, dst, src kernels.Buffer) error {
	return p.move(ctx, e, &p.forward, dst, src)
}

// Backward is the reverse of Forward.
func (p *Pooled) Backward(ctx context.Context, e Engine, dst, src kernels.Buffer) error {
	return p.move(ctx, e, &p.backward, dst, src)
}

func (p *Pooled) move(ctx context.Context, e Engine, d *direction, dst, src kernels.Buffer) error {
	if d.op == nil {
		c, signature, err := p.g.prepare(ctx, e, d.name, fmt.Sprintf("batch %v, dims %v", p.batch, p.dims), d.settings)
		if err != nil {
			return err
		}
		d.op = &collective{signature: signature, plan: plan.Pooled(c, d.src, d.dst, p.batch, p.dims)}
	}
	return p.g.execute(ctx, e, d.op, dst, src, d.settings)
}
