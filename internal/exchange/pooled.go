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
	g        *Group
	settings Settings
	shape    string
	// owned cuts this rank's [sum(batch), dims[rank]] into blocks of rows, and
	// joined cuts its [batch[rank], sum(dims)] into blocks of columns.
	owned, joined       []compress.Piece
	ownedLen, joinedLen int
	// The ops wait for their first use, because choosing a codec may need a call.
	forward, backward *Op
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
	p := &Pooled{
		g: g, settings: s, shape: fmt.Sprintf("batch %v, dims %v", batch, dims),
		owned: make([]compress.Piece, g.size), joined: make([]compress.Piece, g.size),
		ownedLen: rows * width, joinedLen: height * cols,
	}
	row, col := 0, 0
	for peer := range g.size {
		p.owned[peer] = compress.Piece{Offset: row * width, Rows: batch[peer], Cols: width, Stride: width}
		p.joined[peer] = compress.Piece{Offset: col, Rows: height, Cols: dims[peer], Stride: cols}
		row, col = row+batch[peer], col+dims[peer]
	}
	return p, nil
}

// Forward turns this rank's columns of every row into its rows of every column.
func (p *Pooled) Forward(ctx context.Context, e Engine, dst, src Buffer) error {
	if p.forward == nil {
		policy, err := p.g.Policy(ctx, e, p.settings.Codec)
		if err != nil {
			return err
		}
		op := p.g.describe("pooled forward", e, policy, false, p.shape)
		p.g.connect(op, policy, p.owned, p.joined)
		op.srcLen, op.dstLen = p.ownedLen, p.joinedLen
		p.forward = op
	}
	return p.g.move(ctx, e, Transfer{Op: p.forward, Dst: dst, Src: src})
}

// Backward is the reverse of Forward.
func (p *Pooled) Backward(ctx context.Context, e Engine, dst, src Buffer) error {
	if p.backward == nil {
		policy, err := p.g.Policy(ctx, e, p.settings.BackwardCodec)
		if err != nil {
			return err
		}
		op := p.g.describe("pooled backward", e, policy, p.settings.Mean, p.shape)
		p.g.connect(op, policy, p.joined, p.owned)
		op.srcLen, op.dstLen = p.joinedLen, p.ownedLen
		p.backward = op
	}
	return p.g.move(ctx, e, Transfer{Op: p.backward, Dst: dst, Src: src})
}
