package exchange

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/mxcomm/mxcomm/compress"
)

// Pooled is the pooled all-to-all of one layout.
type Pooled struct {
	g                 *Group
	shape             string
	forward, backward direction
}

type direction struct {
	name, codec string
	mean        bool
	src, dst    blocks
	// op waits for its first use, because choosing a codec may need a call.
	op *Op
}

// blocks is a matrix cut into one piece a rank.
type blocks struct {
	pieces []compress.Piece
	values int
}

// Pooled checks a layout. It makes no call.
func (g *Group) Pooled(batch, dims []int, s Settings) (*Pooled, error) {
	s.Codec, s.BackwardCodec = cmp.Or(s.Codec, ForwardCodec), cmp.Or(s.BackwardCodec, BackwardCodec)
	rows, batchErr := total("Batch", batch, g.size, 1)
	cols, dimsErr := total("Dims", dims, g.size, rows)
	err := cmp.Or(batchErr, dimsErr, CheckName(s.Codec), CheckName(s.BackwardCodec))
	if s.Feedback != nil {
		err = errors.New("it takes no error feedback, as a row holds another sample each step")
	}
	if err != nil {
		return nil, fmt.Errorf("pooled all-to-all: %w", err)
	}
	width, height := dims[g.rank], batch[g.rank]
	// This rank's [sum(batch), dims[rank]] is cut into blocks of rows, and its
	// [batch[rank], sum(dims)] into blocks of columns.
	owned := blocks{make([]compress.Piece, g.size), rows * width}
	joined := blocks{make([]compress.Piece, g.size), height * cols}
	row, col := 0, 0
	for peer := range g.size {
		owned.pieces[peer] = compress.Piece{Offset: row * width, Rows: batch[peer], Cols: width, Stride: width}
		joined.pieces[peer] = compress.Piece{Offset: col, Rows: height, Cols: dims[peer], Stride: cols}
		row, col = row+batch[peer], col+dims[peer]
	}
	return &Pooled{
		g: g, shape: fmt.Sprintf("batch %v, dims %v", batch, dims),
		forward:  direction{name: "pooled forward", codec: s.Codec, src: owned, dst: joined},
		backward: direction{name: "pooled backward", codec: s.BackwardCodec, mean: s.Mean, src: joined, dst: owned},
	}, nil
}

// Forward turns this rank's columns of every row into its rows of every column.
func (p *Pooled) Forward(ctx context.Context, e Engine, dst, src Buffer) error {
	return p.move(ctx, e, &p.forward, dst, src)
}

// Backward is the reverse of Forward.
func (p *Pooled) Backward(ctx context.Context, e Engine, dst, src Buffer) error {
	return p.move(ctx, e, &p.backward, dst, src)
}

func (p *Pooled) move(ctx context.Context, e Engine, d *direction, dst, src Buffer) error {
	if d.op == nil {
		policy, err := p.g.Policy(ctx, e, d.codec)
		if err != nil {
			return err
		}
		d.op = p.g.describe(d.name, e, policy, d.mean, p.shape)
		p.g.connect(d.op, policy, d.src.pieces, d.dst.pieces)
		d.op.srcLen, d.op.dstLen = d.src.values, d.dst.values
	}
	return p.g.move(ctx, e, Transfer{Op: d.op, Dst: dst, Src: src})
}
