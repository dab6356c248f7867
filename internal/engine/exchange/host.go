package exchange

import (
	"context"

	"github.com/mxcomm/mxcomm/compress"
)

// Host is the Engine of buffers in host memory.
type Host struct{}

// Move implements Engine.
func (Host) Move(c *Call, t Transfer) error {
	return c.Pipeline(&hostCoder{t, c.Step()})
}

// Route implements Engine.
func (Host) Route() string { return "" }

// Kernel implements Engine.
func (Host) Kernel() string {
	name, _ := compress.Kernel() // a kernel that cannot run fails the first encode
	return name
}

// Wait implements Engine.
func (Host) Wait(context.Context) error { return nil }

// Scratch implements Engine.
func (Host) Scratch(values int) (Buffer, error) { return HostBuffer(make([]float32, values)), nil }

// Place implements Engine.
func (Host) Place(r *Residual) (Buffer, error) {
	err := r.Recall()
	return HostBuffer(r.Values), err
}

type hostCoder struct {
	Transfer
	step uint64
}

func (h *hostCoder) Encode(_ int, dst []byte, chunk Leg) error {
	o := compress.EncodeOptions{Step: h.step, Residual: h.Residual.Host, ResidualFactor: h.ResidualFactor}
	return chunk.Codec.EncodePieces(dst, compress.Float32s(h.Src.Host), []compress.Piece{chunk.Piece}, o)
}

func (h *hostCoder) Decode(_ int, src []byte, chunk Leg, o compress.DecodeOptions) error {
	return chunk.Codec.DecodePieces(compress.Float32s(h.Dst.Host), src, []compress.Piece{chunk.Piece}, o)
}

// Keep copies a piece that the codec would not change.
func (h *hostCoder) Keep(out, in Leg) (bool, error) {
	if out.Codec != (compress.Codec{}) || h.Factor != 0 || h.Residual.Len > 0 {
		return false, nil
	}
	from, to := out.Piece, in.Piece
	for row := 0; row < from.Rows && from.Cols > 0; row++ {
		copy(h.Dst.Host[to.Offset+row*to.Stride:], h.Src.Host[from.Offset+row*from.Stride:][:from.Cols])
	}
	return true, nil
}
